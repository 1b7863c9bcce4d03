"""Operators that read shapes, change only shapes, or make a tensor from one."""

from inferd.formats.composites.arranging import full
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.shapes import require


@operator("SHAPE")
def _shape(node: TfliteNode) -> Expr:
    return node.expr(0).add(ops.ShapeOf()).to(node.encoding.dtype)


@operator("RANK")
def _rank(node: TfliteNode) -> Tensor:
    return scalar(node.input(0).rank, ElementType.INT32)


@operator("RESHAPE")
def _reshape(node: TfliteNode) -> Tensor:
    builder = node.builder
    shape = node.optional(1)
    if not shape or shape.rank != 1:
        sizes = node.options.integers("new_shape")
        shape = builder.pack(() if sizes == (0,) else sizes)  # old converters write a scalar's shape so
    elif not shape.is_fixed:
        shape = builder.reshape(shape, [node.output().tensor.rank - node.output().is_complex])
    return builder.add(ops.Reshape(), node.copied(0), shape)


@operator("EXPAND_DIMS")
def _expand_dims(node: TfliteNode) -> Tensor:
    return node.builder.unsqueeze(node.copied(0), [node.axis(1, node.input(0).rank + 1)])


def _given_shape(node: TfliteNode, position: int) -> list[Size]:
    require(node.input(position).rank == 1, "a shape must be a list")
    return node.sizes(position)


@operator("BROADCAST_TO")
def _broadcast_to(node: TfliteNode) -> Tensor:
    sizes = _given_shape(node, 1)
    # Our operation would also let a size of 1 in the shape give way, which the reshape rejects.
    return node.builder.reshape(node.builder.broadcast(node.copied(0), sizes), sizes)


@operator("BROADCAST_ARGS")
def _broadcast_args(node: TfliteNode) -> Expr:
    builder = node.builder
    shapes = [_given_shape(node, position) for position in (0, 1)]
    rank = max(map(len, shapes))
    first, second = (Expr(builder, builder.pack([*[1] * (rank - len(shape)), *shape])) for shape in shapes)
    fit = first.equal(second) | first.equal(1) | second.equal(1)
    return second.where(first.equal(1), first).checked(fit, "the shapes do not broadcast").to(node.encoding.dtype)


@operator("FILL")
def _fill(node: TfliteNode) -> Tensor:
    return node.builder.broadcast(node.builder.reshape(node.copied(1), []), _given_shape(node, 0))


@operator("ZEROS_LIKE")
def _zeros_like(node: TfliteNode) -> Tensor:
    return full(node.builder, node.builder.sizes(node.input(0)), 0, node.input(0).dtype)


@operator("RANGE")
def _range(node: TfliteNode) -> Expr:
    start, stop, step = (node.expr(position).reshape([]) for position in range(3))
    leads_there = start.equal(stop) | (start < stop).equal(step > 0)
    return start.checked(leads_there, "the step leads away from the limit").add(ops.Range(), stop, step)
