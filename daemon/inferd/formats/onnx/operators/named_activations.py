"""The activations that recurrent and fused operators name in an attribute."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from inferd.formats.composites.expression import Expr
from inferd.graph import ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction

Activation = Callable[[Expr], Expr]

#: Each activation comes with the defaults of its parameters.
_FUNCTIONS: Mapping[str, tuple[Callable[..., Expr], Sequence[float]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "clip": (lambda x, low, high: x.add(ops.Clamp((low, high))), (-math.inf, math.inf)),
    "elu": (lambda x, alpha: x.add(ops.Unary(UnaryFunction.ELU, alpha)), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).add(ops.Clamp((0.0, 1.0))), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: x.add(ops.Unary(UnaryFunction.LEAKY_RELU, alpha)), (0.01,)),
    "relu": (lambda x: x.add(ops.Clamp((0.0, math.inf))), ()),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).apply(UnaryFunction.TANH) * alpha, (1.0, 1.0)),
    "sigmoid": (lambda x: x.apply(UnaryFunction.SIGMOID), ()),
    "softplus": (lambda x: x.apply(UnaryFunction.SOFTPLUS), ()),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "tanh": (lambda x: x.apply(UnaryFunction.TANH), ()),
    "thresholdedrelu": (lambda x, alpha: x.where(x > alpha, 0), (1.0,)),
}


def named_activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """Returns the activation of that name.

    It takes the next alpha and the next beta only if it has such a parameter.
    """
    if name.lower() not in _FUNCTIONS:
        raise UnsupportedError(f"the activation {name}")
    function, defaults = _FUNCTIONS[name.lower()]
    parameters = [next(given, default) for default, given in zip(defaults, (alphas, betas), strict=False)]
    return lambda x: function(x, *parameters)
