"""The geometry of boxes, each a row of left, top, right and bottom."""

from typing import NamedTuple

import numpy as np

from inferd.graph import Array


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
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    remaining = np.arange(len(corners))
    kept: list[int] = []
    while len(remaining) and len(kept) < limit:
        best = remaining[0]
        others = remaining[1:]
        kept.append(best)
        sides = np.minimum(corners[others, 2:], corners[best, 2:]) - np.maximum(corners[others, :2], corners[best, :2])
        shared = sides.clip(0).prod(1)
        is_apart = shared <= max_overlap * (areas[others] + areas[best] - shared)
        remaining = others[is_apart | (classes[others] != classes[best])]
    return kept
