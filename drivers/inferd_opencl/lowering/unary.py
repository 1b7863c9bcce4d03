"""The launch that applies a function to each element, which many operations end in."""

from inferd.graph import Array
from inferd_opencl.lowering.fusion import ACTIVATIONS
from inferd_opencl.lowering.layouts import in_rows
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Value

#: These are in the order of the enum in unary.cl.
_UNARY = (
    *ACTIVATIONS,
    *("affine", "to_bool", "to_half", "abs", "negate", "square", "sign", "ceil", "floor", "round", "trunc", "not"),
    *("sqrt", "rsqrt", "exp", "log", "expm1", "log1p", "softplus", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erf"),
)


def map_unary(lowered: LoweredGraph, function: str, operand: Value, stage: Array, result: Value | None = None) -> Value:
    result = result or lowered.temporary(operand.shape)
    rows = *in_rows(lowered, operand).as_rows, *result.as_rows
    lowered.launch("map_unary", result.work, *rows, result.width, _UNARY.index(function), stage)
    return result
