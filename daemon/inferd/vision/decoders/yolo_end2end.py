"""The head of a YOLO that needs no suppression, or that was exported with it."""

from collections.abc import Sequence

from inferd.graph import Array
from inferd.graph.shapes import Shape
from inferd.vision.decoders.base import Boxes, Detector, Layout, MisfitError

_VALUES = 6


class YoloEnd2End(Detector):
    """Reads a row for each finished box: corners, score and class. Mask coefficients or keypoints may follow."""

    name = "yolo-end2end"
    resize = "letterbox"

    def count_classes(self, shapes: Sequence[Shape], layout: Layout) -> int | None:
        (shape,) = shapes
        if len(shape) != 3 or shape[0] not in (1, None):
            raise MisfitError("one table with a row for each box")
        if not _is_transposed(shape, layout) and shape[2] is not None and shape[2] < _VALUES:
            raise MisfitError("four edges, a score and a class for each box")
        return layout.classes

    def boxes(self, values: Sequence[Array], layout: Layout, threshold: float) -> Boxes:
        (table,) = values
        rows = table[0].T if _is_transposed(table.shape, layout) else table[0]
        rows = rows[rows[:, 5] != -1]  # Some exporters pad the list with this class.
        return Boxes(rows[:, :4], rows[:, 5], rows[:, 4])


def _is_transposed(shape: Shape, layout: Layout) -> bool:
    width = _VALUES + (layout.extra_values or 0)
    return shape[1] == width and shape[2] != width
