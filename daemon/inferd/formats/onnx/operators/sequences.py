"""Sequences as exporters use them, and optionals that hold something. Neither leaves a trace in a graph."""

from inferd.formats.composites.arranging import split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.lists import listed, select
from inferd.formats.onnx.operators.movement import concatenate
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.values import Parts, TensorList, Value
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: Each item is a node of its own.
_MAX_ITEMS = 4096


def _position(call: Call, at: int, length: int, last: int) -> int:
    """Reads an optional position from `-length` to `last`, which is also its default, and counts it from the front."""
    position = call.number(at).size if call.optional(at) else last
    if not isinstance(position, int):
        raise UnsupportedError("a position that is known only at run time")
    require(-length <= position <= last and last >= 0, f"position {position} is out of range for {length} items")
    return position + length if position < 0 else position


@operator("SequenceEmpty")
def _empty(call: Call) -> TensorList:
    call.integer("dtype", 1)  # its items will have their own
    return TensorList(())


@operator("SequenceConstruct")
def _construct(call: Call) -> TensorList:
    return TensorList(tuple(call.inputs()))


def _count(builder: GraphBuilder, parts: Parts) -> Expr:
    return -(-Expr(builder, builder.size(parts.whole, parts.axis)) // parts.length)


def _part(builder: GraphBuilder, parts: Parts, position: Expr) -> Tensor:
    count = _count(builder, parts)
    position = position.checked((position >= -count) & (position < count), "the position is out of range")
    start = (position % count) * parts.length
    part = builder.slice(parts.whole, parts.axis, start.size, (start + parts.length).size)
    return part if parts.keeps_axis else builder.squeeze(part, [parts.axis])


@operator("SequenceLength")
def _length(call: Call) -> Expr:
    if isinstance(parts := call.value(0), Parts):
        return _count(call.builder, parts)
    return Expr(call.builder, len(call.sequence(0)))


@operator("SequenceAt")
def _at(call: Call) -> Tensor:
    if isinstance(parts := call.value(0), Parts):
        return _part(call.builder, parts, call.number(1))
    items = call.sequence(0)
    position = call.number(1).size
    if isinstance(position, Tensor) and len({x.rank for x in items}) > 1:
        raise UnsupportedError("a position that is known only at run time, among items of different ranks")
    return select(call.builder, position, len(items), lambda _, at: items[at], "position")


@operator("SequenceInsert")
def _insert(call: Call) -> TensorList:
    items = call.sequence(0)
    at = _position(call, 2, len(items), len(items))
    return TensorList((*items[:at], call.input(1), *items[at:]))


@operator("SequenceErase")
def _erase(call: Call) -> TensorList:
    items = call.sequence(0)
    at = _position(call, 1, len(items), len(items) - 1)
    return TensorList(items[:at] + items[at + 1 :])


@operator("ConcatFromSequence")
def _concat(call: Call) -> Tensor:
    join = stack if call.flag("new_axis") else concatenate
    return join(call.builder, call.sequence(0), call.integer("axis"))


@operator("SplitToSequence")
def _split(call: Call) -> Value:
    builder = call.builder
    x = call.input(0)
    given = call.optional(1)
    axis = positive_axis(call.integer("axis", 0), x.rank)
    keep_dims = call.flag("keepdims", True)
    if given and given.rank:
        return TensorList(tuple(split(builder, x, axis, listed(call, "lengths", 1))))
    length = call.number(1) if given else Expr(builder, 1)
    length = length.checked(length > 0, "the length of a part must be positive")
    parts = Parts(x, axis, length.tensor, keeps_axis=bool(given or keep_dims))
    count = _count(builder, parts).size
    if not isinstance(count, int) or count > _MAX_ITEMS:
        return parts
    return TensorList(tuple(_part(builder, parts, Expr(builder, position)) for position in range(count)))


@operator("Optional", "OptionalGetElement")
def _element(call: Call) -> Value:
    """An optional that holds something is that thing itself."""
    if call.has("type"):  # this attribute describes an empty optional
        raise UnsupportedError("attribute type")
    return call.value(0)


@operator("OptionalHasElement")
def _has_element(call: Call) -> Tensor:
    return Tensor.constant(call.optional_value(0) is not None)
