"""The ways in which ONNX resizes: as `ops.Resize` where that is the same, and else one axis at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from inferd.formats.composites.arranging import iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.sampling import LINEAR, Filter, interpolate, nearest_valid
from inferd.formats.onnx.quantization import as_integers, as_quantized
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_FLOAT = ElementType.FLOAT32
_DOUBLE = ElementType.FLOAT64
#: This is the relative error of a scale or a region that is given in float32.
_FLOAT_ERROR = 2.0**-24
#: This is the relative error of a few operations in float64.
_DOUBLE_ERROR = 2.0**-49
CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class ResizeAxis:
    """One axis of a resize. Positions along it are computed in the type of its scale."""

    index: int
    source: Expr
    target: Expr
    scale: Expr
    #: If this is set, the scale is the target's size over the source's by definition.
    is_ratio: bool = False
    #: If this is set, the target's size is the scaled source's, rounded down.
    is_floor: bool = False
    #: These are the start and the end of the region that is resized, as fractions of the axis.
    region: tuple[Expr, Expr] | None = None

    def real(self, size: Expr) -> Expr:
        return size.to(self.scale.tensor.dtype)

    def in_float64(self) -> "ResizeAxis":
        scale = self.target.to(_DOUBLE) / self.source.to(_DOUBLE) if self.is_ratio else self.scale.to(_DOUBLE)
        region = self.region and (self.region[0].to(_DOUBLE), self.region[1].to(_DOUBLE))
        return replace(self, scale=scale, region=region)

    @property
    def known_scale(self) -> float | None:
        return float(self.scale.tensor.value) if self.scale.tensor.is_constant else None

    @property
    def may_shrink_to_one(self) -> bool:
        target = self.target.size
        return (self.known_scale or 0) < 2 and (target == 1 or not isinstance(target, int))

    @property
    def is_exact(self) -> bool:
        """Returns whether the scale is known to be the target's size over the source's."""
        scale = self.known_scale
        source = self.source.size
        if self.is_ratio:
            return True
        if scale is None:
            return False
        return (scale * source if isinstance(source, int) else scale).is_integer()


def _half_pixel(at: Expr, axis: ResizeAxis) -> Expr:
    return (at + 0.5) / axis.scale - 0.5


def _symmetric(at: Expr, axis: ResizeAxis) -> Expr:
    source = axis.real(axis.source)
    return source / 2 * (1 - axis.real(axis.target) / (axis.scale * source)) + (at + 0.5) / axis.scale - 0.5


def _cropped(at: Expr, axis: ResizeAxis) -> Expr:
    if not axis.region:
        raise UnsupportedError(f"{CROP} and no roi")
    start, end = axis.region
    last = axis.real(axis.source - 1)
    spread = start * last + at * (end - start) * last / axis.real(axis.target - 1)
    return spread.where(axis.target > 1, 0.5 * (start + end) * last)


#: For each `coordinate_transformation_mode`, this gives where in the input an index of the output lies.
POSITIONS: Mapping[str, Callable[[Expr, ResizeAxis], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis).where(axis.target > 1, 0),
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "asymmetric": lambda at, axis: at / axis.scale,
    "align_corners": lambda at, axis: at * axis.real(axis.source - 1) / axis.real((axis.target - 1).maximum(1)),
    CROP: _cropped,
}
ROUNDINGS: Mapping[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: (x - 0.5).apply(UnaryFunction.CEIL),
    "round_prefer_ceil": lambda x: (x + 0.5).apply(UnaryFunction.FLOOR),
    "floor": lambda x: x.apply(UnaryFunction.FLOOR),
    "ceil": lambda x: x.apply(UnaryFunction.CEIL),
}
_SAMPLINGS = {
    "half_pixel": ops.Sampling.HALF_PIXEL,
    "pytorch_half_pixel": ops.Sampling.HALF_PIXEL,
    "asymmetric": ops.Sampling.ASYMMETRIC,
    "align_corners": ops.Sampling.ALIGN_CORNERS,
}


@dataclass(frozen=True)
class ResizeMode:
    """The attributes of a `Resize` that decide how it samples its input."""

    #: This is the `coordinate_transformation_mode`.
    coordinate_mode: str
    #: With no filter, the nearest pixel is taken.
    kernel: Filter | None
    #: This is the `nearest_mode`. None is the rule before opset 11: down when it enlarges, and up when it shrinks.
    rounding: str | None
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def repeats(self, axis: ResizeAxis) -> bool:
        """Returns whether this mode only repeats each pixel of the axis, as `ops.Resize` then does."""
        scale = axis.known_scale
        # A reciprocal that is rounded down would put the first copy of a pixel just before it.
        if self.kernel or not (scale and scale.is_integer() and float(np.float32(1 / scale)) * scale >= 1):
            return False
        if self.coordinate_mode in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
            return self.rounding in ("round_prefer_floor", "round_prefer_ceil")
        if self.coordinate_mode == "asymmetric" and scale == 2 and self.rounding == "round_prefer_floor":
            return True
        return self.coordinate_mode in ("asymmetric", "tf_half_pixel_for_nn") and self.rounding in ("floor", None)

    def is_bilinear(self, axis: ResizeAxis) -> bool:
        """Returns whether `ops.Resize` interpolates the axis in the same way.

        It ignores the scale if the size is kept.
        """
        scale = axis.known_scale
        if self.kernel is not LINEAR or self.coordinate_mode not in _SAMPLINGS or (self.antialias and (scale or 0) < 1):
            return False
        return axis.is_exact or self.coordinate_mode == "align_corners" or (scale is not None and not 1 < scale < 1.5)


def resized(builder: GraphBuilder, x: Tensor, axes: Sequence[ResizeAxis], mode: ResizeMode) -> Tensor:
    axes = [axis for axis in axes if axis.known_scale != 1 or mode.coordinate_mode == CROP]
    real = as_quantized(builder, x)
    if real.real_type.is_float and all(mode.repeats(axis) or mode.is_bilinear(axis) for axis in axes):
        return as_integers(builder, _as_images(builder, real, axes, mode), real)
    along = partial(_along, builder, mode)
    if not mode.kernel:
        return reduce(along, axes, x)
    require(x.dtype is not ElementType.BOOL, "it cannot interpolate bool")
    if x.dtype.size < 4:
        wide = _FLOAT
    elif x.dtype.is_float:
        wide = x.dtype
    else:
        wide = _DOUBLE
    result = Expr(builder, reduce(along, axes, builder.convert(x, wide)))
    if x.dtype.is_integer:
        low, high = map(float, x.dtype.limits)
        result = result.apply(UnaryFunction.ROUND).add(ops.Clamp((low, high)))
    return result.to(x.dtype).tensor


def _as_images(builder: GraphBuilder, x: Tensor, axes: Sequence[ResizeAxis], mode: ResizeMode) -> Tensor:
    """Resizes neighbouring axes in pairs, each as the height and width of images."""
    by_axis = {axis.index: axis for axis in axes}
    order = list(range(x.rank))
    # The axes are put in the order of the layers around the resize, so that the transposes cancel.
    is_channels_first = x.rank > 2 and x.rank - 1 in by_axis and 1 not in by_axis
    if is_channels_first:
        x = move_axis(builder, x, 1, -1)
        order = [0, *order[2:], 1]
    for last in reversed(range(x.rank)):
        if width := by_axis.pop(order[last], None):
            height = by_axis.pop(order[last - 1], None) if last else None
            sizes = builder.sizes(x)
            first = last - bool(height)
            outer = sizes[:first]
            inner = sizes[last + 1 :]
            if x.rank == 4 and (first, last) == (1, 2):
                x = _resize_images(builder, x, height, width, mode)
            else:
                shape = [builder.product(outer), sizes[first] if height else 1, sizes[last], builder.product(inner)]
                images = _resize_images(builder, builder.reshape(x, shape), height, width, mode)
                x = builder.reshape(images, [*outer, *(axis.target.size for axis in (height, width) if axis), *inner])
    return move_axis(builder, x, -1, 1) if is_channels_first else x


def _resize_images(
    builder: GraphBuilder, x: Tensor, height: ResizeAxis | None, width: ResizeAxis, mode: ResizeMode
) -> Tensor:
    size = builder.pack([height.target.size if height else 1, width.target.size])
    if not mode.kernel:
        return builder.add(ops.Resize(ops.Interpolation.FLOOR, ops.Sampling.ASYMMETRIC), x, size)
    scales = None
    for position, axis in ((1, height), (2, width)):
        if not axis or mode.coordinate_mode == "align_corners":
            continue
        stride = 1 / (axis.known_scale or 1)
        if not axis.is_exact and axis.is_floor and stride.is_integer() and stride < 2**31:
            # No sample reads the pixels that are left over, and without them the scale follows from the sizes.
            x = builder.slice(x, position, 0, (axis.target * int(stride)).size)
        elif not axis.is_exact:
            scales = ((height and height.known_scale) or 1.0, width.known_scale or 1.0)
        if (
            mode.coordinate_mode == "pytorch_half_pixel" and axis.may_shrink_to_one
        ):  # it is then the input's first pixel
            x = builder.slice(x, position, 0, axis.source.where(axis.target > 1, 1).size)
    return builder.add(ops.Resize(ops.Interpolation.LINEAR, _SAMPLINGS[mode.coordinate_mode], scales), x, size)


def _with_exact_ties(positions: Expr, axis: ResizeAxis, mode: ResizeMode) -> Expr:
    """Puts a position on a pixel, or halfway between two, if only a rounding error keeps it from there.

    Sizes give exact positions. A scale or a region in float32 stands for any number that rounds to it, such as 0.3.
    """
    follows_from_sizes = mode.coordinate_mode == "align_corners" or (axis.is_ratio and mode.coordinate_mode != CROP)
    # The error grows with the distance over which the scale or the region acts.
    if axis.region:
        distance = axis.real(axis.source) * abs(axis.region[0]).maximum(abs(axis.region[1]))
    elif mode.coordinate_mode == "half_pixel_symmetric":
        distance = axis.real(axis.source)
    else:
        distance = abs(positions) + 1
    error = distance * (_DOUBLE_ERROR if follows_from_sizes else _FLOAT_ERROR)
    ties = (positions * 2).apply(UnaryFunction.ROUND) / 2
    return ties.where(abs(positions - ties) <= error, positions)


def _along(builder: GraphBuilder, mode: ResizeMode, x: Tensor, axis: ResizeAxis) -> Tensor:
    if not mode.kernel:
        axis = axis.in_float64()
    indices = axis.real(iota(builder, axis.target.size))
    positions = POSITIONS[mode.coordinate_mode](indices, axis)
    if mode.coordinate_mode != CROP:
        positions = positions.where(axis.scale.not_equal(1), indices)
    if mode.kernel:
        stretch = (1 / axis.scale).maximum(1) if mode.antialias else None
        samples = interpolate(builder, x, axis.index, positions, mode.kernel, stretch, mode.exclude_outside)
        result = Expr(builder, samples)
    else:
        positions = _with_exact_ties(positions, axis, mode)
        pixels = ROUNDINGS[mode.rounding or "floor"](positions)
        if not mode.rounding:
            pixels = pixels.where(axis.scale >= 1, ROUNDINGS["ceil"](positions))
        result = Expr(builder, x).take(axis.index, nearest_valid(pixels, axis.source.size))
    if mode.coordinate_mode == CROP:
        is_inside = (positions >= 0) & (positions <= axis.real(axis.source - 1))
        result = result.where(is_inside.unsqueeze(*range(1, x.rank - axis.index)), mode.extrapolation)
    return result.tensor
