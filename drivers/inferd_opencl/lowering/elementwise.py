"""Operations on each element by itself."""

from inferd.graph import ElementType, Node, ops
from inferd_opencl.lowering.encodings import (
    ALL_INTEGERS,
    BYTES,
    UNBOUNDED,
    WIDE_INTEGERS,
    is_plain_integer,
    output_stage,
    scale_and_zero_point,
)
from inferd_opencl.lowering.integers import as_integers, as_reals, combine_integers, has_integer_function
from inferd_opencl.lowering.layouts import broadcast_operand
from inferd_opencl.lowering.table import lowering
from inferd_opencl.lowering.unary import map_unary
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import is_wide_integer

#: These are in the order of the enum in binary.cl.
_BINARY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "modulo", "remainder", "power", "maximum", "minimum"),
    *("prelu", "and", "or", "xor", "atan2", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)


@lowering(ops.Unary)
def unary(op: ops.Unary, lowered: LoweredGraph, node: Node) -> None:
    stage = output_stage(node.output, alpha=op.alpha)
    map_unary(lowered, op.function, lowered[node.inputs[0]], stage, lowered.result_in_rows(node.output))


@lowering(ops.Clamp)
def clamp(op: ops.Clamp, lowered: LoweredGraph, node: Node) -> None:
    stage = output_stage(node.output, op.bounds)
    map_unary(lowered, "identity", lowered[node.inputs[0]], stage, lowered.result_in_rows(node.output))


def _refuse_cast(op: ops.Convert, node: Node) -> str | None:
    x = node.inputs[0]
    if is_wide_integer(node.output):
        is_lossy = x.dtype is ElementType.FLOAT64
    else:
        is_lossy = is_plain_integer(node.output) and x.dtype is not ElementType.BOOL
    return f"it has no cast of {x.encoding} to {node.output.dtype}" if is_lossy else None


@lowering(ops.Convert, refusal=_refuse_cast, integers=ALL_INTEGERS)
def convert(op: ops.Convert, lowered: LoweredGraph, node: Node) -> None:
    result = node.output
    if is_wide_integer(result):
        lowered[result] = as_integers(lowered, node.inputs[0])
        return
    value = lowered[node.inputs[0]]
    if value.is_integer:
        value = as_reals(lowered, value, as_truths=result.dtype is ElementType.BOOL)
    if result.dtype is ElementType.FLOAT32:
        lowered[result] = value
    else:
        function = {ElementType.BOOL: "to_bool", ElementType.FLOAT16: "to_half"}.get(result.dtype, "identity")
        map_unary(lowered, function, value, output_stage(result), lowered.result_in_rows(result))


@lowering(ops.Reinterpret, integers=BYTES)
def reinterpret(op: ops.Reinterpret, lowered: LoweredGraph, node: Node) -> None:
    """Goes by way of the stored integers, since the ratio of the scales may not fit a float."""
    old_scale, old_zero_point = scale_and_zero_point(node.inputs[0])
    new_scale, new_zero_point = scale_and_zero_point(node.output)
    value = lowered[node.inputs[0]]
    if old_scale != 1:
        value = map_unary(lowered, "affine", value, output_stage(alpha=1 / old_scale))
    stage = output_stage(node.output, alpha=new_scale, beta=(old_zero_point - new_zero_point) * new_scale)
    lowered[node.output] = map_unary(lowered, "affine", value, stage)


def _refuse_binary(op: ops.Binary | ops.Compare, node: Node) -> str | None:
    x = node.inputs[0]
    return f"it has no {op.label} of {x.encoding}" if is_wide_integer(x) and not has_integer_function(op) else None


@lowering(ops.Binary, ops.Compare, refusal=_refuse_binary, integers=WIDE_INTEGERS)
def binary(op: ops.Binary | ops.Compare, lowered: LoweredGraph, node: Node) -> None:
    if is_wide_integer(node.inputs[0]):
        combine_integers(op, lowered, node)
        return
    result = lowered.result_in_rows(node.output)
    left, right = (broadcast_operand(lowered, lowered[operand], result.shape) for operand in node.inputs)
    stage = output_stage(node.output, op.activation if isinstance(op, ops.Binary) else UNBOUNDED)
    function = _BINARY.index(op.function)
    lowered.launch("map_binary", result.work, *left, *right, *result.as_rows, result.width, function, stage)


@lowering(ops.Where, integers=ALL_INTEGERS)
def where(op: ops.Where, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result(node.output)
    operands = [part for operand in node.inputs for part in broadcast_operand(lowered, lowered[operand], result.shape)]
    if result.is_integer:
        lowered.launch("choose_integers", result.work, *operands, result, result.width)
    else:
        lowered.launch("choose", result.work, *operands, result, result.width, output_stage(node.output))
