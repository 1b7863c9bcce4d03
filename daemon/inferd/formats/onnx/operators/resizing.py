"""Resizing, and sampling at a grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from inferd.formats.composites.arranging import elements
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.sampling import LINEAR, Outside, cubic, grid_sample
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.resize_methods import CROP, POSITIONS, ROUNDINGS, Axis, Method, resized
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import check_axes, element_count, positive_axis, require

_FLOAT = ElementType.FLOAT32


def _reals(builder: GraphBuilder, values: Tensor, count: int, role: str) -> list[Expr]:
    require(values.dtype.is_float and values.shape in ((count,), (None,)), f"the {role} must be {count} real numbers")
    row = Expr(builder, values).to(_FLOAT).reshape([count])
    return [row.take(0, at) for at in range(count)]


def _by_scales(builder: GraphBuilder, x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Axis]:
    def scaled(index: int, scale: Expr) -> Axis:
        source = Expr(builder, builder.size(x, index))
        scale = scale.checked(scale > 0, "scales must be positive")
        return Axis(index, source, (source.to(_FLOAT) * scale).to(ElementType.INT64), scale, is_floor=True)

    return [*map(scaled, axes, _reals(builder, scales, len(axes), "scales"))]


def _copied_size(builder: GraphBuilder, sizes: Tensor, at: int) -> tuple[Tensor, int] | None:
    """Returns the tensor and the axis whose size an element of a list is, if it only passed through to there."""
    while (node := builder.producer(sizes)) and sizes.rank < 2 and 0 <= at < (element_count(sizes.shape) or 0):
        match node.op, node.inputs:
            case ops.ShapeOf(), [source]:
                return source, at
            case ops.Convert() | ops.Reshape(), [source, *_] if sizes.dtype in (ElementType.INT32, ElementType.INT64):
                sizes = source
            case ops.Gather(), [source, indices] if indices.is_constant and source.rank == 1:
                sizes = source
                at = int(indices.value.flat[at])
            case ops.Slice(steps=(1,)), [source, start, _] if start.is_constant and start.value[0] >= 0:
                sizes = source
                at = at + int(start.value[0])
            case ops.Concat(), parts if sizes.known:
                sizes, at = [(part, index) for part in parts for index in range(part.fixed_shape[0])][at]
            case _:
                break
    return None


def _by_sizes(call: Call, x: Tensor, axes: Sequence[int], given: Tensor) -> list[Axis]:
    require(given.rank == 1, "the sizes must be a list")
    sizes = elements(call.builder, call.builder.reshape(given, [len(axes)]))
    sources = [Expr(call.builder, call.builder.size(x, index)) for index in axes]
    targets = [Expr(call.builder, size) for size in sizes]
    scales = [target.to(_FLOAT) / source.to(_FLOAT) for source, target in zip(sources, targets, strict=True)]
    # Exporters copy a free batch size from the input's shape. Knowing that saves resizing along it.
    measured = Float16Builder.of(call.builder).unrounded(x)
    for at, index in enumerate(axes):
        if _copied_size(call.builder, given, at) == (measured, index):
            targets[at] = sources[at]
            scales[at] = Expr(call.builder, scalar(1, _FLOAT))
    policies = {"stretch": None, "not_larger": Expr.minimum, "not_smaller": Expr.maximum}
    if (pick := call.one_of("keep_aspect_ratio_policy", "stretch", policies)) and scales:
        scales = [reduce(pick, scales)] * len(axes)
        targets = [(source.to(_FLOAT) * scales[0] + 0.5).to(ElementType.INT64) for source in sources]
    return [Axis(*fields, is_ratio=not pick) for fields in zip(axes, sources, targets, scales, strict=True)]


@operator("Upsample")
def upsample(call: Call) -> Tensor:
    x = call.input(0)
    scales = call.input(1) if call.opset >= 9 else Tensor.constant(np.array(call.reals("scales"), np.float32))
    method = Method("asymmetric", call.one_of("mode", "nearest", {"nearest": None, "linear": LINEAR}), None)
    return resized(call.builder, x, _by_scales(call.builder, x, range(x.rank), scales), method)


@operator("Resize")
def resize(call: Call) -> Tensor:
    if call.opset < 11:
        return upsample(call)
    builder = call.builder
    x = call.input(0)
    kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic(call.real("cubic_coeff_a", -0.75))}
    method = Method(
        call.one_of("coordinate_transformation_mode", "half_pixel", {name: name for name in POSITIONS}),
        call.one_of("mode", "nearest", kernels),
        call.one_of("nearest_mode", "round_prefer_floor", {name: name for name in ROUNDINGS}),
        call.flag("antialias"),
        call.flag("exclude_outside"),
        call.real("extrapolation_value", 0.0),
    )
    require(method.kernel or not method.antialias, "it cannot antialias the nearest pixel")
    indices = [positive_axis(axis, x.rank) for axis in call.integers("axes", range(x.rank))]
    check_axes(indices, x.rank)
    # An empty tensor stands for one that is left out.
    optional_inputs = [call.optional(position) for position in (1, 2, 3)]
    region, scales, sizes = (given if given and 0 not in given.shape else None for given in optional_inputs)
    if sizes:
        require(not (scales and scales.is_fixed), "it has both scales and sizes")
        axes = _by_sizes(call, x, indices, sizes)
    else:
        call.text("keep_aspect_ratio_policy", "")  # it concerns only sizes
        axes = _by_scales(builder, x, indices, scales or call.input(3))
    if region and method.positions == CROP:
        bounds = _reals(builder, region, 2 * len(axes), "roi")
        axes = [replace(axis, region=(bounds[at], bounds[at + len(axes)])) for at, axis in enumerate(axes)]
    return resized(builder, x, axes, method)


@operator("GridSample", "com.microsoft.GridSample")
def sample_grid(call: Call) -> Tensor:
    if not call.input(0).dtype.is_float:
        raise UnsupportedError(f"an input of {call.input(0).dtype}")
    kernels = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(), "bicubic": cubic()}
    kernel = call.one_of("mode", "linear", kernels)
    outside = call.one_of("padding_mode", "zeros", {kind.name.lower(): kind for kind in Outside})
    return grid_sample(call.builder, call.input(0), call.input(1), kernel, outside, call.flag("align_corners"))
