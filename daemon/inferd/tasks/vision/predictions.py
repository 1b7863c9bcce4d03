"""From a model's outputs to labels, or to boxes in the pixels of the picture that was sent."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from inferd.errors import SetupError
from inferd.graph import Array
from inferd.labels import PLACEHOLDERS
from inferd.tasks.vision.boxes import Framing, non_max_suppression
from inferd.tasks.vision.decoders.base import Boxes, Detector
from inferd.tasks.vision.decoders.classes import is_one_box
from inferd.tasks.vision.keys import missing_setting
from inferd.tasks.vision.pipeline import VisionPipeline
from inferd.tasks.vision.scores import box_confidences, class_confidences

_TOP_LABELS = 5
_TOP_BOXES = 100
_BOX_THRESHOLD = 0.25
#: So many of the best boxes take part in the suppression.
_MAX_CANDIDATES = 30_000
#: A class's number may be this far from a whole one, if the model quantises it together with the box.
_CLASS_ROUNDING = 0.05
_MAX_CLASS = 2**24
#: No relative box begins past this, and no box in pixels ends before it.
_MAX_RELATIVE_COORDINATE = 2


class Prediction(msgspec.Struct, omit_defaults=True):
    """A class, or a box with its class."""

    #: It is None for a class that has no name.
    label: str | None
    index: int
    confidence: float
    x_min: int | None = None
    y_min: int | None = None
    x_max: int | None = None
    y_max: int | None = None


class PredictionOptions(NamedTuple):
    """What one request asks for. None stands for the model's own setting."""

    top: int | None = None
    min_confidence: float | None = None
    #: If given, only classes with one of these lower-case names count. An empty collection allows any named class.
    labels: frozenset[str] | None = None


def predictions(
    pipeline: VisionPipeline, outputs: Sequence[Array], framing: Framing, wanted: PredictionOptions
) -> list[Prediction]:
    """Gives the most confident first. Raises `SetupError` if the outputs are not of the decoder's kind."""
    head = pipeline.head
    settings = pipeline.settings
    values = [outputs[position] for position in head.positions]
    classes = head.count_classes([value.shape for value in values])
    if classes != pipeline.classes:
        pipeline = replace(pipeline, classes=classes, labels=head.names(classes))

    thresholds = (wanted.min_confidence, settings.min_confidence, pipeline.stated_threshold)
    threshold = next((each for each in thresholds if each is not None), None)
    top = wanted.top or settings.top
    if not isinstance(head.decoder, Detector):
        scores = head.ports[0].real(values[0])
        return _best_classes(pipeline, scores, top or _TOP_LABELS, -np.inf if threshold is None else threshold)

    boxes = _candidates(
        pipeline, head.decoder, values, _BOX_THRESHOLD if threshold is None else threshold, wanted.labels
    )
    return _best_boxes(pipeline, head.decoder, boxes, framing, top or _TOP_BOXES)


def report(model: str, version: int, found: list[Prediction], framing: Framing) -> dict[str, object]:
    size = {"width": framing.width, "height": framing.height}
    return {"model_name": model, "model_version": str(version), **size, "predictions": found}


def _best_classes(pipeline: VisionPipeline, scores: Array, top: int, threshold: float) -> list[Prediction]:
    if not scores.size:
        raise pipeline.head.mismatch_error("it gave no score")
    if pipeline.head.is_guessed_from_shape and is_one_box(scores.ravel()):
        doubt = "whether its output is a box, as it seems, or scores"
        raise missing_setting(pipeline.head.model, doubt, "decoder", '"classes" if it is a classifier')
    confidences = class_confidences(pipeline.head, scores.ravel(), pipeline.softmax)
    best = (-confidences).argsort(kind="stable")[:top]
    best = best[confidences[best] >= np.float32(threshold)]
    found = zip(best.tolist(), confidences[best].tolist(), strict=True)
    return [Prediction(_label(pipeline, index), index, _rounded(confidence)) for index, confidence in found]


def _candidates(
    pipeline: VisionPipeline,
    detector: Detector,
    values: Sequence[Array],
    threshold: float,
    labels: Collection[str] | None,
) -> Boxes:
    """Gives the boxes that are confident enough and of a wanted class, best first, in the input's pixels."""
    head = pipeline.head
    is_calibrated = head.ports[detector.scored_output].calibration is not None
    with np.errstate(invalid="ignore", over="ignore"):
        found = detector.boxes(values, head.ports, head.layout, 0 if is_calibrated else threshold)
    used = found.scores.nonzero()  # Lists are padded with zeros.
    corners, classes, scores = (each[used] for each in found)
    classes = _class_numbers(pipeline, classes)
    scores = box_confidences(head, scores, classes - head.layout.first_class)

    is_kept = (scores >= threshold) & (scores > 0) & np.isfinite(corners).all(1)
    corners = _in_input_pixels(pipeline, corners[is_kept])
    classes = classes[is_kept]
    scores = scores[is_kept]
    order = np.argsort(-scores, kind="stable")
    if labels is not None:
        order = order[np.isin(classes[order], _classes_named(pipeline, labels))]
    order = order[:_MAX_CANDIDATES]
    return Boxes(corners[order], classes[order], scores[order])


def _best_boxes(
    pipeline: VisionPipeline, detector: Detector, boxes: Boxes, framing: Framing, top: int
) -> list[Prediction]:
    corners, classes, scores = boxes
    pixels = framing.in_picture(corners)
    chosen = np.flatnonzero((pixels[:, 2:] > pixels[:, :2]).all(1))  # The others lie in the letterbox.
    if detector.needs_suppression:
        chosen = chosen[non_max_suppression(corners[chosen], classes[chosen], pipeline.settings.max_overlap, top)]
    chosen = chosen[:top]
    found = zip(classes[chosen].tolist(), scores[chosen].tolist(), pixels[chosen].tolist(), strict=True)
    return [Prediction(_label(pipeline, index), index, _rounded(score), *edges) for index, score, edges in found]


def _class_numbers(pipeline: VisionPipeline, reported: Array) -> Array:
    """Raises `SetupError` unless each is a whole number, and one of the model's classes."""
    head = pipeline.head
    first = head.layout.first_class
    port = head.ports[head.decoder.labelled_output]
    slack = max(_CLASS_ROUNDING, port.scale / 2 if port.scale != 1 else 0)
    numbers = reported.round()
    with np.errstate(invalid="ignore"):
        is_class = (abs(reported - numbers) <= slack) & (numbers >= first)
    is_class &= numbers < first + (pipeline.classes or _MAX_CLASS)
    if not is_class.all():
        count = f"{pipeline.classes} classes" if pipeline.classes else "classes"
        remedy = f" ({head.key('first_class')})" if head.decoder.name == "ssd" else ""
        raise head.mismatch_error(
            f"a box has the class {reported[~is_class][0]:.4g}, and its {count} are whole numbers from {first}{remedy}"
        )

    numbers = numbers.astype(np.int64)
    last = int(numbers.max(initial=0))
    if head.labels and last >= len(pipeline.labels) and not head.labels.may_leave_classes_out:
        raise SetupError(
            f"{head.labels.source} ends with class {len(pipeline.labels) - 1}, and the model has found class {last}: "
            "the labels are another model's, or lack the ??? lines of classes that are not used"
        )
    return numbers


def _in_input_pixels(pipeline: VisionPipeline, corners: Array) -> Array:
    """Raises `SetupError` if all boxes are plainly in the other units."""
    corners = corners.astype(np.float64)
    is_relative = pipeline.box_units == "relative"
    reach = abs(corners).max(1)
    centres = abs(corners[:, :2] + corners[:, 2:]).max(1) / 2
    is_in_other_units = centres > _MAX_RELATIVE_COORDINATE if is_relative else reach < _MAX_RELATIVE_COORDINATE
    if reach.any() and is_in_other_units.all():
        head = pipeline.head
        edges = ", ".join(f"{edge:.4g}" for edge in corners[0])
        raise SetupError(
            f"model '{head.model}' does not fit {head.key('box_units')} = \"{pipeline.box_units}\": "
            f"a box has the edges {edges}"
        )
    return corners * ([pipeline.preprocessing.width, pipeline.preprocessing.height] * 2) if is_relative else corners


def _classes_named(pipeline: VisionPipeline, labels: Collection[str]) -> list[int]:
    names = ((index, _label(pipeline, index)) for index in range(len(pipeline.labels)))
    return [index for index, name in names if name and (not labels or name.lower() in labels)]


def _label(pipeline: VisionPipeline, index: int) -> str | None:
    name = pipeline.labels[index] if index < len(pipeline.labels) else ""
    return name if name and name.lower() not in PLACEHOLDERS else None


def _rounded(score: float) -> float:
    """Keeps only the digits that a float32 has."""
    return float(f"{score:.7g}")
