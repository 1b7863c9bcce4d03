"""Arithmetic on int32 and int64, such as that on indices, and casts to and from them.

The device holds both as int32. A run in which a result would not be exact is declined.
"""

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_opencl.lowering.encodings import UNBOUNDED, output_stage
from inferd_opencl.lowering.layouts import broadcast_operand, in_rows
from inferd_opencl.lowering.unary import map_unary
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Value

#: These two are in the order of the enums in integers.cl.
_FUNCTIONS = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "modulo", "remainder"),
    *("maximum", "minimum", "and", "or", "xor"),
)
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def has_integer_function(op: ops.Binary | ops.Compare) -> bool:
    return isinstance(op, ops.Compare) or (op.function in _FUNCTIONS and op.activation == UNBOUNDED)


def combine_integers(op: ops.Binary | ops.Compare, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result(node.output)
    left, right = (broadcast_operand(lowered, lowered[operand], result.shape) for operand in node.inputs)
    kernel, functions = ("combine_integers", _FUNCTIONS) if result.is_integer else ("compare_integers", _COMPARISONS)
    lowered.launch(kernel, result.work, *left, *right, result, result.width, functions.index(op.function))


def as_on_the_cpu(lowered: LoweredGraph, tensor: Tensor) -> Value:
    """The device keeps more bits of a float16 tensor than the CPU does. They must not decide an index."""
    value = lowered[tensor]
    return map_unary(lowered, "to_half", value, output_stage()) if tensor.dtype is ElementType.FLOAT16 else value


def as_integers(lowered: LoweredGraph, tensor: Tensor) -> Value:
    """Truncates towards zero."""
    value = as_on_the_cpu(lowered, tensor)
    if value.is_integer:
        return value
    result = lowered.temporary(value.shape, is_integer=True)
    lowered.launch("reals_to_integers", result.work, *in_rows(lowered, value).as_rows, result, result.width)
    return result


def as_reals(lowered: LoweredGraph, value: Value, as_truths: bool) -> Value:
    result = lowered.temporary(value.shape)
    lowered.launch("integers_to_reals", result.work, *in_rows(lowered, value).as_rows, result, result.width, as_truths)
    return result
