"""What YOLO's heads share: a table of anchors and their values, which converters store either way round."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from inferd.graph import Array
from inferd.graph.shapes import Shape
from inferd.vision.decoders.base import Detector, Layout, MisfitError


class AnchorTable(Detector):
    """Each anchor has some leading values, a score for each class, and perhaps mask coefficients or keypoints."""

    resize = "letterbox"
    needs_suppression = True
    leading_values: ClassVar[int]
    #: The family's own exporter puts an anchor's values along this axis, which is 1 or 2.
    usual_axis: ClassVar[int]

    def count_classes(self, shapes: Sequence[Shape], layout: Layout) -> int | None:
        (shape,) = shapes
        axis = self._value_axis(shape, layout)
        if axis is None or (width := shape[axis]) is None:
            return layout.classes
        room = width - self.leading_values - (layout.extra_values or 0)
        if room < (layout.classes or 1):
            raise self._misfit(layout)
        return layout.classes or room

    def columns(self, table: Array, layout: Layout) -> Array:
        """Gives a view with a column for each anchor, which ends with the last class's score."""
        classes = self.count_classes([table.shape], layout)
        assert classes, "no size is free"
        columns: Array = table[0] if self._value_axis(table.shape, layout) == 1 else table[0].T
        return columns[: self.leading_values + classes]

    def _value_axis(self, shape: Shape, layout: Layout) -> int | None:
        """Gives None if that depends on free sizes."""
        if len(shape) != 3 or shape[0] not in (1, None):
            raise self._misfit(layout)
        usual, other = self.usual_axis, 3 - self.usual_axis
        usual_size, other_size = shape[usual], shape[other]
        overhead = self.leading_values + (layout.extra_values or 0)

        if layout.classes and layout.extra_values is not None:
            for axis in (usual, other):
                if shape[axis] == overhead + layout.classes:
                    return axis
            if usual_size is None or other_size is None:
                return None
            raise self._misfit(layout)

        if usual_size is None:
            return None
        if other_size is None or usual_size - overhead == layout.label_count:
            return usual
        # Even a picture of 128 by 128 has over 300 anchors, so the shorter axis is taken to hold the values.
        return other if overhead < other_size < usual_size else usual

    def _misfit(self, layout: Layout) -> MisfitError:
        scores = f"the scores of the {layout.classes} classes that the file names" if layout.classes else "class scores"
        extra = f", and {layout.extra_values} values of masks or keypoints" if layout.extra_values else ""
        return MisfitError(f"one table that has, for each anchor, {self.leading_values} values, {scores}{extra}")


def corners_of(centred: Array) -> Array:
    """Turns rows of centre and size into rows of left, top, right and bottom."""
    centres, halves = centred[:, :2], centred[:, 2:] / 2
    return np.concatenate([centres - halves, centres + halves], 1)


def worth_reading(scores: Array, threshold: float) -> Array:
    """Gives the anchors that reach the threshold, and those whose score is negative or NaN, so that it is noticed."""
    return np.flatnonzero(~((scores >= 0) & (scores < threshold)))
