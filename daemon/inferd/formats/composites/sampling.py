"""Reading an image between its pixels. Positions are real, and pixel `i` lies at `i`."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from inferd.formats.composites.arranging import iota, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

#: A tap with this index reads zero.
NO_PIXEL = -1


class Filter(NamedTuple):
    """An interpolation filter, which weighs a pixel by its distance from a sample."""

    #: The weight is zero from this distance on.
    radius: int
    weight: Callable[[Expr], Expr]


def _cubic_weight(a: float, distance: Expr) -> Expr:
    near = distance.minimum(1)
    far = distance.maximum(1).minimum(2)
    # Both pieces are zero at 1, and the outer one at 2, so their sum needs no choice between them.
    return (near - 1) * (((a + 2) * near - 1) * near - 1) + a * (far - 1) * (far - 2) * (far - 2)


def cubic(a: float = -0.75) -> Filter:
    """Returns Keys' cubic filter. Pillow, and so antialiasing in PyTorch, has `a = -0.5`."""
    return Filter(2, partial(_cubic_weight, a))


LINEAR = Filter(1, lambda distance: (1 - distance).maximum(0))


class SamplePadding(enum.Enum):
    """What a sample outside the image reads, as in GridSample's `padding_mode`."""

    ZEROS = enum.auto()
    BORDER = enum.auto()
    REFLECTION = enum.auto()


class Taps(NamedTuple):
    """The pixels that make up each sample, along the last axis."""

    indices: Expr
    weights: Expr


def _real(size: Size, like: Expr) -> Expr:
    return Expr(like.builder, size).to(like.tensor.real_type)


def nearest_valid(pixels: Expr, size: Size) -> Expr:
    """Converts whole real numbers to indices, clamped to an axis of that size. The second clamp is for NaN."""
    last = Expr(pixels.builder, size) - 1
    return pixels.maximum(0).minimum(_real(last.size, pixels)).to(ElementType.INT64).maximum(0).minimum(last)


def interpolate(
    builder: GraphBuilder,
    x: Tensor,
    axis: int,
    positions: Expr,
    kernel: Filter,
    stretch: Expr | None = None,
    exclude_outside: bool = False,
) -> Tensor:
    """Returns the samples of one axis at a list of positions.

    To antialias, `stretch`, a scalar of at least 1, widens the filter. Taps beyond the ends read the pixel at the end,
    or with `exclude_outside` do not count.
    """
    axis = positive_axis(axis, x.rank)
    wide = Expr(builder, widened(builder, x))
    size = builder.size(x, axis)
    stretch = _real(1, positions) if stretch is None else stretch
    before = positions.apply(UnaryFunction.FLOOR)
    # Samples that all lie on pixels need one tap, which keeps an axis that is not resized cheap and exact.
    blends = (before.not_equal(positions) | (stretch > 1)).reduce(Reduction.MAX, [0])
    reach = (stretch * kernel.radius).apply(UnaryFunction.CEIL).to(ElementType.INT64).where(blends, 0)
    offsets = iota(builder, (2 * reach).maximum(1).size) - (reach - 1).maximum(0)
    pixels = before.unsqueeze(1) + offsets.to(positions.tensor.real_type)
    weights = kernel.weight(abs(pixels - positions.unsqueeze(1)) / stretch)
    if exclude_outside:
        weights = weights.where((pixels >= 0) & (pixels < _real(size, pixels)), 0)
    total = weights.reduce(Reduction.SUM, [1], keep_dims=True)
    weights = (weights / total.where(total.not_equal(0), 1)).to(wide.tensor.real_type)
    terms = wide.take(axis, nearest_valid(pixels, size)) * weights.unsqueeze(*range(2, x.rank - axis + 1))
    return terms.reduce(Reduction.SUM, [axis + 1]).to(x.real_type).tensor


def _reflected(positions: Expr, size: Size, about_centres: bool) -> Expr:
    """Mirrors positions about the outer pixels' centres, or about their far edges, until they lie between these."""
    if about_centres:
        low = 0.0
        span = _real(size, positions) - 1
    else:
        low = -0.5
        span = _real(size, positions)
    phase = abs(positions - low) % (2 * span).maximum(1)
    return phase.minimum(2 * span - phase).maximum(0) + low


def axis_taps(
    positions: Expr, size: Size, kernel: Filter | None, outside: SamplePadding, align_corners: bool = False
) -> Taps:
    """Adds an axis of taps to the positions. With no filter the nearest pixel is taken, of two the even one."""
    builder = positions.builder
    positions = positions.unsqueeze(-1)
    if kernel:
        offsets = (iota(builder, 2 * kernel.radius) + (1 - kernel.radius)).to(positions.tensor.real_type)
        pixels = positions.apply(UnaryFunction.FLOOR) + offsets
        weights = kernel.weight(abs(pixels - positions))
    else:
        pixels = positions.apply(UnaryFunction.ROUND)
        weights = Expr(builder, builder.broadcast(_real(1, pixels).tensor, builder.sizes(pixels.tensor)))
    indices = nearest_valid(
        _reflected(pixels, size, align_corners) if outside is SamplePadding.REFLECTION else pixels, size
    )
    if outside is SamplePadding.ZEROS:
        is_inside = (pixels >= 0) & (pixels < _real(size, pixels))
        return Taps(indices.where(is_inside, NO_PIXEL), weights.where(is_inside, 0))
    return Taps(indices, weights)


def joined_taps(images: Expr, sizes: Sequence[Size], axes: Sequence[Taps]) -> Taps:
    """Combines one tap of each axis in every way, into rows of `pixel_table`.

    The samples of all arguments broadcast.
    """
    builder = images.builder

    def flat(pairs: Expr) -> Expr:
        *samples, ours, theirs = builder.sizes(pairs.tensor)
        return pairs.reshape([*samples, builder.product([ours, theirs])])

    rows = images.unsqueeze(-1)
    weights = _real(1, axes[0].weights).unsqueeze(0)
    for size, taps in zip(sizes, axes, strict=True):
        outer = rows.unsqueeze(-1)
        inner = taps.indices.unsqueeze(-2)
        rows = flat((outer * size + inner).where((outer >= 0) & (inner >= 0), NO_PIXEL))
        weights = flat(weights.unsqueeze(-1) * taps.weights.unsqueeze(-2))
    return Taps(rows, weights)


def pixel_table(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Flattens [batch, *space, channels] to one row for each pixel, and a last row of zeros for `NO_PIXEL`."""
    *pixels, channels = builder.sizes(x)
    return pad_axis(builder, builder.reshape(widened(builder, x), [builder.product(pixels), channels]), 0, 0, 1)


def blend(table: Tensor, taps: Taps, reduction: Reduction = Reduction.SUM) -> Expr:
    """Combines the weighted pixels of each sample. The channels take the place of the axis of taps."""
    pixels = Expr(taps.indices.builder, table).add(ops.Gather(0), taps.indices)
    return (pixels * taps.weights.to(table.real_type).unsqueeze(-1)).reduce(reduction, [-2])


def grid_sample(
    builder: GraphBuilder,
    x: Tensor,
    grid: Tensor,
    kernel: Filter | None,
    outside: SamplePadding,
    align_corners: bool,
    reflect_first: bool = False,
) -> Tensor:
    """Samples [batch, channels, *space] at a grid of [batch, *samples, axes], last axis first, from -1 to 1.

    With no filter the nearest pixel is taken. PyTorch's `reflect_first` decides its ties outside the image.
    """
    require(grid.rank == x.rank > 2, "the grid does not fit the input")
    batch, channels, *space = builder.sizes(x)
    images, *samples, depth = builder.sizes(grid)
    fits = Expr(builder, images).equal(batch) & Expr(builder, depth).equal(len(space))
    batch = Expr(builder, batch).checked(fits, "the grid does not fit the input").size
    points = Expr(builder, widened(builder, grid)).reshape([batch, builder.product(samples), len(space)])

    def taps(axis: int) -> Taps:
        shifted = points.take(2, len(space) - 1 - axis) + 1
        length = _real(space[axis], points)
        positions = shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2
        if reflect_first and outside is SamplePadding.REFLECTION:
            positions = _reflected(positions, space[axis], align_corners)
        return axis_taps(positions, space[axis], kernel, outside, align_corners)

    joined = joined_taps(iota(builder, batch, 0, 2), space, [*map(taps, range(len(space)))])
    result = blend(pixel_table(builder, to_channels_last(builder, x)), joined).reshape([batch, *samples, channels])
    return to_channels_first(builder, result.to(x.real_type).tensor)
