"""Operators that resize and resample images."""

from collections.abc import Callable
from functools import partial

from inferd.formats.composites import blocks, sampling
from inferd.formats.composites.arranging import iota
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.formats.pte.aten.table import Int, KernelContext, operator, size, sizes
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require

_FILTERS = {0: sampling.LINEAR, 1: None, 2: sampling.cubic()}
_PADDINGS = {0: sampling.SamplePadding.ZEROS, 1: sampling.SamplePadding.BORDER, 2: sampling.SamplePadding.REFLECTION}


def _resize(
    ctx: KernelContext,
    x: Tensor,
    shape: list[Int] | None,
    factors: list[float] | None,
    interpolation: ops.Interpolation,
    coordinates: ops.Sampling,
) -> Tensor:
    builder = ctx.builder
    scales = None
    require(x.rank == 4 and len(shape or factors or ()) == 2, "it needs an image, and two sizes or two factors")
    if factors and not shape:
        source = ctx.expr(builder.pack(builder.sizes(x)[2:])).to(ElementType.FLOAT64)
        packed = (source * Tensor.constant([float(factor) for factor in factors])).to(ElementType.INT64).tensor
        # The factors matter only where the sizes were rounded.
        exact = (
            float(factor * (length or 1)).is_integer() for factor, length in zip(factors, x.shape[2:], strict=True)
        )
        if coordinates is not ops.Sampling.ALIGN_CORNERS and not all(exact):
            scales = float(factors[0]), float(factors[1])
    else:
        packed = builder.pack(sizes(shape or ()))
    op = ops.Resize(interpolation, coordinates, scales)
    return to_channels_first(builder, builder.add(op, to_channels_last(builder, x), packed))


@operator("upsample_nearest2d.vec_out")
def upsample_nearest(ctx: KernelContext, x: Tensor, shape: list[Int] | None, factors: list[float] | None) -> Tensor:
    return _resize(ctx, ctx.real(x), shape, factors, ops.Interpolation.FLOOR, ops.Sampling.ASYMMETRIC)


@operator("upsample_bilinear2d.vec_out")
def upsample_linear(
    ctx: KernelContext, x: Tensor, shape: list[Int] | None, align: bool, factors: list[float] | None
) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError("integers")
    coordinates = ops.Sampling.ALIGN_CORNERS if align else ops.Sampling.HALF_PIXEL
    return _resize(ctx, x, shape, factors, ops.Interpolation.LINEAR, coordinates)


def _antialiased(
    kernel: sampling.Filter,
    ctx: KernelContext,
    x: Tensor,
    shape: list[Int],
    align: bool,
    vertical: float | None,
    horizontal: float | None,
) -> Tensor:
    require(x.rank == 4 and len(shape) == 2, "it needs an image, and two sizes")
    if not x.dtype.is_float:
        raise UnsupportedError("integers")
    x = ctx.widen(x)
    for axis, count, factor in ((3, shape[1], horizontal), (2, shape[0], vertical)):
        source = ctx.wide(ctx.builder.size(x, axis))
        target = ctx.wide(count)
        if align:  # PyTorch aligns the corners only in the spacing of the samples
            spacing = ((source - 1) / (target - 1).maximum(1)).where(target > 1, 0)
        else:
            spacing = ctx.wide(1 / factor) if factor and factor > 0 else source / target
        spacing = spacing.where(source.not_equal(target), 1)
        positions = (ctx.wide(iota(ctx.builder, size(count)).tensor) + 0.5) * spacing - 0.5
        x = sampling.interpolate(ctx.builder, x, axis, positions, kernel, spacing.maximum(1), exclude_outside=True)
    return x


operator("_upsample_bilinear2d_aa.out")(partial(_antialiased, sampling.LINEAR))
operator("_upsample_bicubic2d_aa.out")(partial(_antialiased, sampling.cubic(-0.5)))


@operator("grid_sampler_2d.out", "grid_sampler_3d.out")
def grid_sample(ctx: KernelContext, x: Tensor, grid: Tensor, interpolation: int, padding: int, align: bool) -> Tensor:
    if interpolation not in _FILTERS or padding not in _PADDINGS:
        raise UnsupportedError(f"interpolation mode {interpolation} and padding mode {padding}")
    kernel = _FILTERS[interpolation]
    return sampling.grid_sample(ctx.builder, x, grid, kernel, _PADDINGS[padding], align, reflect_first=kernel is None)


def _shuffle(rearrange: Callable[..., Tensor], ctx: KernelContext, x: Tensor, block: int) -> Tensor:
    """Any number of axes may come before the channels."""
    builder = ctx.builder
    require(x.rank >= 3, "it needs channels, a height and a width")
    *leading, channels, height, width = builder.sizes(x)
    images = builder.reshape(x, [builder.product(leading), channels, height, width])
    result = rearrange(builder, images, block, channels_first=True, depth_first=False)
    return builder.reshape(result, leading + builder.sizes(result)[1:])


operator("pixel_shuffle.out")(partial(_shuffle, blocks.depth_to_space))
operator("pixel_unshuffle.out")(partial(_shuffle, blocks.space_to_depth))
