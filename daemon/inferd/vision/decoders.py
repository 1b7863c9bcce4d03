"""From a model's outputs to labels, or to boxes in the pixels of the picture that was sent."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from inferd.errors import SetupError
from inferd.graph import Array
from inferd.labels import PLACEHOLDERS
from inferd.vision.recipe import Recipe

if TYPE_CHECKING:
    from inferd.vision.pictures import Framing

_TOP_LABELS, _TOP_BOXES, _LEAST_FOR_BOXES = 5, 100, 0.25
#: So many of the best boxes take part in the suppression.
_MOST_CANDIDATES = 30_000


class Prediction(msgspec.Struct, omit_defaults=True):
    #: None for a class that has no name.
    label: str | None
    index: int
    confidence: float
    x_min: int | None = None
    y_min: int | None = None
    x_max: int | None = None
    y_max: int | None = None


class Wanted(NamedTuple):
    """None stands for the model's own setting."""

    top: int | None = None
    min_confidence: float | None = None
    #: If given, only classes that have one of these names count, in lower case. An empty one stands for any name.
    labels: Collection[str] | None = None


class _Found(NamedTuple):
    #: Left, top, right and bottom.
    boxes: Array
    classes: Array
    scores: Array


def predictions(recipe: Recipe, outputs: Sequence[Array], framing: "Framing", wanted: Wanted) -> list[Prediction]:
    """The most confident first. Raises `SetupError` if the outputs are not of the decoder's kind."""
    values, settings = [port.real(outputs[position]) for position, port in recipe.outputs], recipe.settings
    top = wanted.top or settings.top or (_TOP_BOXES if recipe.finds_boxes else _TOP_LABELS)
    least = settings.min_confidence if wanted.min_confidence is None else wanted.min_confidence
    if not recipe.finds_boxes:
        return _classes(recipe, values[0], top, -np.inf if least is None else least)
    least = _LEAST_FOR_BOXES if least is None else least
    boxes, classes, scores = _DECODERS[recipe.decoder](recipe, values, least)
    is_kept = (scores >= least) & (scores > 0) & np.isfinite(boxes).all(1) & (classes >= 0)
    if wanted.labels is not None:
        named = [
            at
            for at, name in enumerate(recipe.labels)
            if _label(recipe, at) and (not wanted.labels or name.lower() in wanted.labels)
        ]
        is_kept &= np.isin(classes, named)
    order = np.flatnonzero(is_kept)[np.argsort(-scores[is_kept], kind="stable")][:_MOST_CANDIDATES]
    boxes, classes, scores = boxes[order], classes[order].astype(np.int64), scores[order]
    pixels = _in_picture(boxes, recipe, framing)
    chosen = np.flatnonzero((pixels[:, 2:] > pixels[:, :2]).all(1))  # others lie in the letterbox
    if recipe.decoder in ("yolo-v5", "yolo-v8"):
        chosen = chosen[_unsuppressed(boxes[chosen], classes[chosen], settings.max_overlap, top)]
    return [
        Prediction(_label(recipe, classes[at]), int(classes[at]), _shown(scores[at]), *pixels[at].tolist())
        for at in chosen[:top]
    ]


def report(model: str, version: int, found: list[Prediction], framing: "Framing") -> dict[str, object]:
    size = {"width": framing.width, "height": framing.height}
    return {"model_name": model, "model_version": str(version), **size, "predictions": found}


def _classes(recipe: Recipe, scores: Array, top: int, least: float) -> list[Prediction]:
    _require(recipe, [scores], scores.size == max(scores.shape, default=1))
    if not np.isfinite(scores := scores.ravel()).all():
        raise SetupError("the model gave scores that are not finite; check how its pixels are normalised")
    if recipe.settings.softmax:
        scores = (powers := np.exp(scores - scores.max())) / powers.sum()
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    return [Prediction(_label(recipe, at), at, _shown(scores[at])) for at in best if scores[at] >= np.float32(least)]


def _ssd(recipe: Recipe, values: Sequence[Array], least: float) -> _Found:
    boxes, classes, scores, count = values
    _require(
        recipe,
        values,
        boxes.shape[-1:] == (4,) and boxes.size == 4 * classes.size == 4 * scores.size and count.size == 1,
    )
    used = int(np.clip(np.nan_to_num(count.item()), 0, scores.size))
    return _Found(boxes.reshape(-1, 4)[:used, [1, 0, 3, 2]], classes.ravel()[:used], scores.ravel()[:used])


def _yolo_v5(recipe: Recipe, values: Sequence[Array], least: float) -> _Found:
    """A row for each anchor: centre, size, objectness, and a score for each class."""
    (rows,), classes = values, recipe.classes
    _require(
        recipe, values, rows.ndim == 3 and rows.shape[2] >= 5 + max(classes or 1, 1) and rows.shape[1] > rows.shape[2]
    )
    rows = rows[0][rows[0, :, 4] >= least]
    scores = rows[:, 5 : classes and 5 + classes] * rows[:, 4:5]
    return _Found(_corners(rows[:, :4]), scores.argmax(1), scores.max(1))


def _yolo_v8(recipe: Recipe, values: Sequence[Array], least: float) -> _Found:
    """A column for each anchor: centre, size, and a score for each class. Masks or key points may follow."""
    (columns,), classes = values, recipe.classes
    _require(recipe, values, columns.ndim == 3 and columns.shape[1] >= 4 + max(classes or 1, 1))
    scores = columns[0, 4 : classes and 4 + classes]
    kept = np.flatnonzero((best := scores.max(0)) >= least)
    return _Found(_corners(columns[0, :4].T[kept]), scores[:, kept].argmax(0), best[kept])


def _yolo_end2end(recipe: Recipe, values: Sequence[Array], least: float) -> _Found:
    """A row for each finished box: corners, score and class."""
    (rows,) = values
    _require(recipe, values, rows.ndim == 3 and rows.shape[2] >= 6)
    return _Found(rows[0, :, :4], rows[0, :, 5].round(), rows[0, :, 4])


_DECODERS: dict[str, Callable[[Recipe, Sequence[Array], float], _Found]] = {
    "ssd": _ssd,
    "yolo-v5": _yolo_v5,
    "yolo-v8": _yolo_v8,
    "yolo-end2end": _yolo_end2end,
}


def _require(recipe: Recipe, values: Sequence[Array], fits: bool) -> None:
    if not fits:
        shapes = ", ".join(str(list(value.shape)) for value in values)
        raise SetupError(f'outputs of the shape {shapes} do not fit image.decoder = "{recipe.decoder}"')


def _corners(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def _in_picture(boxes: Array, recipe: Recipe, framing: "Framing") -> Array:
    (left, top, right, bottom), size = framing.place, np.array([framing.width, framing.height] * 2)
    units = [recipe.intake.width, recipe.intake.height] * 2 if recipe.box_units == "relative" else 1
    shares = (boxes.astype(np.float64) * units - [left, top] * 2) / ([right - left, bottom - top] * 2)
    pixels: Array = (shares.clip(0, 1) * size).round().astype(np.int64)
    return pixels


def _unsuppressed(boxes: Array, classes: Array, most_overlap: float, top: int) -> list[int]:
    """They come best first. Each that is kept removes those of its class whose IoU with it is more."""
    areas, left, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), np.arange(len(boxes)), list[int]()
    while len(left) and len(kept) < top:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(boxes[left, 2:], boxes[best, 2:]) - np.maximum(boxes[left, :2], boxes[best, :2])
        shared = sides.clip(0).prod(1)
        left = left[(classes[left] != classes[best]) | (shared <= most_overlap * (areas[left] + areas[best] - shared))]
    return kept


def _label(recipe: Recipe, index: int) -> str | None:
    name = recipe.labels[index] if index < len(recipe.labels) else ""
    return name if name and name.lower() not in PLACEHOLDERS else None


def _shown(score: float) -> float:
    """With the digits that a float32 has."""
    return float(f"{score:.7g}")
