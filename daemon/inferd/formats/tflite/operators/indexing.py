"""Operators that look elements up, put them in place, or find them. A negative index is out of range."""

import numpy as np

from inferd.formats.composites.arranging import full, iota, move_axis, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import distinct_rows, top_k, with_batch_positions
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import signed_weights
from inferd.graph import ElementType, Encoding, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_ROWS = ops.Gather(0, wrap_negative=False)
_POSITIONS = ops.GatherNd(wrap_negative=False)
_SUM = ops.ScatterNd(combine=Reduction.SUM, wrap_negative=False)
_SEGMENT_REDUCTIONS = {
    "UNSORTED_SEGMENT_MAX": Reduction.MAX,
    "UNSORTED_SEGMENT_MIN": Reduction.MIN,
    "UNSORTED_SEGMENT_PROD": Reduction.PRODUCT,
    "UNSORTED_SEGMENT_SUM": Reduction.SUM,
}


@operator("GATHER")
def _gather(node: TfliteNode) -> Tensor | Expr:
    builder = node.builder
    indices = node.input(1)
    if node.input(0).dtype is ElementType.INT4 and node.encoding.dtype is ElementType.INT8:
        node = node.with_first(builder.convert(node.stored(0), ElementType.INT8))
    x = node.copied(0)
    axis = positive_axis(node.options["axis"], x.rank)
    batch_rank = node.options["batch_dims"]
    batch_rank += indices.rank if batch_rank < 0 else 0
    require(0 <= batch_rank <= min(axis, indices.rank), "the batch must end before the axis")
    if not batch_rank:
        return builder.add(ops.Gather(axis, wrap_negative=False), x, indices)
    indices = builder.reshape(indices, [*builder.sizes(x)[:batch_rank], *builder.sizes(indices)[batch_rank:]])
    positions = with_batch_positions(builder, builder.unsqueeze(indices, [-1]), batch_rank)
    found = Expr(builder, move_axis(builder, x, axis, batch_rank)).add(_POSITIONS, positions)
    # The axes between the batch and `axis` go back in front of those of the indices.
    end = indices.rank + axis - batch_rank
    order = [*range(batch_rank), *range(indices.rank, end), *range(batch_rank, indices.rank)]
    return found.transpose([*order, *range(end, found.tensor.rank)])


def _positions(node: TfliteNode, position: int) -> Tensor:
    """Returns indices whose last axis decides a rank. If that is free, its declared size is taken, and checked."""
    indices = node.input(position)
    if indices.shape[-1:] != (None,):
        return indices
    return node.builder.reshape(indices, [*node.builder.sizes(indices)[:-1], *node.declared(position).sizes[-1:]])


@operator("GATHER_ND")
def _gather_nd(node: TfliteNode) -> Tensor:
    return node.builder.add(_POSITIONS, node.copied(0), _positions(node, 1))


@operator("EMBEDDING_LOOKUP")
def _embedding_lookup(node: TfliteNode) -> Tensor | Expr:
    """Only the rows that are asked for are dequantised."""
    builder = node.builder
    ids = node.input(0)
    dtype = node.encoding.dtype
    require(ids.rank == 1 and node.input(1).rank >= 2, "it needs a list of ids, and a table")
    if not (dtype.is_float and node.input(1).quantization):
        return builder.add(_ROWS, node.copied(1), ids)
    table = signed_weights(node.input(1))
    quantization = table.quantization
    row = builder.sizes(table)[1:]
    assert quantization
    rows = Expr(builder, builder.reinterpret(table, Encoding(table.dtype))).add(_ROWS, ids).to(ElementType.FLOAT32)
    scales = Expr(builder, Tensor.constant(quantization.scale))
    if quantization.block_size:
        scales = scales.add(_ROWS, ids).unsqueeze(-1)
        rows = rows.reshape([*builder.sizes(scales.tensor)[:-1], quantization.block_size])
    elif quantization.axis == 0:
        scales = scales.add(_ROWS, ids).unsqueeze(*range(1, table.rank))
    elif not quantization.is_per_tensor:
        raise UnsupportedError("a scale for each column")
    return (rows * scales).reshape([builder.size(ids, 0), *row]).to(dtype)


@operator("EMBEDDING_LOOKUP_SPARSE")
def _embedding_lookup_sparse(node: TfliteNode) -> Expr:
    builder = node.builder
    table = node.input(4)
    outer = node.sizes(2)[:-1]
    require(table.rank >= 2 and node.input(1).rank == 2, "it needs a table, and a matrix of positions")
    # A leading axis of one entry gives a position even to a result that has no axes of its own.
    positions = builder.slice(pad_axis(builder, node.input(1), 1, 1, 0), 1, 0, -1)
    positions = builder.reshape(positions, [builder.size(positions, 0), len(outer) + 1])
    weights = node.expr(3).unsqueeze(*range(1, table.rank))

    def total(terms: Expr) -> Expr:
        zeros = full(builder, [1, *outer, *builder.sizes(terms.tensor)[1:]], 0, terms.tensor.dtype)
        return Expr(builder, zeros).add(_SUM, positions, terms).take(0, 0)

    sums = total(node.expr(4).add(_ROWS, node.input(0)) * weights)
    combiner = item(("sum", "mean", "sqrtn"), node.options["combiner"], "combiner")
    if combiner == "sum":
        return sums
    divisors = total(weights) if combiner == "mean" else total(weights * weights).apply(UnaryFunction.SQRT)
    counts = total(Expr(builder, full(builder, builder.sizes(weights.tensor), 1, ElementType.INT32)))
    return sums / divisors.where(counts > 0, 1)


@operator("ONE_HOT")
def _one_hot(node: TfliteNode) -> Expr:
    rank = node.input(0).rank + 1
    axis = positive_axis(node.options["axis"], rank)
    depth = Expr(node.builder, node.size(1))
    classes = iota(node.builder, depth.checked(depth >= 0, "the depth is negative").size, axis, rank)
    on, off = (Expr(node.builder, node.stored(position)).reshape([]) for position in (2, 3))
    return on.where(node.expr(0).to(ElementType.INT64).unsqueeze(axis).equal(classes), off)


@operator("SCATTER_ND")
def _scatter_nd(node: TfliteNode) -> Tensor:
    updates = node.stored(1)
    op = ops.ScatterNd(combine=Reduction.MAX, wrap_negative=False) if updates.dtype is ElementType.BOOL else _SUM
    return node.builder.add(op, full(node.builder, node.sizes(2), 0, updates.dtype), _positions(node, 0), updates)


@operator("SPARSE_TO_DENSE")
def _sparse_to_dense(node: TfliteNode) -> Tensor:
    builder = node.builder
    sizes = node.sizes(1)
    indices = node.input(0)
    count = builder.size(indices, 0) if indices.rank else 1
    dense = builder.broadcast(builder.reshape(node.stored(3), []), sizes)
    positions = builder.reshape(indices, [count, len(sizes)])
    values = builder.broadcast(node.stored(2), [count])
    return builder.add(ops.ScatterNd(wrap_negative=False), dense, positions, values)


@operator("SEGMENT_SUM")
def _segment_sum(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    require(x.rank and node.input(1).rank == 1, "it needs one id for each row")
    last = Expr(builder, pad_axis(builder, node.input(1), 0, 1, 0, -1)).reduce(Reduction.MAX, [0])
    zeros = full(builder, [(last + 1).size, *builder.sizes(x)[1:]], 0, x.dtype)
    return builder.add(_SUM, zeros, builder.unsqueeze(node.input(1), [1]), x)


@operator(*_SEGMENT_REDUCTIONS)
def _unsorted_segments(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    function = _SEGMENT_REDUCTIONS[node.operator.name]
    require(x.dtype is ElementType.FLOAT32 or x.dtype.is_integer, "it takes float32 or integers")
    highest = float(np.finfo(np.float32).max)
    low, high = x.dtype.limits if x.dtype.is_integer else (-highest, highest)
    start = {Reduction.MAX: low, Reduction.MIN: high, Reduction.PRODUCT: 1, Reduction.SUM: 0}[function]
    # Rows with a negative id go to one more segment at the front, which is dropped.
    count = Expr(builder, node.size(2))
    row = builder.sizes(x)[node.input(1).rank :]
    segments = Expr(builder, full(builder, [(count + 1).size, *row], start, x.dtype))
    positions = node.expr(1).to(ElementType.INT64).maximum(-1).unsqueeze(-1) + 1
    segments = segments.add(ops.ScatterNd(combine=function, wrap_negative=False), positions, x)
    return builder.slice(segments.tensor, 0, 1, TO_THE_END)


def _on_diagonal(node: TfliteNode, diagonal: Tensor, rows: Size, columns: Size, others: Tensor) -> Expr:
    builder = node.builder
    is_diagonal = iota(builder, rows, 0, 2).equal(iota(builder, columns, 1, 2))
    diagonal = pad_axis(builder, diagonal, -1, 0, (Expr(builder, rows) - builder.size(diagonal, -1)).size)
    return Expr(builder, diagonal).unsqueeze(-1).where(is_diagonal, others)


@operator("MATRIX_DIAG")
def _matrix_diag(node: TfliteNode) -> Expr:
    x = node.stored(0)
    size = node.builder.size(x, -1)
    return _on_diagonal(node, x, size, size, scalar(0, x.dtype))


@operator("MATRIX_SET_DIAG")
def _matrix_set_diag(node: TfliteNode) -> Expr:
    builder = node.builder
    x = node.stored(0)
    rows = builder.size(x, -2)
    columns = builder.size(x, -1)
    diagonal = builder.reshape(node.stored(1), [*builder.sizes(x)[:-2], Expr(builder, rows).minimum(columns).size])
    return _on_diagonal(node, diagonal, rows, columns, x)


@operator("TOPK_V2")
def _top_k(node: TfliteNode) -> tuple[Tensor, Tensor]:
    values, indices = top_k(node.builder, node.stored(0), -1, node.size(1))
    return values, node.builder.convert(indices, node.output(1).tensor.dtype)


@operator("WHERE")
def _where(node: TfliteNode) -> Tensor:
    return node.builder.add(ops.NonZero(), node.stored(0))


@operator("UNIQUE")
def _unique(node: TfliteNode) -> tuple[Tensor, Tensor]:
    builder = node.builder
    x = node.stored(0)
    require(x.rank == 1, "the input must be a list")
    distinct = distinct_rows(builder, builder.unsqueeze(x, [1]), is_sorted=False)
    return builder.add(_ROWS, x, distinct.first), builder.convert(distinct.inverse, node.output(1).tensor.dtype)
