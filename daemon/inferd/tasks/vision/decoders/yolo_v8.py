"""The head of YOLOv8 and of Ultralytics' later models, which has no objectness."""

from collections.abc import Sequence

from inferd.graph import Array
from inferd.tasks.vision.decoders.anchor_table import AnchorTable, corners_of, worth_reading
from inferd.tasks.vision.decoders.base import Boxes, Layout


class YoloV8(AnchorTable):
    """Reads a column for each anchor: centre, size, and a score for each class."""

    name = "yolo-v8"
    leading_values = 4
    usual_axis = 1
    anchors_per_cell = 1

    def boxes(self, values: Sequence[Array], layout: Layout, threshold: float) -> Boxes:
        columns = self.columns(values[0], layout)
        best = columns[4:].max(0)
        anchors = worth_reading(best, threshold)
        rows = columns.T[anchors]
        return Boxes(corners_of(rows[:, :4]), rows[:, 4:].argmax(1), best[anchors])
