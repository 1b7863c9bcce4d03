"""Operators that send elements to positions, where several may meet."""

import math

from inferd.formats.composites.arranging import full, iota, pad
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import scatter_elements
from inferd.formats.pte.aten.indexing import embedding, segments_of
from inferd.formats.pte.aten.table import Int, KernelContext, Number, Result, operator, sizes
from inferd.formats.pte.memory import Uncomputed
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction
from inferd.graph.shapes import require

_REDUCTIONS = {
    "sum": Reduction.SUM,
    "mean": Reduction.SUM,
    "prod": Reduction.PRODUCT,
    "amax": Reduction.MAX,
    "amin": Reduction.MIN,
}
_BAG_SUM, _BAG_MEAN, _BAG_MAX = range(3)


def _scatter(
    ctx: KernelContext, x: Tensor, dim: int, indices: Tensor, source: Tensor, combine: Reduction | None
) -> Tensor:
    """The source is one number, or a tensor that is at least as large as the indices."""
    builder = ctx.builder
    if 0 in indices.shape:
        return x
    shape = builder.sizes(indices)
    if not source.rank:
        source = builder.broadcast(source, shape)
    elif not (source.is_fixed and source.shape == indices.shape):
        crop = ops.Slice(tuple(range(len(shape))), (1,) * len(shape))
        source = builder.add(crop, source, builder.pack([0] * len(shape)), builder.pack(shape))
    op = ops.ScatterNd(combine=combine, wrap_negative=False)
    return scatter_elements(builder, op, x, dim, indices, builder.convert(source, x.dtype))


@operator("scatter.src_out", "scatter.value_out", lifts_scalars=True)
def scatter(ctx: KernelContext, x: Tensor, dim: int, indices: Tensor, source: Tensor | Number) -> Tensor:
    return _scatter(ctx, x, dim, indices, ctx.cast(source), None)


@operator("scatter_add.out", lifts_scalars=True)
def scatter_add(ctx: KernelContext, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return _scatter(ctx, ctx.widen(x), dim, indices, source, Reduction.SUM)


@operator("scatter_reduce.two_out", lifts_scalars=True)
def scatter_reduce(
    ctx: KernelContext, x: Tensor, dim: int, indices: Tensor, source: Tensor, name: str, include_self: bool
) -> Expr:
    if name not in _REDUCTIONS:
        raise UnsupportedError(f"the reduction '{name}'")
    combine = _REDUCTIONS[name]
    x = ctx.widen(x)
    one = ctx.widen(1)
    if not include_self:
        # Any of the updates is a start that changes no maximum or minimum.
        start = {Reduction.SUM: ctx.widen(0), Reduction.PRODUCT: one}.get(combine, source)
        x = _scatter(ctx, x, dim, indices, start, None)
    total = ctx.expr(_scatter(ctx, x, dim, indices, source, combine))
    if name != "mean":
        return total
    own = full(ctx.builder, ctx.builder.sizes(x), include_self, x.dtype)
    counts = ctx.expr(_scatter(ctx, own, dim, indices, one, Reduction.SUM)).maximum(1)
    return total / counts if x.dtype.is_float else total // counts


@operator("_embedding_bag.out", "_embedding_bag_forward_only.out")
def embedding_bag(
    ctx: KernelContext,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding_id: int,
) -> list[Expr | Result]:
    builder = ctx.builder
    require((table.rank, ids.rank, offsets.rank) == (2, 1, 1), "it needs a matrix, a list of ids and one of offsets")
    if mode not in (_BAG_SUM, _BAG_MEAN, _BAG_MAX):
        raise UnsupportedError(f"mode {mode}")
    rows = ctx.wide(embedding(ctx, table, ids, padding_id, by_frequency, sparse))
    if weights:
        rows *= ctx.wide(weights).unsqueeze(1)
    # Bag 0 is a spare one, for padding.
    bags = segments_of(builder, ctx.expr(offsets).to(ElementType.INT64), ctx.length(ids, 0))
    bags = bags.where(ctx.expr(ids).not_equal(padding_id), 0).unsqueeze(1)
    count = ctx.length(offsets, 0) + 1

    def collect(updates: Tensor, combine: Reduction, start: float) -> Expr:
        empty = full(builder, [count.size, builder.size(updates, 1)], start, updates.dtype)
        filled = builder.add(ops.ScatterNd(combine=combine), empty, bags.tensor, updates)
        return ctx.expr(builder.slice(filled, 0, 1, (count - int(has_last_offset)).size))

    members = collect(full(builder, builder.sizes(bags.tensor), 1, rows.tensor.dtype), Reduction.SUM, 0)
    if mode == _BAG_MAX:
        result = collect(rows.tensor, Reduction.MAX, -math.inf).where(members > 0, 0)
    else:
        result = collect(rows.tensor, Reduction.SUM, 0)
    for_training = Uncomputed("use of what aten::_embedding_bag keeps for training")
    return [result / members.maximum(1) if mode == _BAG_MEAN else result, *[for_training] * 3]


@operator("col2im.out")
def fold(
    ctx: KernelContext,
    x: Tensor,
    shape: list[Int],
    kernel: list[int],
    dilations: list[int],
    padding: list[int],
    strides: list[int],
) -> Expr:
    """Sums the windows in [batch, channels * kernel, windows] into images. The batch may be left out."""
    builder = ctx.builder
    counts = {len(shape), *map(len, (kernel, dilations, padding, strides))}
    require(x.rank in (2, 3) and counts == {2}, "it needs columns, and two of each setting")
    require(min(*kernel, *dilations, *strides) > 0, "strides, dilations and kernel must be positive")
    require(min(padding) >= 0, "padding must not be negative")
    padded = [ctx.expr(length) + 2 * amount for length, amount in zip(shape, padding, strict=True)]
    positions = ctx.expr(0)
    for axis, length in enumerate(padded):
        windows = (length - (kernel[axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
        taps = iota(builder, kernel[axis], axis, 4)
        starts = iota(builder, windows.size, axis + 2, 4)
        positions = positions * length + taps * dilations[axis] + starts * strides[axis]
    planes = [*builder.sizes(x)[:-2], (ctx.length(x, -2) // math.prod(kernel)).size]
    columns = ctx.wide(x).reshape([builder.product(planes), -1]).transpose((1, 0))
    blank = full(builder, [(padded[0] * padded[1]).size, builder.product(planes)], 0, columns.tensor.dtype)
    total = ctx.expr(blank).add(ops.ScatterNd(combine=Reduction.SUM), positions.reshape([-1, 1]), columns)
    images = total.transpose((1, 0)).reshape([*planes, *(length.size for length in padded)])
    crop = [0] * len(planes) + [-amount for amount in padding]
    return ctx.expr(pad(builder, images.tensor, crop, crop)).reshape([*planes, *sizes(shape)])
