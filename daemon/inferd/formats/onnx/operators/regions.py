"""Operators on the boxes of a detector."""

import math
from collections.abc import Sequence

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.control import scan
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.composites.sampling import (
    LINEAR,
    NO_PIXEL,
    SamplePadding,
    Taps,
    axis_taps,
    blend,
    joined_taps,
    pixel_table,
)
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import compatible, require


@operator("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Tensor:
    builder = node.builder
    boxes = node.expr(0)
    real = node.input(1).dtype
    if node.flag("center_point_box"):
        centres, sides = (Expr(builder, builder.slice(boxes.tensor, -1, start, start + 2)) for start in (0, 2))
        require(boxes.tensor.shape[-1] in (4, None), "a box must have 4 numbers")
        boxes = (centres - sides / 2).add(ops.Concat(2), centres + sides / 2)
    defaults = scalar(0, ElementType.INT64), scalar(0, real), scalar(-math.inf, real)
    max_boxes, iou_threshold, score_threshold = (
        Expr(builder, node.optional(2 + at) or x).reshape([]) for at, x in enumerate(defaults)
    )
    iou_threshold = iou_threshold.checked(
        (iou_threshold >= 0) & (iou_threshold <= 1), "iou_threshold must lie between 0 and 1"
    )
    operands = boxes.tensor, node.input(1), max_boxes.tensor, iou_threshold.tensor, score_threshold.tensor
    return builder.add_node(ops.NonMaxSuppression(), operands)[0]


def _read_regions(node: OnnxNode, columns: int) -> Expr:
    require(node.input(0).rank == 4, "the input must have rank 4")
    require(compatible(node.input(1).shape, (None, columns)), f"a region must have {columns} numbers")
    return Expr(node.builder, widened(node.builder, node.input(1)))


def _max_count(counts: Expr) -> Size:
    """Returns the largest of the counts, and at least 1."""
    return counts.to(ElementType.INT64).reduce(Reduction.MAX, range(counts.tensor.rank)).maximum(1).size


def _pool_regions(x: Expr, images: Expr, axes: Sequence[Taps], reduction: Reduction) -> Tensor:
    """Pools each region, from taps of [regions, bins, taps] for rows and for columns.

    It takes one region at a time, since all taps together are huge.
    """
    builder = x.builder
    batch, channels, *space = x.builder.sizes(x.tensor)
    images = images.checked((images >= 0) & (images < batch), "a region is in no image of the batch")
    shaped = [Taps(*(part.unsqueeze(2 - axis) for part in taps)) for axis, taps in enumerate(axes)]
    joined = joined_taps(images.unsqueeze(1, 2), space, shaped)
    table = pixel_table(builder, to_channels_last(builder, x.tensor))

    def iteration(inner: GraphBuilder, rows: Sequence[Tensor]) -> list[Tensor]:
        return [blend(table, Taps(*(Expr(inner, row) for row in rows)), reduction).tensor]

    (pooled,) = scan(builder, [], [part.tensor for part in joined], iteration)
    result = Expr(builder, pooled).reshape([*builder.sizes(joined.indices.tensor)[:3], channels])
    return to_channels_first(builder, result.to(x.tensor.dtype).tensor)


@operator("RoiAlign")
def align_regions(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    regions = _read_regions(node, 4)
    mode = node.text("mode", "avg")
    ratio = node.integer("sampling_ratio", 0)
    real = regions.tensor.dtype
    origin = node.text("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    if mode not in ("avg", "max") or origin not in ("half_pixel", "output_half_pixel"):
        raise UnsupportedError(f"the modes {mode} and {origin}")
    corners = regions * node.real("spatial_scale", 1.0) - 0.5 * (origin == "half_pixel")

    def taps(axis: int, bins: int) -> Taps:
        require(bins > 0 and ratio >= 0, "the output's size or the sampling ratio is out of range")
        start, end = (corners.take(1, column - axis).unsqueeze(1, 2) for column in (1, 3))
        length = (end - start if origin == "half_pixel" else (end - start).maximum(1)) / bins
        count = Expr(builder, scalar(ratio, real)) if ratio else length.apply(UnaryFunction.CEIL)
        # Every region has as many samples as the largest. The spare ones repeat its last, and add nothing to a mean.
        max_samples = _max_count(count)
        divisor = count.maximum(1)
        size = builder.size(x, axis + 2)
        sample = iota(builder, max_samples, 2, 3).to(real)
        offsets = (sample.minimum(divisor - 1) + 0.5) * length / divisor
        positions = start + iota(builder, bins, 1, 3).to(real) * length + offsets
        limit = Expr(builder, size).to(real)
        counts = (positions >= -1) & (positions <= limit) & (sample < count if mode == "avg" else count > 0)
        indices, weights = axis_taps(positions.maximum(0).minimum(limit - 1), size, LINEAR, SamplePadding.BORDER)
        weights = weights / divisor.unsqueeze(-1) if mode == "avg" else weights
        shape = [builder.size(regions.tensor, 0), bins, builder.product([max_samples, 2])]
        return Taps(indices.where(counts.unsqueeze(-1), NO_PIXEL).reshape(shape), weights.reshape(shape))

    images = node.expr(2).to(ElementType.INT64).reshape([builder.size(regions.tensor, 0)])
    axes = taps(0, node.integer("output_height", 1)), taps(1, node.integer("output_width", 1))
    return _pool_regions(Expr(builder, x), images, axes, Reduction.SUM if mode == "avg" else Reduction.MAX)


@operator("MaxRoiPool")
def max_pool_regions(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    regions = _read_regions(node, 5)
    shape = node.integers("pooled_shape")
    real = regions.tensor.dtype
    require(len(shape) == 2 and min(shape) > 0, "pooled_shape must be a height and a width")
    scaled = regions * node.real("spatial_scale", 1.0)
    corners = (abs(scaled) + 0.5).apply(UnaryFunction.FLOOR) * scaled.apply(UnaryFunction.SIGN)  # ties away from zero

    def taps(axis: int, bins: int) -> Taps:
        start, end = (corners.take(1, column - axis).unsqueeze(1, 2) for column in (2, 4))
        length = (end - start + 1).maximum(1) / bins
        index = iota(builder, bins, 1, 3).to(real)
        edges = (index * length).apply(UnaryFunction.FLOOR), ((index + 1) * length).apply(UnaryFunction.CEIL)
        first, stop = ((start + at).to(ElementType.INT64).maximum(0).minimum(builder.size(x, axis + 2)) for at in edges)
        indices = (
            (first + iota(builder, _max_count(stop - first), 2, 3)).minimum(stop - 1).where(stop > first, NO_PIXEL)
        )
        return Taps(indices, Expr(builder, builder.broadcast(scalar(1, real), builder.sizes(indices.tensor))))

    images = regions.take(1, 0).to(ElementType.INT64)
    return _pool_regions(Expr(builder, x), images, [*map(taps, (0, 1), shape)], Reduction.MAX)
