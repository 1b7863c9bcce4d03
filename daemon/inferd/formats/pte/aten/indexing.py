"""Operators that look up elements by position, and advanced indexing."""

from dataclasses import dataclass

from inferd.formats.composites.arranging import full, iota
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.movement import take_slice
from inferd.formats.pte.aten.quantized import dequantized_rows
from inferd.formats.pte.aten.table import Int, KernelContext, as_tensor, operator, size
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction
from inferd.graph.shapes import inverse_permutation, positive_axis, require

_MASKS = (ElementType.BOOL, ElementType.UINT8)


@operator("embedding.out")
def embedding(
    ctx: KernelContext, table: Tensor, ids: Tensor, padding_id: Int, by_frequency: bool, sparse: bool
) -> Tensor:
    return dequantized_rows(ctx, table, ids) or ctx.builder.add(ops.Gather(0, wrap_negative=False), table, ids)


@operator("select_copy.int_out")
def select(ctx: KernelContext, x: Tensor, dim: int, index: Int) -> Tensor:
    return ctx.builder.add(ops.Gather(positive_axis(dim, x.rank)), x, as_tensor(index))


@operator("index_select.out", lifts_scalars=True)
def index_select(ctx: KernelContext, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return ctx.builder.add(ops.Gather(positive_axis(dim, x.rank), wrap_negative=False), x, indices)


@operator("gather.out", lifts_scalars=True)
def gather(ctx: KernelContext, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return ctx.builder.add(ops.GatherElements(positive_axis(dim, x.rank), wrap_negative=False), x, indices)


@operator("nonzero.out")
def nonzero(ctx: KernelContext, x: Tensor) -> Tensor:
    return ctx.builder.add(ops.NonZero(), x)


def _against(builder: GraphBuilder, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the input, and the positions in it where the mask is set, after the two are broadcast together."""
    x = builder.broadcast(x, builder.sizes(mask))
    return x, builder.add(ops.NonZero(), builder.reshape(builder.broadcast(mask, builder.sizes(x)), [-1]))


@operator("masked_select.out")
def masked_select(ctx: KernelContext, x: Tensor, mask: Tensor) -> Expr:
    x, positions = _against(ctx.builder, x, mask)
    return ctx.expr(x).reshape([-1]).add(ops.GatherNd(), positions)


@operator("masked_scatter.out")
def masked_scatter(ctx: KernelContext, x: Tensor, mask: Tensor, source: Tensor) -> Expr:
    builder = ctx.builder
    x, positions = _against(builder, x, mask)
    updates = builder.slice(builder.reshape(source, [-1]), 0, 0, builder.size(positions, 0))
    return ctx.expr(x).reshape([-1]).add(ops.ScatterNd(), positions, updates).reshape(builder.sizes(x))


def segments_of(builder: GraphBuilder, edges: Expr, length: Expr) -> Expr:
    """Returns, for each position below `length`, how many of the edges are at or before it."""
    zeros = full(builder, [(length + 1).size], 0, ElementType.INT64)
    ones = full(builder, builder.sizes(edges.tensor), 1, ElementType.INT64)
    count = ops.ScatterNd(combine=Reduction.SUM, wrap_negative=False)
    marks = builder.add(count, zeros, edges.unsqueeze(1).tensor, ones)
    return Expr(builder, builder.slice(marks, 0, 0, -1)).add(ops.Cumulative(Reduction.SUM, 0))


@operator("repeat_interleave.Tensor_out")
def repeat_interleave(ctx: KernelContext, repeats: Tensor, output_size: Int | None) -> Expr:
    require(repeats.rank == 1, "the repeats must be a list")
    counts = ctx.expr(repeats).to(ElementType.INT64)
    counts = counts.checked(counts >= 0, "a number of repeats is negative")
    total = counts.reduce(Reduction.SUM, [0])
    if output_size is not None:
        counts = counts.checked(total.equal(size(output_size)), "the repeats do not add up to the output's size")
        total = ctx.expr(output_size)
    return segments_of(ctx.builder, counts.add(ops.Cumulative(Reduction.SUM, 0)), total)


@dataclass(frozen=True)
class _Addressing:
    """Advanced indexing in terms of `GatherNd`, which indexes leading axes only."""

    #: This permutation brings the indexed axes to the front.
    order: tuple[int, ...]
    positions: Tensor
    #: This permutation turns what `GatherNd` gives into what PyTorch does.
    result_order: tuple[int, ...]


def _address(builder: GraphBuilder, x: Tensor, indices: list[Tensor | None]) -> _Addressing:
    per_axis: list[Tensor | None] = []
    for index in indices:
        if index and index.dtype in _MASKS:
            found = builder.add(ops.NonZero(), index)
            per_axis += [builder.add(ops.Gather(1), found, as_tensor(axis)) for axis in range(index.rank)]
        else:
            per_axis.append(index and builder.convert(index, ElementType.INT64))
    indexed = {axis: index for axis, index in enumerate(per_axis) if index}
    require(indexed and len(per_axis) <= x.rank, "the indices do not fit the rank")
    first, *others = indexed.values()
    for other in others:  # only for its shape, which is that of all indices broadcast together
        first = builder.binary(BinaryFunction.MAXIMUM, first, other)
    shape = builder.sizes(first)
    columns = (builder.unsqueeze(builder.broadcast(index, shape), [-1]) for index in indexed.values())
    rest = [axis for axis in range(x.rank) if axis not in indexed]
    # The axes of the indices take the place of indexed axes that are adjacent, and otherwise come first.
    leading = min(indexed) if max(indexed) - min(indexed) == len(indexed) - 1 else 0
    kept = range(first.rank, first.rank + len(rest))
    return _Addressing(
        (*indexed, *rest),
        builder.add(ops.Concat(first.rank), *columns),
        (*kept[:leading], *range(first.rank), *kept[leading:]),
    )


def _axis_by_axis(builder: GraphBuilder, x: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """Lowers to plain gathers, if there is one index, or an outer product of indices for adjacent axes.

    Exports of padding and resizing have those. It returns None for any other indices.
    """
    given = {axis: index for axis, index in enumerate(indices) if index}
    if not given or any(index.dtype in _MASKS for index in given.values()):
        return None
    if len(given) > 1:
        last = max(given)
        for axis, index in given.items():
            if last - min(given) >= len(given) or not index.rank or index.shape[1:] != (1,) * (last - axis):
                return None
        given = {axis: builder.reshape(index, [-1]) for axis, index in given.items()}
    for axis, index in given.items():
        x = builder.add(ops.Gather(axis), x, index)
    return x


@operator("index.Tensor_out")
def index(ctx: KernelContext, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if gathered := _axis_by_axis(ctx.builder, x, indices):
        return gathered
    builder = ctx.builder
    address = _address(ctx.builder, x, indices)
    found = builder.add(ops.GatherNd(), builder.transpose(x, address.order), address.positions)
    return builder.transpose(found, address.result_order)


@operator("index_put.out", "index_put_")
def index_put(ctx: KernelContext, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    builder = ctx.builder
    address = _address(ctx.builder, x, indices)
    x = builder.transpose(x, address.order)
    positions = address.positions
    shape = builder.sizes(positions)[:-1] + builder.sizes(x)[positions.shape[-1] :]
    if values.rank > len(shape):
        values = builder.squeeze(values, range(values.rank - len(shape)))
    values = builder.broadcast(ctx.cast(values), [shape[axis] for axis in address.result_order])
    updates = builder.transpose(values, inverse_permutation(address.result_order))
    updated = builder.add(ops.ScatterNd(combine=ops.Reduction.SUM if accumulate else None), x, positions, updates)
    return builder.transpose(updated, inverse_permutation(address.order))


@operator("select_scatter.out")
def select_scatter(ctx: KernelContext, x: Tensor, values: Tensor, dim: int, position: Int) -> Tensor:
    return index_put(ctx, x, [*[None] * positive_axis(dim, x.rank), as_tensor(position)], values, False)


@operator("slice_scatter.out")
def slice_scatter(
    ctx: KernelContext, x: Tensor, values: Tensor, dim: int, start: Int | None, stop: Int | None, step: int
) -> Tensor:
    axis = positive_axis(dim, x.rank)
    every = iota(ctx.builder, ctx.builder.size(x, axis)).tensor
    return index_put(ctx, x, [*[None] * axis, take_slice(ctx, every, 0, start, stop, step)], values, False)
