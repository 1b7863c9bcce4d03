"""The four outputs of TensorFlow's object detectors, and of TFLite's detection post-processing."""

import math
from collections.abc import Sequence

from inferd.graph import Array
from inferd.graph.model import Port
from inferd.graph.shapes import Shape
from inferd.tasks.vision.decoders.base import Boxes, Detector, Layout, MismatchError


class Ssd(Detector):
    """Reads finished boxes as top, left, bottom and right. Only the first `count` of them are in use."""

    name = "ssd"
    roles = ("boxes", "classes", "scores", "count")
    labelled_output = 1
    scored_output = 2
    box_units = "relative"

    def count_classes(self, shapes: Sequence[Shape], layout: Layout) -> int | None:
        boxes, classes, scores, count = shapes
        lengths = {_size(boxes[:-1]), _size(classes), _size(scores)} - {None}
        if boxes[-1:] not in ((4,), (None,)) or len(lengths) > 1 or _size(count) not in (1, None):
            raise MismatchError("four edges, a class and a score for each box, and then one count")
        return layout.classes

    def boxes(self, outputs: Sequence[Array], ports: Sequence[Port], layout: Layout, threshold: float) -> Boxes:
        edges, classes, scores, count = map(Port.real, ports, outputs)
        stated = count.item()
        used = int(min(stated, scores.size)) if stated > 0 else 0
        corners = edges.reshape(-1, 4)[:used, [1, 0, 3, 2]]
        return Boxes(corners, classes.ravel()[:used], scores.ravel()[:used])


def _size(shape: Shape) -> int | None:
    fixed = [size for size in shape if size is not None]
    return math.prod(fixed) if len(fixed) == len(shape) else None
