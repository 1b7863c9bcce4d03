"""Folds arithmetic with numbers into the float32 convolution after it.

1. A factor goes into the weights. A positive one also does so from before a leaky ReLU.
2. A term after such a factor goes into the bias, if no window sees padding and the factor's operand is the result of
   a function. An input may be exact and far from 0, and the bias would then cancel most digits of the sums.
"""

from collections.abc import Sequence

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, scalar_value

#: Weights stay within this factor of their size, so that they lose nothing in half precision.
_MAX_SCALE = 64


def fuse_input_affine(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    op = node.op
    if not isinstance(op, ops.Convolution) or op.quantize_input:
        return None
    x, weights, *bias = operands
    if not (all(each.dtype is ElementType.FLOAT32 for each in operands) and all(c.is_constant for c in operands[1:])):
        return None
    builder = context.builder
    match = Matcher(context.builder)
    leaky = match.node(x, "leaky_relu") if _is_read_once(context, x) else None
    shift, scaled = (0.0, leaky.inputs[0]) if leaky else _unshifted(context, x)
    scale, source = _unscaled(context, scaled)
    # Only a positive factor commutes with a leaky ReLU.
    magnitude = scale if leaky else abs(scale)
    if source is scaled or not 1 / _MAX_SCALE <= magnitude <= _MAX_SCALE:
        return None
    with np.errstate(all="ignore"):
        constants = [weights.value * np.float32(scale), *(each.value for each in bias)]
        function = builder.producer(source)
        if leaky:
            source = builder.add(leaky.op, source)
        elif shift and function and isinstance(function.op, ops.Unary) and _sees_no_padding(op, weights):
            sums = shift * weights.value.sum((1, 2, 3), np.float64)
            constants[1:] = [(sums + (bias[0].value if bias else 0)).astype(np.float32)]
        elif shift:
            source = builder.binary(ops.BinaryFunction.ADD, source, shift / scale)
        if not all(np.isfinite(each).all() for each in (*constants, np.array(shift / scale, np.float32))):
            return None
    return builder.add(op, source, *map(Tensor.constant, constants), encoding=node.output.encoding)


def _is_read_once(context: Context, x: Tensor) -> bool:
    return context.graph.use_counts.get(x) == 1


def _unshifted(context: Context, x: Tensor) -> tuple[float, Tensor]:
    for source, other in Matcher(context.builder).commuted_operands(x, "add"):
        if (term := scalar_value(other)) is not None and source.rank == x.rank and _is_read_once(context, x):
            return term, source
    return 0.0, x


def _unscaled(context: Context, x: Tensor) -> tuple[float, Tensor]:
    return Matcher(context.builder).unscaled(x) if _is_read_once(context, x) else (1.0, x)


def _sees_no_padding(op: ops.Convolution, weights: Tensor) -> bool:
    window = op.window
    fits = weights.shape[1:3] == (1, 1) or (window.fit is ops.Fit.FLOOR and not window.may_overhang)
    return isinstance(op, ops.Conv) and window.padding == ops.NO_PADDING and fits
