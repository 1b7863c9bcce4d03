"""The head of YOLOv8 and of Ultralytics' later models, which has no objectness."""

from collections.abc import Sequence

from inferd.graph import Array
from inferd.graph.model import Port
from inferd.tasks.vision.decoders.anchor_table import AnchorTable, corners_of, rows_worth_reading
from inferd.tasks.vision.decoders.base import Boxes, Layout


class YoloV8(AnchorTable):
    """Reads a column for each anchor: centre, size, and a score for each class."""

    name = "yolo-v8"
    leading_values = 4
    usual_axis = 1
    anchors_per_cell = 1

    def boxes(self, outputs: Sequence[Array], ports: Sequence[Port], layout: Layout, threshold: float) -> Boxes:
        rows = rows_worth_reading(self.columns(outputs[0], layout), slice(4, None), ports[0], threshold)
        scores = rows[:, 4:]
        return Boxes(corners_of(rows[:, :4]), scores.argmax(1), scores.max(1))
