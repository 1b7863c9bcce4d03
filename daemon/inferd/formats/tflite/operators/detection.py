"""Non-maximum suppression. Each result is padded with zeros to its maximum length."""

from dataclasses import dataclass

import numpy as np

from inferd.formats.composites.arranging import full, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

_REAL = ElementType.FLOAT32


def _filled(builder: GraphBuilder, found: Tensor, length: Size, filler: int) -> Expr:
    """Pads rows to a length that does not depend on the data, so that no later shape does."""
    sizes = [length, *builder.sizes(found)[1:]]
    longer = builder.add(ops.Concat(0), found, full(builder, sizes, filler, found.dtype))
    return Expr(builder, builder.slice(longer, 0, 0, length)).reshape(sizes)


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(node: TfliteNode) -> list[Expr]:
    builder = node.builder
    max_boxes = node.size(2)
    is_soft = node.operator.name.endswith("V5")
    limits = [node.expr(position).reshape([]).tensor for position in range(2, 5 + is_soft)]
    operands = [builder.unsqueeze(node.input(0), [0]), builder.unsqueeze(node.input(1), [0, 1]), *limits]
    found, scores = builder.add_node(ops.NonMaxSuppression(drops_at_limit=True), operands)
    boxes = _filled(builder, found, max_boxes, -1).take(1, 2).to(ElementType.INT32)
    count = (boxes >= 0).to(ElementType.INT32).reduce(Reduction.SUM, [0])
    return [boxes.maximum(0), *([_filled(builder, scores, max_boxes, 0)] if is_soft else []), count]


@dataclass(frozen=True)
class _Detections:
    """The detections, with an entry for each row of the outputs. Unused entries have valid indices all the same."""

    anchors: Expr
    classes: Expr
    scores: Expr
    is_used: Expr
    count: Expr


@operator("TFLite_Detection_PostProcess (custom)")
def _detection_post_process(node: TfliteNode) -> list[Expr]:
    builder = node.builder
    options = node.operator.custom_options
    max_boxes = options.integer("max_detections")
    per_box = options.integer("max_classes_per_detection")
    classes = options.integer("num_classes")
    boxes = _decoded_boxes(node)
    require(
        all(0 < count < 2**31 for count in (max_boxes, per_box, classes, max_boxes * per_box)),
        "a count is out of range",
    )
    require(all(node.output(at).tensor.dtype is _REAL for at in range(4)), "its four outputs must be float32")
    require(node.input(1).rank == 3, "the scores must have rank 3")
    columns = builder.size(node.input(1), 2)
    background = Expr(builder, columns) - classes
    background = background.checked((background >= 0) & (background <= 1), "the scores do not fit num_classes")
    table = builder.reshape(node.input(1), [builder.size(boxes.tensor, 0), columns])
    scores = Expr(builder, builder.slice(table, 1, background.size, columns))
    if options.integer("use_regular_nms"):
        found = _by_class(node, boxes, scores, max_boxes, classes)
    else:
        found = _by_best_class(node, boxes, scores, max_boxes, per_box, classes)

    def output(values: Expr) -> Expr:
        is_used = found.is_used.unsqueeze(*range(1, values.tensor.rank))
        used = values.to(_REAL).where(is_used, 0).tensor
        return Expr(builder, pad_axis(builder, used, 0, 0, max_boxes * per_box - used.fixed_shape[0])).unsqueeze(0)

    return [*map(output, (boxes.take(0, found.anchors), found.classes, found.scores)), found.count.reshape([1])]


def _decoded_boxes(node: TfliteNode) -> Expr:
    """Decodes offsets from anchors of (y, x, height, width) into boxes of (top, left, bottom, right)."""
    builder = node.builder
    options = node.operator.custom_options
    require(node.input(0).rank == 3 and node.input(2).rank == 2, "boxes must have rank 3, and anchors rank 2")
    count = builder.size(node.input(2), 0)
    offsets = node.real(0).reshape([count, builder.size(node.input(0), 2)]).tensor
    anchors = node.real(2).reshape([count, 4]).tensor
    shift, growth, centre, size = (
        Expr(builder, builder.slice(x, 1, at, at + 2)) for x in (offsets, anchors) for at in (0, 2)
    )
    scales = [options.real(f"{name}_scale") for name in "yxhw"]
    require(all(1e-30 < abs(scale) < 1e30 for scale in scales), "a scale is missing or out of range")
    middle = shift.reshape([count, 2]) / Tensor.constant(np.array(scales[:2], np.float32)) * size + centre
    half = (growth.reshape([count, 2]) / Tensor.constant(np.array(scales[2:], np.float32))).apply(UnaryFunction.EXP)
    half *= size * 0.5
    return (middle - half).add(ops.Concat(1), middle + half)


def _suppressed(node: TfliteNode, boxes: Expr, scores: Expr, max_boxes: int, length: int) -> tuple[Expr, Expr, Expr]:
    """Scores are [classes, boxes]. Gives `length` classes, as many boxes, and which of those were taken."""
    options = node.operator.custom_options
    iou_threshold = options.real("nms_iou_threshold")
    threshold = scalar(options.real("nms_score_threshold"), _REAL)
    require(0 < iou_threshold <= 1, "nms_iou_threshold must be above 0 and at most 1")
    with np.errstate(all="ignore"):
        floor = Tensor.constant(np.nextafter(threshold.value, np.float32(-np.inf)))  # a score at the threshold counts
    operands = [boxes.unsqueeze(0).tensor, scores.unsqueeze(0).tensor, scalar(max_boxes, ElementType.INT64)]
    found, _ = node.builder.add_node(ops.NonMaxSuppression(), [*operands, scalar(iou_threshold, _REAL), floor])
    rows = _filled(node.builder, found, length, -1)
    return rows.take(1, 1).maximum(0), rows.take(1, 2).maximum(0), rows.take(1, 0) >= 0


def _by_best_class(
    node: TfliteNode, boxes: Expr, scores: Expr, max_boxes: int, per_box: int, classes: int
) -> _Detections:
    """Boxes compete with their best score. Each that is taken fills `per_box` places with its best classes."""
    builder = node.builder
    kept = min(per_box, classes)
    _, anchors, is_taken = _suppressed(
        node, boxes, scores.reduce(Reduction.MAX, [1]).unsqueeze(0), max_boxes, max_boxes
    )
    best, best_classes = top_k(builder, scores.take(0, anchors).tensor, 1, kept)

    def places(values: Tensor) -> Expr:
        padded = pad_axis(builder, builder.broadcast(values, [max_boxes, kept]), 1, 0, per_box - kept)
        return Expr(builder, padded).reshape([-1])

    anchors, is_used = (places(values.unsqueeze(1).tensor) for values in (anchors, is_taken))
    count = is_taken.to(_REAL).reduce(Reduction.SUM, [0])
    return _Detections(anchors, places(best_classes), places(best), is_used, count)


def _by_class(node: TfliteNode, boxes: Expr, scores: Expr, max_boxes: int, classes: int) -> _Detections:
    """Boxes compete within each class, and the best of all classes are kept."""
    per_class = min(node.operator.custom_options.integer("detections_per_class", 100), max_boxes)
    require(per_class > 0, "detections_per_class must be positive")
    by_class = scores.transpose((1, 0))
    kinds, anchors, is_taken = _suppressed(node, boxes, by_class, per_class, max(per_class * classes, max_boxes))
    positions = kinds.unsqueeze(1).add(ops.Concat(1), anchors.unsqueeze(1))
    candidates = by_class.add(ops.GatherNd(), positions).where(is_taken, -np.inf)
    best, order = top_k(node.builder, candidates.tensor, 0, max_boxes)
    anchors, kinds, is_taken = (values.take(0, order) for values in (anchors, kinds, is_taken))
    count = is_taken.to(_REAL).reduce(Reduction.SUM, [0])
    return _Detections(anchors, kinds, Expr(node.builder, best), is_taken, count)
