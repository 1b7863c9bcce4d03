"""Sequences as exporters use them, and optionals that hold something. Neither leaves a trace in a graph."""

from inferd.formats.composites.arranging import split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.lists import integer_list, select
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.movement import concatenate
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.values import SplitSequence, TensorList, Value
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: Each item is a node of its own.
_MAX_ITEMS = 4096


def _position(node: OnnxNode, at: int, length: int, last: int) -> int:
    """Reads an optional position from `-length` to `last`, which is also its default, and counts it from the front."""
    position = node.integer_input(at).size if node.optional(at) else last
    if not isinstance(position, int):
        raise UnsupportedError("a position that is known only at run time")
    require(-length <= position <= last and last >= 0, f"position {position} is out of range for {length} items")
    return position + length if position < 0 else position


@operator("SequenceEmpty")
def _empty(node: OnnxNode) -> TensorList:
    node.integer("dtype", 1)  # its items will have their own
    return TensorList(())


@operator("SequenceConstruct")
def _construct(node: OnnxNode) -> TensorList:
    return TensorList(tuple(node.inputs()))


def _count(builder: GraphBuilder, parts: SplitSequence) -> Expr:
    return -(-Expr(builder, builder.size(parts.whole, parts.axis)) // parts.length)


def _part(builder: GraphBuilder, parts: SplitSequence, position: Expr) -> Tensor:
    count = _count(builder, parts)
    position = position.checked((position >= -count) & (position < count), "the position is out of range")
    start = (position % count) * parts.length
    part = builder.slice(parts.whole, parts.axis, start.size, (start + parts.length).size)
    return part if parts.keeps_axis else builder.squeeze(part, [parts.axis])


@operator("SequenceLength")
def _length(node: OnnxNode) -> Expr:
    if isinstance(parts := node.value(0), SplitSequence):
        return _count(node.builder, parts)
    return Expr(node.builder, len(node.sequence(0)))


@operator("SequenceAt")
def _at(node: OnnxNode) -> Tensor:
    if isinstance(parts := node.value(0), SplitSequence):
        return _part(node.builder, parts, node.integer_input(1))
    items = node.sequence(0)
    position = node.integer_input(1).size
    if isinstance(position, Tensor) and len({x.rank for x in items}) > 1:
        raise UnsupportedError("a position that is known only at run time, among items of different ranks")
    return select(node.builder, position, len(items), lambda _, at: items[at], "position")


@operator("SequenceInsert")
def _insert(node: OnnxNode) -> TensorList:
    items = node.sequence(0)
    at = _position(node, 2, len(items), len(items))
    return TensorList((*items[:at], node.input(1), *items[at:]))


@operator("SequenceErase")
def _erase(node: OnnxNode) -> TensorList:
    items = node.sequence(0)
    at = _position(node, 1, len(items), len(items) - 1)
    return TensorList(items[:at] + items[at + 1 :])


@operator("ConcatFromSequence")
def _concat(node: OnnxNode) -> Tensor:
    join = stack if node.flag("new_axis") else concatenate
    return join(node.builder, node.sequence(0), node.integer("axis"))


@operator("SplitToSequence")
def _split(node: OnnxNode) -> Value:
    builder = node.builder
    x = node.input(0)
    given = node.optional(1)
    axis = positive_axis(node.integer("axis", 0), x.rank)
    keep_dims = node.flag("keepdims", True)
    if given and given.rank:
        return TensorList(tuple(split(builder, x, axis, integer_list(node, "lengths", 1))))
    length = node.integer_input(1) if given else Expr(builder, 1)
    length = length.checked(length > 0, "the length of a part must be positive")
    parts = SplitSequence(x, axis, length.tensor, keeps_axis=bool(given or keep_dims))
    count = _count(builder, parts).size
    if not isinstance(count, int) or count > _MAX_ITEMS:
        return parts
    return TensorList(tuple(_part(builder, parts, Expr(builder, position)) for position in range(count)))


@operator("Optional", "OptionalGetElement")
def _element(node: OnnxNode) -> Value:
    """An optional that holds something is that thing itself."""
    if node.has("type"):  # this attribute describes an empty optional
        raise UnsupportedError("attribute type")
    return node.value(0)


@operator("OptionalHasElement")
def _has_element(node: OnnxNode) -> Tensor:
    return Tensor.constant(node.optional_value(0) is not None)
