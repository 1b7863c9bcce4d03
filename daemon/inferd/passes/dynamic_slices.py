"""Turns `x[start : start + length]` into a gather, where the start is data and a reshape demands that length.

A slice is clamped, so its size would depend on the start. This is how a language model takes its positions' angles.
"""

from collections.abc import Sequence

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops, sizes
from inferd.graph.builder import scalar
from inferd.graph.shapes import element_count
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, scalar_value


def convert_slices_to_gathers(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    match = Matcher(context.builder)
    cut = match.node(operands[0], "slice") if isinstance(node.op, ops.Reshape) else None
    if not (cut and isinstance(cut.op, ops.Slice) and cut.op.steps == (1,)):
        return None
    first, stop = (_only_element(match, bounds) for bounds in cut.inputs[1:])
    if stop.rank or stop.dtype is not ElementType.INT64 or context.shapes.values(first) is not None:
        return None
    (axis,) = cut.op.axes
    x = cut.inputs[0]
    shape = operands[1]
    for start, length in match.commuted_operands(stop, "add"):
        if _only_element(match, start) is first and _demands(context, shape, x, axis, length):
            rows = context.builder.add(ops.Gather(axis), x, _indices(context.builder, start, stop, length))
            return context.builder.add(node.op, rows, shape)
    return None


def _only_element(match: Matcher, x: Tensor) -> Tensor:
    """Follows a tensor of one element back through the nodes that only move it, and returns its source."""
    while node := match.node(x, "concat", "reshape", "gather"):
        is_moved = node.op.label != "gather" or scalar_value(node.inputs[1]) in (0, -1)
        if not (is_moved and element_count(node.inputs[0].shape) == 1):
            break
        x = node.inputs[0]
    return x


def _demands(context: Context, shape: Tensor, x: Tensor, axis: int, length: Tensor) -> bool:
    """Returns whether only a slice of `x` of that length has as many elements as the shape."""
    lengths = context.shapes.values(length)
    wanted = context.shapes.values(shape)
    others = element_count([size for at, size in enumerate(x.shape) if at != axis])
    if lengths is None or wanted is None or not others:
        return False
    is_stated = all(context.shapes.is_negative(size) == 0 for size in wanted.flat)
    return is_stated and bool(sizes.product(wanted.flat) == lengths.item() * others)


def _indices(builder: GraphBuilder, start: Tensor, stop: Tensor, length: Tensor) -> Tensor:
    is_less = ops.Compare(ops.Comparison.LESS)
    minus_one, zero, one = (scalar(value, ElementType.INT64) for value in (-1, 0, 1))
    # A slice from the end of its axis does not go on at the front, as the gather would.
    stop_from_end = builder.add(ops.Where(), builder.add(is_less, start, zero), stop, minus_one)
    fits = builder.add(is_less, stop_from_end, zero)
    start = builder.add(ops.Check("a slice runs past the end of its axis"), start, fits)
    return builder.binary(ops.BinaryFunction.ADD, start, builder.add(ops.Range(), zero, length, one))
