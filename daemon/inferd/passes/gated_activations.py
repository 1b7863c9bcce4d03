"""Recognises a value times a gate of itself, however the constants are spread over the product.

1. GELU: `x * (1 + erf(x / sqrt(2))) / 2`, and its approximation by `tanh`.
2. Hard swish: `x * clamp(x / 6 + 1 / 2, 0, 1)`.
"""

import math
from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.graph.ops import UnaryFunction
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_near, scalar_value

_SLOPE = math.sqrt(2 / math.pi)
#: For the function in the gate, this has the coefficients of its argument, and the GELU that the whole product is.
_GELUS = {
    "erf": ([0, math.sqrt(0.5)], UnaryFunction.GELU),
    "tanh": ([0, _SLOPE, 0, 0.044715 * _SLOPE], UnaryFunction.GELU_TANH),
}


def recognize_gated_activations(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if node.op.label not in ("multiply", "divide") or not node.output.dtype.is_float:
        return None
    match = Matcher(context.builder)
    (result,) = context.builder.carry_over(node, operands)
    outer, product = match.unscaled(result)
    for value, gate in match.commuted_operands(product, "multiply"):
        gate_scale, gate = match.unscaled(gate)
        # The value may be a product in its own right, so its last factor is tried as part of it, and as not.
        for scale, x in ((1.0, value), _without_last_factor(match, value)):
            if x.shape != result.shape:
                continue
            if function := _function(match, x, gate, outer * gate_scale * scale, result):
                return context.builder.unary(function, x)
    return result


def _without_last_factor(match: Matcher, value: Tensor) -> tuple[float, Tensor]:
    factors = (
        (factor, x) for x, other in match.commuted_operands(value, "multiply") if (factor := scalar_value(other))
    )
    return next(factors, match.unscaled(value))


def _function(match: Matcher, x: Tensor, gate: Tensor, scale: float, result: Tensor) -> UnaryFunction | None:
    for one, curve in match.commuted_operands(gate, "add"):
        if scalar_value(one) == 1 and (inner := match.node(curve, *_GELUS)):
            argument, function = _GELUS[inner.op.label]
            terms = [scale, *(match.polynomial(inner.inputs[0], x) or ())]
            if is_near(terms, [0.5, *argument], match.has_half_constants(result, x)):
                return function
    if (clamp := match.node(gate, "clamp")) and isinstance(clamp.op, ops.Clamp):
        terms = [scale * term for term in (*clamp.op.bounds, *(match.polynomial(clamp.inputs[0], x) or ()))]
        if is_near(terms, [0, 1, 1 / 2, 1 / 6], match.has_half_constants(result, x)):
            return UnaryFunction.HARD_SWISH
    return None
