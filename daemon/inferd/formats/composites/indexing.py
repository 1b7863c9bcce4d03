"""Looking up, updating and sorting by position."""

import math
from typing import NamedTuple

from inferd.formats.composites.arranging import full, iota, stack
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Reduction
from inferd.graph.shapes import positive_axis, require


def scatter_elements(
    builder: GraphBuilder, op: ops.ScatterNd, x: Tensor, axis: int, indices: Tensor, updates: Tensor
) -> Tensor:
    """Writes where `GatherElements` would read. The updates have the shape of the indices."""
    require(indices.rank == x.rank, "input and indices differ in rank")
    axis = positive_axis(axis, x.rank)
    sizes = builder.sizes(indices)
    columns = []
    for at, size in enumerate(sizes):
        if at == axis:
            columns.append(builder.convert(indices, ElementType.INT64))
        else:
            columns.append(builder.broadcast(iota(builder, size, at, x.rank).tensor, sizes))
    return builder.add(op, x, stack(builder, columns, -1), updates)


def with_batch_positions(builder: GraphBuilder, positions: Tensor, batch_rank: int) -> Tensor:
    """Prefixes each position for `GatherNd` with its own indices in the first `batch_rank` axes."""
    require(0 <= batch_rank < positions.rank, "the batch has more axes than the indices")
    *sizes, _ = builder.sizes(positions)
    places = (iota(builder, sizes[axis], axis, positions.rank).tensor for axis in range(batch_rank))
    columns = [
        *(builder.broadcast(place, [*sizes, 1]) for place in places),
        builder.convert(positions, ElementType.INT64),
    ]
    return builder.add(ops.Concat(len(sizes)), *columns) if batch_rank else positions


def top_k(builder: GraphBuilder, x: Tensor, axis: int, count: Size, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Returns the top values and their indices. With the size of the axis as the count, it is a stable sort."""
    axis = positive_axis(axis, x.rank)
    indices = builder.add(ops.TopK(axis, largest), x, builder.pack([count]))
    return builder.add(ops.GatherElements(axis), x, indices), indices


class Distinct(NamedTuple):
    """The distinct rows of a matrix, described as NumPy's `unique` describes them."""

    #: This has the index at which each distinct row first occurs.
    first: Tensor
    #: This has the number of times that each distinct row occurs.
    counts: Tensor
    #: This has, for each row of the matrix, which of the distinct rows it is.
    inverse: Tensor


def distinct_rows(builder: GraphBuilder, matrix: Tensor, is_sorted: bool) -> Distinct:
    """Finds the distinct rows, in lexical order if `is_sorted`, and otherwise in the order of first occurrence."""
    rows = builder.size(matrix, 0)
    ranks = Expr(builder, matrix).add(ops.DenseRank())
    places = ranks.unsqueeze(1).tensor
    index = iota(builder, rows)
    earliest = Expr(builder, builder.broadcast(Expr(builder, rows).tensor, [rows]))
    earliest = earliest.add(ops.ScatterNd(combine=Reduction.MIN), places, index)
    if is_sorted:
        first = earliest.take(0, (earliest < rows).add(ops.NonZero()).reshape([-1]))
        inverse = ranks
    else:
        own = earliest.take(0, ranks)
        is_first = own.equal(index)
        first = is_first.add(ops.NonZero()).reshape([-1])
        inverse = (is_first.to(ElementType.INT64).add(ops.Cumulative(Reduction.SUM, 0)) - 1).take(0, own)
    zeros = full(builder, builder.sizes(first.tensor), 0, ElementType.INT64)
    ones = full(builder, builder.sizes(index.tensor), 1, ElementType.INT64)
    counts = builder.add(ops.ScatterNd(combine=Reduction.SUM), zeros, inverse.unsqueeze(1).tensor, ones)
    return Distinct(first.tensor, counts, inverse.tensor)


def frames(builder: GraphBuilder, x: Tensor, axis: int, count: Size, length: Size, step: Size) -> Tensor:
    """Replaces the axis by `count` windows and their `length`. The axis must be long enough for them.

    All windows are made of whole runs of one length, so only each run needs an index.
    """
    axis = positive_axis(axis, x.rank)
    run = math.gcd(length, step) if isinstance(length, int) and isinstance(step, int) and length else 1
    runs, stride = (Expr(builder, size) // run for size in (length, step))
    places = iota(builder, count, 0, 2) * stride + iota(builder, runs.size, 1, 2)
    if run == 1:
        return Expr(builder, x).take(axis, places).tensor
    before = builder.sizes(x)[:axis]
    after = builder.sizes(x)[axis + 1 :]
    whole_runs = (Expr(builder, builder.size(x, axis)) // run).size
    used = Expr(builder, builder.slice(x, axis, 0, builder.product([whole_runs, run])))
    rows = used.reshape([*before, whole_runs, builder.product([run, *after])])
    return rows.take(axis, places).reshape([*before, count, length, *after]).tensor
