"""The geometry of boxes, each a row of left, top, right and bottom."""

from typing import NamedTuple

import numpy as np

from inferd.graph import Array

#: So many boxes are compared in one step, since a call of NumPy costs more than a thousand comparisons.
_BLOCK_BOXES = 64


class Framing(NamedTuple):
    """Where the upright picture lies in the model's input."""

    width: int
    height: int
    #: Left, top, right and bottom, in the input's pixels. A cropped picture reaches past the input.
    place: tuple[float, float, float, float]

    def in_picture(self, corners: Array) -> Array:
        """Moves boxes from the input's pixels to the picture's, and cuts them off at its edges."""
        left, top, right, bottom = self.place
        shares = (corners - [left, top] * 2) / ([right - left, bottom - top] * 2)
        pixels: Array = (shares.clip(0, 1) * ([self.width, self.height] * 2)).round().astype(np.int64)
        return pixels


def non_max_suppression(corners: Array, classes: Array, max_overlap: float, limit: int) -> list[int]:
    """Takes boxes best first. Each that is kept removes those of its class whose IoU with it is over `max_overlap`."""
    kept: list[int] = []
    for start in range(0, len(corners), _BLOCK_BOXES):
        block = np.arange(start, min(start + _BLOCK_BOXES, len(corners)))
        if kept:
            block = block[_are_apart(corners, classes, np.array(kept), block, max_overlap).all(0)]
        is_left = np.ones(len(block), bool)
        for at, is_apart in enumerate(_are_apart(corners, classes, block, block, max_overlap)):
            if is_left[at]:
                kept.append(int(block[at]))
                is_left &= is_apart
        if len(kept) >= limit:
            break
    return kept[:limit]


def _are_apart(corners: Array, classes: Array, rows: Array, columns: Array, max_overlap: float) -> Array:
    """Takes two lists of boxes by their numbers. Gives a matrix that tells for each pair whether both may stay."""
    one = corners[rows].T[:, :, None]
    other = corners[columns].T[:, None]
    width, height = np.maximum(np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2]), 0)
    shared = width * height
    is_apart: Array = shared <= max_overlap * (_area(one) + _area(other) - shared)
    is_apart |= classes[rows, None] != classes[columns]
    return is_apart


def _area(edges: Array) -> Array:
    left, top, right, bottom = edges
    area: Array = (right - left) * (bottom - top)
    return area
