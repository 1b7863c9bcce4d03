"""Resizing, and sampling at a grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from inferd.formats.composites.arranging import elements, iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.sampling import LINEAR, Filter, Outside, cubic, grid_sample, interpolate, nearest_valid
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import as_real, as_stored
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import check_axes, element_count, positive_axis, require

_FLOAT = ElementType.FLOAT32
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    """One axis of a resize. Its arithmetic is ONNX Runtime's, in float32: the last bit can decide a pixel."""

    index: int
    source: Expr
    target: Expr
    scale: Expr
    #: Whether the scale is the target's size over the source's by definition.
    is_ratio: bool = False
    #: Whether the target's size is the scaled source's, rounded down.
    is_floor: bool = False
    #: The start and the end of the region that is resized, as shares of the axis.
    region: tuple[Expr, Expr] | None = None

    @property
    def known_scale(self) -> float | None:
        return float(self.scale.tensor.value) if self.scale.tensor.is_constant else None

    @property
    def may_shrink_to_one(self) -> bool:
        target = self.target.size
        return (self.known_scale or 0) < 2 and (target == 1 or not isinstance(target, int))

    @property
    def is_exact(self) -> bool:
        """Whether the scale is known to be the target's size over the source's."""
        scale, source = self.known_scale, self.source.size
        return self.is_ratio or (
            scale is not None and (scale * (source if isinstance(source, int) else 1)).is_integer()
        )


def _half_pixel(at: Expr, axis: _Axis) -> Expr:
    return (at + 0.5) / axis.scale - 0.5


def _symmetric(at: Expr, axis: _Axis) -> Expr:
    source = axis.source.to(_FLOAT)
    return source / 2 * (1 - axis.target.to(_FLOAT) / (axis.scale * source)) + (at + 0.5) / axis.scale - 0.5


def _cropped(at: Expr, axis: _Axis) -> Expr:
    if not axis.region:
        raise UnsupportedError(f"{_CROP} and no roi")
    (start, end), last = axis.region, (axis.source - 1).to(_FLOAT)
    spread = start * last + at * (end - start) * last / (axis.target - 1).to(_FLOAT)
    return spread.where(axis.target > 1, 0.5 * (start + end) * last)


#: Where in the input each index of the output lies.
_POSITIONS: Mapping[str, Callable[[Expr, _Axis], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis).where(axis.target > 1, 0),
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "asymmetric": lambda at, axis: at / axis.scale,
    "align_corners": lambda at, axis: at * (axis.source - 1).to(_FLOAT) / (axis.target - 1).maximum(1).to(_FLOAT),
    _CROP: _cropped,
}
_ROUNDINGS: Mapping[str, Callable[[Expr], Expr]] = {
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
class _Method:
    positions: str
    #: None takes the nearest pixel.
    kernel: Filter | None
    #: None is the rule before opset 11: down when it enlarges, and up when it shrinks.
    rounding: str | None
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def repeats(self, axis: _Axis) -> bool:
        """Whether it only repeats each pixel, as `ops.Resize` then does."""
        scale = axis.known_scale
        # A reciprocal that is rounded down would put the first copy of a pixel just before it.
        if self.kernel or not (scale and scale.is_integer() and float(np.float32(1 / scale)) * scale >= 1):
            return False
        if self.positions in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
            return self.rounding in ("round_prefer_floor", "round_prefer_ceil")
        if self.positions == "asymmetric" and scale == 2 and self.rounding == "round_prefer_floor":
            return True
        return self.positions in ("asymmetric", "tf_half_pixel_for_nn") and self.rounding in ("floor", None)

    def is_bilinear(self, axis: _Axis) -> bool:
        """Whether `ops.Resize` interpolates in the same way. It ignores the scale of an axis that keeps its size."""
        scale = axis.known_scale
        if self.kernel is not LINEAR or self.positions not in _SAMPLINGS or (self.antialias and (scale or 0) < 1):
            return False
        return axis.is_exact or self.positions == "align_corners" or (scale is not None and not 1 < scale < 1.5)


def _resized(builder: GraphBuilder, x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    axes = [axis for axis in axes if axis.known_scale != 1 or method.positions == _CROP]
    real = as_real(builder, x)
    if real.real_type.is_float and all(method.repeats(axis) or method.is_bilinear(axis) for axis in axes):
        return as_stored(builder, _as_images(builder, real, axes, method), real)
    if not method.kernel:
        return reduce(lambda partial, axis: _along(builder, partial, axis, method), axes, x)
    require(x.dtype is not ElementType.BOOL, "it cannot interpolate bool")
    wide = _FLOAT if x.dtype.size < 4 else x.dtype if x.dtype.is_float else ElementType.FLOAT64
    result = Expr(
        builder, reduce(lambda partial, axis: _along(builder, partial, axis, method), axes, builder.convert(x, wide))
    )
    if x.dtype.is_integer:
        low, high = map(float, x.dtype.limits)
        result = result.apply(UnaryFunction.ROUND).add(ops.Clamp((low, high)))
    return result.to(x.dtype).tensor


def _as_images(builder: GraphBuilder, x: Tensor, axes: Sequence[_Axis], method: _Method) -> Tensor:
    """Resizes neighbouring axes in pairs, each as the height and width of images."""
    by_axis = {axis.index: axis for axis in axes}
    order = list(range(x.rank))
    # In the order of the layers around it, so that the transposes cancel.
    is_channels_first = x.rank > 2 and x.rank - 1 in by_axis and 1 not in by_axis
    if is_channels_first:
        x, order = move_axis(builder, x, 1, -1), [0, *order[2:], 1]
    for last in reversed(range(x.rank)):
        if width := by_axis.pop(order[last], None):
            height = by_axis.pop(order[last - 1], None) if last else None
            sizes, first = builder.sizes(x), last - bool(height)
            outer, inner = sizes[:first], sizes[last + 1 :]
            if x.rank == 4 and (first, last) == (1, 2):
                x = _resize_images(builder, x, height, width, method)
            else:
                shape = [builder.product(outer), sizes[first] if height else 1, sizes[last], builder.product(inner)]
                images = _resize_images(builder, builder.reshape(x, shape), height, width, method)
                x = builder.reshape(images, [*outer, *(axis.target.size for axis in (height, width) if axis), *inner])
    return move_axis(builder, x, -1, 1) if is_channels_first else x


def _resize_images(builder: GraphBuilder, x: Tensor, height: _Axis | None, width: _Axis, method: _Method) -> Tensor:
    size = builder.pack([height.target.size if height else 1, width.target.size])
    if not method.kernel:
        return builder.add(ops.Resize(ops.Interpolation.FLOOR, ops.Sampling.ASYMMETRIC), x, size)
    scales = None
    for position, axis in ((1, height), (2, width)):
        if not axis or method.positions == "align_corners":
            continue
        stride = 1 / (axis.known_scale or 1)
        if not axis.is_exact and axis.is_floor and stride.is_integer() and stride < 2**31:
            # No sample reads the pixels that are left over, and without them the scale follows from the sizes.
            x = builder.slice(x, position, 0, (axis.target * int(stride)).size)
        elif not axis.is_exact:
            scales = ((height and height.known_scale) or 1.0, width.known_scale or 1.0)
        if method.positions == "pytorch_half_pixel" and axis.may_shrink_to_one:  # it is then the input's first pixel
            x = builder.slice(x, position, 0, axis.source.where(axis.target > 1, 1).size)
    return builder.add(ops.Resize(ops.Interpolation.LINEAR, _SAMPLINGS[method.positions], scales), x, size)


def _along(builder: GraphBuilder, x: Tensor, axis: _Axis, method: _Method) -> Tensor:
    indices = iota(builder, axis.target.size).to(_FLOAT)
    positions = _POSITIONS[method.positions](indices, axis)
    if method.positions != _CROP:
        positions = positions.where(axis.scale.not_equal(1), indices)
    if method.kernel:
        stretch = (1 / axis.scale).maximum(1) if method.antialias else None
        result = Expr(
            builder, interpolate(builder, x, axis.index, positions, method.kernel, stretch, method.exclude_outside)
        )
    else:
        pixels = _ROUNDINGS[method.rounding or "floor"](positions)
        if not method.rounding:
            pixels = pixels.where(axis.scale >= 1, _ROUNDINGS["ceil"](positions))
        result = Expr(builder, x).take(axis.index, nearest_valid(pixels, axis.source.size))
    if method.positions == _CROP:
        is_inside = (positions >= 0) & (positions <= (axis.source - 1).to(_FLOAT))
        result = result.where(is_inside.unsqueeze(*range(1, x.rank - axis.index)), method.extrapolation)
    return result.tensor


def _reals(builder: GraphBuilder, values: Tensor, count: int, role: str) -> list[Expr]:
    require(values.dtype.is_float and values.shape in ((count,), (None,)), f"the {role} must be {count} real numbers")
    row = Expr(builder, values).to(_FLOAT).reshape([count])
    return [row.take(0, at) for at in range(count)]


def _by_scales(builder: GraphBuilder, x: Tensor, axes: Sequence[int], scales: Tensor) -> list[_Axis]:
    def scaled(index: int, scale: Expr) -> _Axis:
        source, scale = Expr(builder, builder.size(x, index)), scale.checked(scale > 0, "scales must be positive")
        return _Axis(index, source, (source.to(_FLOAT) * scale).to(ElementType.INT64), scale, is_floor=True)

    return [*map(scaled, axes, _reals(builder, scales, len(axes), "scales"))]


def _copied_size(builder: GraphBuilder, sizes: Tensor, at: int) -> tuple[Tensor, int] | None:
    """The tensor and the axis whose size an element of a list is, if it only passed through to there."""
    while (node := builder.producer(sizes)) and sizes.rank < 2 and 0 <= at < (element_count(sizes.shape) or 0):
        match node.op, node.inputs:
            case ops.ShapeOf(), [source]:
                return source, at
            case ops.Convert() | ops.Reshape(), [source, *_] if sizes.dtype in (ElementType.INT32, ElementType.INT64):
                sizes = source
            case ops.Gather(), [source, indices] if indices.is_constant and source.rank == 1:
                sizes, at = source, int(indices.value.flat[at])
            case ops.Slice(steps=(1,)), [source, start, _] if start.is_constant and start.value[0] >= 0:
                sizes, at = source, at + int(start.value[0])
            case ops.Concat(), parts if sizes.known:
                sizes, at = [(part, index) for part in parts for index in range(part.fixed_shape[0])][at]
            case _:
                break
    return None


def _by_sizes(call: Call, x: Tensor, axes: Sequence[int], given: Tensor) -> list[_Axis]:
    require(given.rank == 1, "the sizes must be a list")
    sizes = elements(call.builder, call.builder.reshape(given, [len(axes)]))
    sources = [Expr(call.builder, call.builder.size(x, index)) for index in axes]
    targets = [Expr(call.builder, size) for size in sizes]
    scales = [target.to(_FLOAT) / source.to(_FLOAT) for source, target in zip(sources, targets, strict=True)]
    # Exporters copy a free batch size from the input's shape. Knowing that saves resizing along it.
    for at, index in enumerate(axes):
        if _copied_size(call.builder, given, at) == (x, index):
            targets[at], scales[at] = sources[at], Expr(call.builder, scalar(1, _FLOAT))
    policies = {"stretch": None, "not_larger": Expr.minimum, "not_smaller": Expr.maximum}
    if (pick := call.one_of("keep_aspect_ratio_policy", "stretch", policies)) and scales:
        scales = [reduce(pick, scales)] * len(axes)
        targets = [(source.to(_FLOAT) * scales[0] + 0.5).to(ElementType.INT64) for source in sources]
    return [_Axis(*fields, is_ratio=not pick) for fields in zip(axes, sources, targets, scales, strict=True)]


@operator("Upsample")
def upsample(call: Call) -> Tensor:
    x = call.input(0)
    scales = call.input(1) if call.opset >= 9 else Tensor.constant(np.array(call.reals("scales"), np.float32))
    method = _Method("asymmetric", call.one_of("mode", "nearest", {"nearest": None, "linear": LINEAR}), None)
    return _resized(call.builder, x, _by_scales(call.builder, x, range(x.rank), scales), method)


@operator("Resize")
def resize(call: Call) -> Tensor:
    if call.opset < 11:
        return upsample(call)
    builder, x = call.builder, call.input(0)
    kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic(call.real("cubic_coeff_a", -0.75))}
    method = _Method(
        call.one_of("coordinate_transformation_mode", "half_pixel", {name: name for name in _POSITIONS}),
        call.one_of("mode", "nearest", kernels),
        call.one_of("nearest_mode", "round_prefer_floor", {name: name for name in _ROUNDINGS}),
        call.flag("antialias"),
        call.flag("exclude_outside"),
        call.real("extrapolation_value", 0.0),
    )
    require(method.kernel or not method.antialias, "it cannot antialias the nearest pixel")
    indices = [positive_axis(axis, x.rank) for axis in call.integers("axes", range(x.rank))]
    check_axes(indices, x.rank)
    # An empty tensor stands for one that is left out.
    region, scales, sizes = (
        given if given and 0 not in given.shape else None for given in map(call.optional, (1, 2, 3))
    )
    if sizes:
        require(not (scales and scales.is_fixed), "it has both scales and sizes")
        axes = _by_sizes(call, x, indices, sizes)
    else:
        call.text("keep_aspect_ratio_policy", "")  # it concerns only sizes
        axes = _by_scales(builder, x, indices, scales or call.input(3))
    if region and method.positions == _CROP:
        bounds = _reals(builder, region, 2 * len(axes), "roi")
        axes = [replace(axis, region=(bounds[at], bounds[at + len(axes)])) for at, axis in enumerate(axes)]
    return _resized(builder, x, axes, method)


@operator("GridSample", "com.microsoft.GridSample")
def sample_grid(call: Call) -> Tensor:
    if not call.input(0).dtype.is_float:
        raise UnsupportedError(f"an input of {call.input(0).dtype}")
    kernels = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(), "bicubic": cubic()}
    kernel = call.one_of("mode", "linear", kernels)
    outside = call.one_of("padding_mode", "zeros", {kind.name.lower(): kind for kind in Outside})
    return grid_sample(call.builder, call.input(0), call.input(1), kernel, outside, call.flag("align_corners"))
