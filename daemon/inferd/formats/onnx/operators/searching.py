"""Operators that pick elements by their values."""

from inferd.formats.composites.arranging import move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import distinct_rows, top_k
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import Tensor, ops
from inferd.graph.shapes import require


def _with_axis(node: OnnxNode) -> tuple[Expr, int]:
    """Returns the input and the axis. Without an axis, the input is flattened."""
    return (node.expr(0), node.integer("axis")) if node.has("axis") else (node.expr(0).reshape([-1]), 0)


@operator("TopK")
def _top_k(node: OnnxNode) -> tuple[Tensor, Tensor]:
    node.flag("sorted", True)  # without it, any order will do
    count = node.integer("k") if node.opset < 10 else node.integer_input(1).size
    return top_k(node.builder, node.input(0), node.integer("axis", -1), count, node.flag("largest", True))


@operator("NonZero")
def _non_zero(node: OnnxNode) -> Expr:
    return node.expr(0).add(ops.NonZero()).transpose([1, 0])


@operator("Compress")
def _compress(node: OnnxNode) -> Expr:
    x, axis = _with_axis(node)
    require(node.input(1).rank == 1, "the condition must be a list")
    return x.take(axis, node.expr(1).add(ops.NonZero()).reshape([-1]))


@operator("Unique")
def _unique(node: OnnxNode) -> list[Expr | Tensor]:
    builder = node.builder
    x, axis = _with_axis(node)
    rows = move_axis(builder, x.tensor, axis, 0)
    count, *others = builder.sizes(rows)
    matrix = builder.reshape(rows, [count, builder.product(others)])
    distinct = distinct_rows(builder, matrix, node.flag("sorted", True))
    return [x.take(axis, distinct.first), distinct.first, distinct.inverse, distinct.counts]
