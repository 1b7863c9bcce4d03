"""Non-maximum suppression. Each result is padded with zeros to its maximum length."""

from dataclasses import dataclass

import numpy as np

from inferd.formats.composites.arranging import full, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.tflite.call import Call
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
def _non_max_suppression(call: Call) -> list[Expr]:
    builder = call.builder
    most = call.size(2)
    is_soft = call.operator.name.endswith("V5")
    limits = [call.expr(position).reshape([]).tensor for position in range(2, 5 + is_soft)]
    operands = [builder.unsqueeze(call.input(0), [0]), builder.unsqueeze(call.input(1), [0, 1]), *limits]
    found, scores = builder.add_node(ops.NonMaxSuppression(drops_at_limit=True), operands)
    boxes = _filled(builder, found, most, -1).take(1, 2).to(ElementType.INT32)
    count = (boxes >= 0).to(ElementType.INT32).reduce(Reduction.SUM, [0])
    return [boxes.maximum(0), *([_filled(builder, scores, most, 0)] if is_soft else []), count]


@dataclass(frozen=True)
class _Detections:
    """The detections, with an entry for each row of the outputs. Unused entries have valid indices all the same."""

    anchors: Expr
    classes: Expr
    scores: Expr
    is_used: Expr
    count: Expr


@operator("TFLite_Detection_PostProcess (custom)")
def _detection_post_process(call: Call) -> list[Expr]:
    builder = call.builder
    options = call.operator.custom_options
    most = options.integer("max_detections")
    per_box = options.integer("max_classes_per_detection")
    classes = options.integer("num_classes")
    boxes = _decoded_boxes(call)
    require(all(0 < count < 2**31 for count in (most, per_box, classes, most * per_box)), "a count is out of range")
    require(all(call.output(at).tensor.dtype is _REAL for at in range(4)), "its four outputs must be float32")
    require(call.input(1).rank == 3, "the scores must have rank 3")
    columns = builder.size(call.input(1), 2)
    background = Expr(builder, columns) - classes
    background = background.checked((background >= 0) & (background <= 1), "the scores do not fit num_classes")
    table = builder.reshape(call.input(1), [builder.size(boxes.tensor, 0), columns])
    scores = Expr(builder, builder.slice(table, 1, background.size, columns))
    if options.integer("use_regular_nms"):
        found = _by_class(call, boxes, scores, most, classes)
    else:
        found = _by_best_class(call, boxes, scores, most, per_box, classes)

    def output(values: Expr) -> Expr:
        is_used = found.is_used.unsqueeze(*range(1, values.tensor.rank))
        used = values.to(_REAL).where(is_used, 0).tensor
        return Expr(builder, pad_axis(builder, used, 0, 0, most * per_box - used.fixed_shape[0])).unsqueeze(0)

    return [*map(output, (boxes.take(0, found.anchors), found.classes, found.scores)), found.count.reshape([1])]


def _decoded_boxes(call: Call) -> Expr:
    """Decodes offsets from anchors of (y, x, height, width) into boxes of (top, left, bottom, right)."""
    builder = call.builder
    options = call.operator.custom_options
    require(call.input(0).rank == 3 and call.input(2).rank == 2, "boxes must have rank 3, and anchors rank 2")
    count = builder.size(call.input(2), 0)
    offsets = call.real(0).reshape([count, builder.size(call.input(0), 2)]).tensor
    anchors = call.real(2).reshape([count, 4]).tensor
    shift, growth, centre, size = (
        Expr(builder, builder.slice(x, 1, at, at + 2)) for x in (offsets, anchors) for at in (0, 2)
    )
    scales = [options.real(f"{name}_scale") for name in "yxhw"]
    require(all(1e-30 < abs(scale) < 1e30 for scale in scales), "a scale is missing or out of range")
    middle = shift.reshape([count, 2]) / Tensor.constant(np.array(scales[:2], np.float32)) * size + centre
    half = (growth.reshape([count, 2]) / Tensor.constant(np.array(scales[2:], np.float32))).apply(UnaryFunction.EXP)
    half *= size * 0.5
    return (middle - half).add(ops.Concat(1), middle + half)


def _suppressed(call: Call, boxes: Expr, scores: Expr, most: int, length: int) -> tuple[Expr, Expr, Expr]:
    """Scores are [classes, boxes]. Gives `length` classes, as many boxes, and which of those were taken."""
    options = call.operator.custom_options
    overlap = options.real("nms_iou_threshold")
    least = scalar(options.real("nms_score_threshold"), _REAL)
    require(0 < overlap <= 1, "nms_iou_threshold must be above 0 and at most 1")
    with np.errstate(all="ignore"):
        floor = Tensor.constant(np.nextafter(least.value, np.float32(-np.inf)))  # a score at the threshold counts
    operands = [boxes.unsqueeze(0).tensor, scores.unsqueeze(0).tensor, scalar(most, ElementType.INT64)]
    found, _ = call.builder.add_node(ops.NonMaxSuppression(), [*operands, scalar(overlap, _REAL), floor])
    rows = _filled(call.builder, found, length, -1)
    return rows.take(1, 1).maximum(0), rows.take(1, 2).maximum(0), rows.take(1, 0) >= 0


def _by_best_class(call: Call, boxes: Expr, scores: Expr, most: int, per_box: int, classes: int) -> _Detections:
    """Boxes compete with their best score. Each that is taken fills `per_box` places with its best classes."""
    builder = call.builder
    kept = min(per_box, classes)
    _, anchors, is_taken = _suppressed(call, boxes, scores.reduce(Reduction.MAX, [1]).unsqueeze(0), most, most)
    best, best_classes = top_k(builder, scores.take(0, anchors).tensor, 1, kept)

    def places(values: Tensor) -> Expr:
        padded = pad_axis(builder, builder.broadcast(values, [most, kept]), 1, 0, per_box - kept)
        return Expr(builder, padded).reshape([-1])

    anchors, is_used = (places(values.unsqueeze(1).tensor) for values in (anchors, is_taken))
    count = is_taken.to(_REAL).reduce(Reduction.SUM, [0])
    return _Detections(anchors, places(best_classes), places(best), is_used, count)


def _by_class(call: Call, boxes: Expr, scores: Expr, most: int, classes: int) -> _Detections:
    """Boxes compete within each class, and the best of all classes are kept."""
    per_class = min(call.operator.custom_options.integer("detections_per_class", 100), most)
    require(per_class > 0, "detections_per_class must be positive")
    by_class = scores.transpose((1, 0))
    kinds, anchors, is_taken = _suppressed(call, boxes, by_class, per_class, max(per_class * classes, most))
    positions = kinds.unsqueeze(1).add(ops.Concat(1), anchors.unsqueeze(1))
    candidates = by_class.add(ops.GatherNd(), positions).where(is_taken, -np.inf)
    best, order = top_k(call.builder, candidates.tensor, 0, most)
    anchors, kinds, is_taken = (values.take(0, order) for values in (anchors, kinds, is_taken))
    count = is_taken.to(_REAL).reduce(Reduction.SUM, [0])
    return _Detections(anchors, kinds, Expr(call.builder, best), is_taken, count)
