"""Sequences of a length that is known at load, and optionals that hold something. They leave no trace in a graph."""

from inferd.formats.composites.arranging import split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.lists import listed, select
from inferd.formats.onnx.operators.movement import concatenate
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.values import TensorList, Value
from inferd.graph import Tensor
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: Each item is a node of its own.
_MAX_ITEMS = 4096


def _position(call: Call, at: int, length: int, last: int) -> int:
    """An optional input, from `-length` to `last`, which is also its default."""
    if not isinstance(position := call.number(at).size if call.optional(at) else last, int):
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


@operator("SequenceLength")
def _length(call: Call) -> Expr:
    return Expr(call.builder, len(call.sequence(0)))


@operator("SequenceAt")
def _at(call: Call) -> Tensor:
    items, position = call.sequence(0), call.number(1).size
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
    join = stack if call.integer("new_axis", 0) else concatenate
    return join(call.builder, call.sequence(0), call.integer("axis"))


@operator("SplitToSequence")
def _split(call: Call) -> TensorList:
    builder, x, given = call.builder, call.input(0), call.optional(1)
    axis, keep_dims = positive_axis(call.integer("axis", 0), x.rank), call.integer("keepdims", 1)
    if given and given.rank:
        return TensorList(tuple(split(builder, x, axis, listed(call, "lengths", 1))))
    size, each = x.shape[axis], call.number(1).size if given else 1
    if size is None or isinstance(each, Tensor):
        raise UnsupportedError("a number of parts that is known only at run time")
    require(each > 0, "the length of a part must be positive")
    if size > each * _MAX_ITEMS:
        raise UnsupportedError(f"more than {_MAX_ITEMS} parts")
    parts = (builder.slice(x, axis, start, min(start + each, size)) for start in range(0, size, each))
    return TensorList(tuple(part if given or keep_dims else builder.squeeze(part, [axis]) for part in parts))


@operator("Optional", "OptionalGetElement")
def _element(call: Call) -> Value:
    """An optional that holds something is that thing itself."""
    if call.has("type"):  # which is there to describe an empty one
        raise UnsupportedError("attribute type")
    return call.value(0)


@operator("OptionalHasElement")
def _has_element(call: Call) -> Tensor:
    return Tensor.constant(call.optional_value(0) is not None)
