"""Resizing, and sampling at a grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from inferd.formats.composites.arranging import elements
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.sampling import LINEAR, SamplePadding, cubic, grid_sample
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.resize_modes import CROP, POSITIONS, ROUNDINGS, ResizeAxis, ResizeMode, resized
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


def _by_scales(builder: GraphBuilder, x: Tensor, axes: Sequence[int], scales: Tensor) -> list[ResizeAxis]:
    def scaled(index: int, scale: Expr) -> ResizeAxis:
        source = Expr(builder, builder.size(x, index))
        scale = scale.checked(scale > 0, "scales must be positive")
        return ResizeAxis(index, source, (source.to(_FLOAT) * scale).to(ElementType.INT64), scale, is_floor=True)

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


def _by_sizes(node: OnnxNode, x: Tensor, axes: Sequence[int], given: Tensor) -> list[ResizeAxis]:
    require(given.rank == 1, "the sizes must be a list")
    sizes = elements(node.builder, node.builder.reshape(given, [len(axes)]))
    sources = [Expr(node.builder, node.builder.size(x, index)) for index in axes]
    targets = [Expr(node.builder, size) for size in sizes]
    scales = [target.to(_FLOAT) / source.to(_FLOAT) for source, target in zip(sources, targets, strict=True)]
    # Exporters copy a free batch size from the input's shape. Knowing that saves resizing along it.
    measured = Float16Builder.of(node.builder).unrounded(x)
    for at, index in enumerate(axes):
        if _copied_size(node.builder, given, at) == (measured, index):
            targets[at] = sources[at]
            scales[at] = Expr(node.builder, scalar(1, _FLOAT))
    policies = {"stretch": None, "not_larger": Expr.minimum, "not_smaller": Expr.maximum}
    if (pick := node.one_of("keep_aspect_ratio_policy", "stretch", policies)) and scales:
        scales = [reduce(pick, scales)] * len(axes)
        targets = [(source.to(_FLOAT) * scales[0] + 0.5).to(ElementType.INT64) for source in sources]
    return [ResizeAxis(*fields, is_ratio=not pick) for fields in zip(axes, sources, targets, scales, strict=True)]


@operator("Upsample")
def upsample(node: OnnxNode) -> Tensor:
    x = node.input(0)
    scales = node.input(1) if node.opset >= 9 else Tensor.constant(np.array(node.reals("scales"), np.float32))
    mode = ResizeMode("asymmetric", node.one_of("mode", "nearest", {"nearest": None, "linear": LINEAR}), None)
    return resized(node.builder, x, _by_scales(node.builder, x, range(x.rank), scales), mode)


@operator("Resize")
def resize(node: OnnxNode) -> Tensor:
    if node.opset < 11:
        return upsample(node)
    builder = node.builder
    x = node.input(0)
    kernels = {"nearest": None, "linear": LINEAR, "cubic": cubic(node.real("cubic_coeff_a", -0.75))}
    mode = ResizeMode(
        node.one_of("coordinate_transformation_mode", "half_pixel", {name: name for name in POSITIONS}),
        node.one_of("mode", "nearest", kernels),
        node.one_of("nearest_mode", "round_prefer_floor", {name: name for name in ROUNDINGS}),
        node.flag("antialias"),
        node.flag("exclude_outside"),
        node.real("extrapolation_value", 0.0),
    )
    require(mode.kernel or not mode.antialias, "it cannot antialias the nearest pixel")
    indices = [positive_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    check_axes(indices, x.rank)
    # An empty tensor stands for one that is left out.
    optional_inputs = [node.optional(position) for position in (1, 2, 3)]
    region, scales, sizes = (given if given and 0 not in given.shape else None for given in optional_inputs)
    if sizes:
        require(not (scales and scales.is_fixed), "it has both scales and sizes")
        axes = _by_sizes(node, x, indices, sizes)
    else:
        node.text("keep_aspect_ratio_policy", "")  # it concerns only sizes
        axes = _by_scales(builder, x, indices, scales or node.input(3))
    if region and mode.coordinate_mode == CROP:
        bounds = _reals(builder, region, 2 * len(axes), "roi")
        axes = [replace(axis, region=(bounds[at], bounds[at + len(axes)])) for at, axis in enumerate(axes)]
    return resized(builder, x, axes, mode)


@operator("GridSample", "com.microsoft.GridSample")
def sample_grid(node: OnnxNode) -> Tensor:
    if not node.input(0).dtype.is_float:
        raise UnsupportedError(f"an input of {node.input(0).dtype}")
    kernels = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(), "bicubic": cubic()}
    kernel = node.one_of("mode", "linear", kernels)
    outside = node.one_of("padding_mode", "zeros", {kind.name.lower(): kind for kind in SamplePadding})
    return grid_sample(node.builder, node.input(0), node.input(1), kernel, outside, node.flag("align_corners"))
