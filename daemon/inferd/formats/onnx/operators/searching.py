"""Operators that pick elements by their values."""

from inferd.formats.composites.arranging import move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import distinct_rows, top_k
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.table import operator
from inferd.graph import Tensor, ops
from inferd.graph.shapes import require


def _with_axis(call: Call) -> tuple[Expr, int]:
    """Returns the input and the axis. Without an axis, the input is flattened."""
    return (call.expr(0), call.integer("axis")) if call.has("axis") else (call.expr(0).reshape([-1]), 0)


@operator("TopK")
def _top_k(call: Call) -> tuple[Tensor, Tensor]:
    call.flag("sorted", True)  # without it, any order will do
    count = call.integer("k") if call.opset < 10 else call.number(1).size
    return top_k(call.builder, call.input(0), call.integer("axis", -1), count, call.flag("largest", True))


@operator("NonZero")
def _non_zero(call: Call) -> Expr:
    return call.expr(0).add(ops.NonZero()).transpose([1, 0])


@operator("Compress")
def _compress(call: Call) -> Expr:
    x, axis = _with_axis(call)
    require(call.input(1).rank == 1, "the condition must be a list")
    return x.take(axis, call.expr(1).add(ops.NonZero()).reshape([-1]))


@operator("Unique")
def _unique(call: Call) -> list[Expr | Tensor]:
    builder = call.builder
    x, axis = _with_axis(call)
    rows = move_axis(builder, x.tensor, axis, 0)
    count, *others = builder.sizes(rows)
    matrix = builder.reshape(rows, [count, builder.product(others)])
    distinct = distinct_rows(builder, matrix, call.flag("sorted", True))
    return [x.take(axis, distinct.first), distinct.first, distinct.inverse, distinct.counts]
