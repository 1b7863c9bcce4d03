"""Operators that read shapes, change only shapes, or make a tensor from one."""

from inferd.formats.composites.arranging import full
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.shapes import require


@operator("SHAPE")
def _shape(call: Call) -> Expr:
    return call.expr(0).add(ops.ShapeOf()).to(call.encoding.dtype)


@operator("RANK")
def _rank(call: Call) -> Tensor:
    return scalar(call.input(0).rank, ElementType.INT32)


@operator("RESHAPE")
def _reshape(call: Call) -> Tensor:
    builder = call.builder
    shape = call.optional(1)
    if not shape or shape.rank != 1:
        sizes = call.options.integers("new_shape")
        shape = builder.pack(() if sizes == (0,) else sizes)  # old converters write a scalar's shape so
    elif not shape.is_fixed:
        shape = builder.reshape(shape, [call.output().tensor.rank - call.output().is_complex])
    return builder.add(ops.Reshape(), call.copied(0), shape)


@operator("EXPAND_DIMS")
def _expand_dims(call: Call) -> Tensor:
    return call.builder.unsqueeze(call.copied(0), [call.axis(1, call.input(0).rank + 1)])


def _given_shape(call: Call, position: int) -> list[Size]:
    require(call.input(position).rank == 1, "a shape must be a list")
    return call.sizes(position)


@operator("BROADCAST_TO")
def _broadcast_to(call: Call) -> Tensor:
    sizes = _given_shape(call, 1)
    # Our operation would also let a size of 1 in the shape give way, which the reshape rejects.
    return call.builder.reshape(call.builder.broadcast(call.copied(0), sizes), sizes)


@operator("BROADCAST_ARGS")
def _broadcast_args(call: Call) -> Expr:
    builder = call.builder
    shapes = [_given_shape(call, position) for position in (0, 1)]
    rank = max(map(len, shapes))
    first, second = (Expr(builder, builder.pack([*[1] * (rank - len(shape)), *shape])) for shape in shapes)
    fit = first.equal(second) | first.equal(1) | second.equal(1)
    return second.where(first.equal(1), first).checked(fit, "the shapes do not broadcast").to(call.encoding.dtype)


@operator("FILL")
def _fill(call: Call) -> Tensor:
    return call.builder.broadcast(call.builder.reshape(call.copied(1), []), _given_shape(call, 0))


@operator("ZEROS_LIKE")
def _zeros_like(call: Call) -> Tensor:
    return full(call.builder, call.builder.sizes(call.input(0)), 0, call.input(0).dtype)


@operator("RANGE")
def _range(call: Call) -> Expr:
    start, stop, step = (call.expr(position).reshape([]) for position in range(3))
    leads_there = start.equal(stop) | (start < stop).equal(step > 0)
    return start.checked(leads_there, "the step leads away from the limit").add(ops.Range(), stop, step)
