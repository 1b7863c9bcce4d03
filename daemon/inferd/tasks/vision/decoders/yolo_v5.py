"""YOLOv5's head, which YOLOv7 has too."""

from collections.abc import Sequence

from inferd.graph import Array
from inferd.graph.model import Port
from inferd.tasks.vision.decoders.anchor_table import AnchorTable, corners_of, rows_worth_reading
from inferd.tasks.vision.decoders.base import Boxes, Layout


class YoloV5(AnchorTable):
    """Reads a row for each anchor: centre, size, objectness, and a score for each class."""

    name = "yolo-v5"
    leading_values = 5
    usual_axis = 2
    anchors_per_cell = 3

    def boxes(self, outputs: Sequence[Array], ports: Sequence[Port], layout: Layout, threshold: float) -> Boxes:
        rows = rows_worth_reading(self.columns(outputs[0], layout), slice(4, 5), ports[0], threshold)
        objectness = rows[:, 4]
        scores = rows[:, 5:]
        return Boxes(corners_of(rows[:, :4]), scores.argmax(1), scores.max(1) * objectness)
