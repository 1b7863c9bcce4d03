"""Operations on each element by itself."""

from inferd.graph import Array, ElementType, Node, ops
from inferd_opencl.lowering.addressing import broadcast_operand
from inferd_opencl.lowering.encodings import UNBOUNDED, is_plain_integer, output_stage, scale_and_zero_point
from inferd_opencl.lowering.fusion import ACTIVATIONS
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph, Value

#: These two are in the order of the enums in unary.cl and binary.cl.
_UNARY = (
    *ACTIVATIONS,
    *("affine", "to_bool", "to_half", "abs", "negate", "square", "sign", "ceil", "floor", "round", "trunc", "not"),
    *("sqrt", "rsqrt", "exp", "log", "expm1", "log1p", "softplus", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erf"),
)
_BINARY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "modulo", "remainder", "power", "maximum", "minimum"),
    *("prelu", "and", "or", "xor", "atan2", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)


def map_unary(lowered: LoweredGraph, function: str, operand: Value, stage: Array) -> Value:
    result = lowered.temporary(operand.shape)
    lowered.launch("map_unary", result.work, operand, result, result.width, _UNARY.index(function), stage)
    return result


@lowering(ops.Unary)
def unary(op: ops.Unary, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = map_unary(
        lowered, op.function, lowered[node.inputs[0]], output_stage(node.output, alpha=op.alpha)
    )


@lowering(ops.Clamp)
def clamp(op: ops.Clamp, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = map_unary(lowered, "identity", lowered[node.inputs[0]], output_stage(node.output, op.bounds))


def _refuse_cast(op: ops.Convert, node: Node) -> str | None:
    is_lossy = is_plain_integer(node.output) and node.inputs[0].dtype is not ElementType.BOOL
    return f"it has no cast to {node.output.dtype}" if is_lossy else None


@lowering(ops.Convert, refusal=_refuse_cast, takes_integers=True)
def convert(op: ops.Convert, lowered: LoweredGraph, node: Node) -> None:
    value = lowered[node.inputs[0]]
    if node.output.dtype is not ElementType.FLOAT32:
        function = {ElementType.BOOL: "to_bool", ElementType.FLOAT16: "to_half"}.get(node.output.dtype, "identity")
        value = map_unary(lowered, function, value, output_stage(node.output))
    lowered[node.output] = value


@lowering(ops.Reinterpret, takes_integers=True)
def reinterpret(op: ops.Reinterpret, lowered: LoweredGraph, node: Node) -> None:
    """Goes by way of the stored integers, since the ratio of the scales may not fit a float."""
    old_scale, old_zero_point = scale_and_zero_point(node.inputs[0])
    new_scale, new_zero_point = scale_and_zero_point(node.output)
    value = lowered[node.inputs[0]]
    if old_scale != 1:
        value = map_unary(lowered, "affine", value, output_stage(alpha=1 / old_scale))
    stage = output_stage(node.output, alpha=new_scale, beta=(old_zero_point - new_zero_point) * new_scale)
    lowered[node.output] = map_unary(lowered, "affine", value, stage)


@lowering(ops.Binary, ops.Compare)
def binary(op: ops.Binary | ops.Compare, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result(node.output)
    left, right = (broadcast_operand(lowered, lowered[operand], result.shape) for operand in node.inputs)
    stage = output_stage(node.output, op.activation if isinstance(op, ops.Binary) else UNBOUNDED)
    lowered.launch("map_binary", result.work, *left, *right, result, result.width, _BINARY.index(op.function), stage)


@lowering(ops.Where, takes_integers=True)
def where(op: ops.Where, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result(node.output)
    operands = [part for operand in node.inputs for part in broadcast_operand(lowered, lowered[operand], result.shape)]
    lowered.launch("choose", result.work, *operands, result, result.width, output_stage(node.output))
