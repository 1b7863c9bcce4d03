"""The tables from which kernels find their operands, whatever the rank. They spare a division for each axis."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from inferd.graph import Array
from inferd_opencl.runtime.lowered_graph import Argument, LoweredGraph, padded
from inferd_opencl.runtime.values import Shape, Value

#: This offset stays negative in any sum.
OUTSIDE = -(2**48)


def sums_over(axes: Sequence[Array]) -> Array:
    """Lists every sum of one entry from each axis, in row-major order."""
    return np.asarray(reduce(np.add.outer, axes, np.zeros((), np.int64))).ravel()


def axis_offsets(value: Value) -> list[Array]:
    """Gives, for each axis, what each index adds to an element's place."""
    return [np.arange(size) * stride for size, stride in zip(value.shape, value.strides, strict=True)]


class Addresses:
    """For each element of a result, a place in an operand: `start`, plus one of the `offsets` for each axis."""

    def __init__(self, start: int, offsets: Sequence[Array]) -> None:
        *leading, channels = offsets or [np.zeros(1, np.int64)]
        cut = _balanced_cut(tuple(map(len, leading)))
        parts = sums_over(leading[:cut]), sums_over(leading[cut:]), channels
        # A negative entry stands for no place, so the offsets of an axis that runs backwards are raised.
        lowest = [int(part[part > OUTSIDE // 2].min(initial=0)) for part in parts]
        shifts = start + lowest[1] + lowest[2], -lowest[1], -lowest[2]
        self._runs, self._rows, self._channels = (
            np.maximum(part + shift, -1) for part, shift in zip(parts, shifts, strict=True)
        )

    @property
    def keeps_slices(self) -> bool:
        """Whether each slice of the result is one slice of the operand."""
        channels = self._channels
        slice_starts = np.repeat(channels[::4], 4)[: len(channels)]
        are_rows_aligned = all(np.all((starts % 4 == 0) | (starts < 0)) for starts in (self._runs, self._rows))
        are_slices_whole = np.array_equal(channels, slice_starts + np.arange(len(channels)) % 4)
        return are_rows_aligned and are_slices_whole and not np.any(slice_starts % 4)

    @property
    def is_same_for_all_channels(self) -> bool:
        return bool(np.all(self._channels == self._channels[:1]))

    def arguments(self, lowered: LoweredGraph) -> tuple[Argument, ...]:
        """Returns the arguments that `ADDRESSES` in elements.cl declares."""
        runs, rows, channels = map(lowered.table, (self._runs, self._rows, padded(self._channels, 0)))
        return runs, rows, len(self._rows), channels


def _balanced_cut(sizes: Shape) -> int:
    """Finds where to part the axes, so that a table for each part is small."""
    return min(range(len(sizes) + 1), key=lambda cut: math.prod(sizes[:cut]) + math.prod(sizes[cut:]))
