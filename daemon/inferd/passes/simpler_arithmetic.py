"""Rewrites arithmetic on unquantised floats into the forms that drivers have kernels for.

1. A power of 1, 2, 3, -1, 1/2 or -1/2 becomes products and roots, and `x * x` a square.
2. Rounded values that are converted to integers that can hold them, perhaps added, and converted back, stay floats.
"""

from collections.abc import Callable, Sequence

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, scalar_value

_MAX_TERMS = 16
_POWERS: dict[float | None, Callable[[GraphBuilder, Tensor], Tensor]] = {
    1: lambda builder, x: x,
    2: lambda builder, x: builder.unary(UnaryFunction.SQUARE, x),
    3: lambda builder, x: builder.binary(BinaryFunction.MULTIPLY, builder.unary(UnaryFunction.SQUARE, x), x),
    -1: lambda builder, x: builder.binary(BinaryFunction.DIVIDE, scalar(1, x.dtype), x),
    0.5: lambda builder, x: builder.unary(UnaryFunction.SQRT, x),
    -0.5: lambda builder, x: builder.unary(UnaryFunction.RSQRT, x),
}


def simplify_arithmetic(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Binary | ops.Convert) and node.output.dtype.is_float and is_plain(node)):
        return None
    x = operands[0]
    other = operands[-1]
    if node.op.label == "power" and other.rank <= x.rank and (power := _POWERS.get(scalar_value(other))):
        return power(context.builder, x)
    if node.op.label == "multiply" and x is other:
        return context.builder.unary(UnaryFunction.SQUARE, x)
    if node.op.label == "convert" and x.dtype.is_integer:
        floats = _as_floats(Matcher(context.builder), x, node.output.dtype, _MAX_TERMS)
        return floats and context.without_negative_zero(floats)
    return None


def _as_floats(match: Matcher, integers: Tensor, dtype: ElementType, terms: int) -> Tensor | None:
    for real in match.operands(integers, "convert"):
        return real if real.dtype is dtype and _survives(match, real, integers.dtype) else None
    if terms and integers.dtype is ElementType.INT32 and (parts := match.operands(integers, "add")):
        left = _as_floats(match, parts[0], dtype, terms - 1)
        right = _as_floats(match, parts[1], dtype, 0)
        if left and (right or not dtype.is_half):  # else it is a bias
            return match.builder.binary(BinaryFunction.ADD, left, right or match.builder.convert(parts[1], dtype))
    return None


def _survives(match: Matcher, real: Tensor, integers: ElementType) -> bool:
    clamp = match.node(real, "clamp")
    if not (clamp and isinstance(clamp.op, ops.Clamp)):
        # No format defines what a float becomes that overflows these.
        return integers in (ElementType.INT32, ElementType.INT64) and bool(match.node(real, "round"))
    low, high = integers.limits
    fits = all(float(bound).is_integer() and low <= bound <= high for bound in clamp.op.bounds)
    return fits and bool(match.node(clamp.inputs[0], "round"))
