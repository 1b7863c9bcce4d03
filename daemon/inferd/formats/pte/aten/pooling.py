"""Pools over one, two or three spatial axes, of inputs with or without a batch axis."""

from collections.abc import Callable
from functools import partial

from inferd.formats.composites import windows
from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.products import per_axis
from inferd.formats.pte.aten.table import Int, KernelContext, operator, size
from inferd.graph import Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction
from inferd.graph.shapes import require


def _geometry(space: int, strides: list[int], padding: list[int], dilations: list[int], ceil: bool) -> windows.Geometry:
    strides, dilations, padding = (per_axis(values, space) for values in (strides, dilations, padding))
    return windows.Geometry(strides, dilations, padding, padding, ops.Fit.CEIL if ceil else ops.Fit.FLOOR)


def _channels_last(ctx: KernelContext, x: Tensor, space: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns the input as a batch of real numbers, and the way back for a result."""
    require(x.rank - space in (1, 2), f"{x} does not have channels and {space} spatial axes")
    builder = ctx.builder
    added = [0] * (space + 2 - x.rank)
    batch = windows.to_channels_last(builder, builder.unsqueeze(ctx.real(x), added))
    return batch, lambda result: builder.squeeze(windows.to_channels_first(builder, result), added)


def _max_pool(
    space: int,
    ctx: KernelContext,
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    ceil: bool,
) -> list[Tensor]:
    geometry = _geometry(space, strides or kernel, padding, dilations, ceil)
    kernel = per_axis(kernel, space)
    batch, restore = _channels_last(ctx, x, space)
    pooled = windows.pool(ctx.builder, ops.MaxPool, batch, kernel, geometry)
    return [restore(pooled), restore(windows.positions_of_maxima(ctx.builder, batch, pooled, kernel, geometry))]


def _average_pool(
    space: int,
    ctx: KernelContext,
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    builder = ctx.builder
    geometry = _geometry(space, strides or kernel, padding, [1], ceil)
    kernel = per_axis(kernel, space)
    if not x.dtype.is_float and (divisor is not None or space > 2):
        raise UnsupportedError("integers")  # a quotient of several nodes can fall just short of a whole number
    batch, restore = _channels_last(ctx, x, space)
    means = windows.pool(builder, ops.AveragePool, batch, kernel, geometry, count_padding and divisor is None)
    if divisor is None:
        return restore(means)
    require(divisor, "the divisor must not be zero")
    pixels = ctx.expr(1)
    for axis in range(space):
        starts = iota(builder, builder.size(means, axis + 1), axis + 1, batch.rank) * geometry.strides[axis]
        starts -= geometry.before[axis]
        pixels *= (starts + kernel[axis]).minimum(ctx.length(batch, axis + 1)) - starts.maximum(0)
    return restore((ctx.wide(means) * (ctx.wide(pixels.tensor) / divisor)).tensor)


@operator("avg_pool1d.out")
def average_pool_1d(
    ctx: KernelContext,
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
) -> Tensor:
    return _average_pool(1, ctx, x, kernel, strides, padding, ceil, count_padding, None)


def _adaptive_average_pool(space: int, ctx: KernelContext, x: Tensor, shape: list[Int]) -> Tensor:
    require(len(shape) == space < x.rank, f"it needs channels, and a size for each of {space} axes")
    lengths = zip(x.shape[-space:], shape, strict=True)
    kernel = [old // new for old, new in lengths if old and isinstance(new, int) and new > 0 and old % new == 0]
    if len(kernel) == space:
        return x if max(kernel) == 1 else _average_pool(space, ctx, x, kernel, kernel, [0], False, False, None)
    result = ctx.wide(x)
    for axis, count in enumerate(shape, x.rank - space):
        result = _adaptive_means(ctx, result, axis, ctx.expr(size(count)))
    return result.tensor


def _adaptive_means(ctx: KernelContext, x: Expr, axis: int, count: Expr) -> Expr:
    """Each window is gathered at the length of the longest, and what lies past its end is masked."""
    builder = ctx.builder
    length = ctx.length(x.tensor, axis)
    rank = x.tensor.rank - axis + 1
    window = iota(builder, count.size, 0, rank)
    starts = window * length // count
    stops = -(-(window + 1) * length // count)
    longest = (length + count - 1) // count + (length % count).minimum(1)
    at = starts + iota(builder, longest.size, 1, rank)
    pixels = x.take(axis, at.minimum(length - 1).reshape([count.size, longest.size])).where(at < stops, 0)
    return pixels.reduce(Reduction.SUM, [axis + 1]) / ctx.wide((stops - starts).take(1, 0).tensor)


operator("adaptive_avg_pool1d.out")(partial(_adaptive_average_pool, 1))
for _space in (2, 3):
    operator(f"max_pool{_space}d_with_indices.out")(partial(_max_pool, _space))
    operator(f"avg_pool{_space}d.out")(partial(_average_pool, _space))
    operator(f"_adaptive_avg_pool{_space}d.out")(partial(_adaptive_average_pool, _space))
