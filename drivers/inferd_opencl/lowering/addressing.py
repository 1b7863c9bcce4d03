"""The tables from which kernels find their operands, whatever the rank. They spare a division for each axis."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from inferd.graph import Array
from inferd_opencl.runtime.lowered_graph import Argument, LoweredGraph, Shape, Value

#: These arguments stand for an operand that is not there.
NO_OPERAND: tuple[Argument, ...] = (None, None, (1, 0, 0, 0))


def sums_over(axes: Sequence[Array]) -> Array:
    """Lists every sum of one entry from each axis, in row-major order."""
    return np.asarray(reduce(np.add.outer, axes, np.zeros((), np.int64))).ravel()


def broadcast_offsets(own: Shape, strides: Sequence[int], shape: Shape) -> Array:
    """For each position in `shape`, gives the offset of the element that broadcasts to it."""
    broadcast = _broadcast_strides(own, strides, shape)
    return sums_over([np.arange(size) * stride for size, stride in zip(shape, broadcast, strict=True)])


def broadcast_operand(lowered: LoweredGraph, operand: Value, shape: Shape) -> tuple[Argument, ...]:
    """Returns the arguments that `BROADCAST` in common.cl declares, for an operand that broadcasts to the shape."""
    leading = shape[:-1]
    broadcast = _broadcast_strides(operand.shape[:-1], [stride // 4 for stride in operand.strides[:-1]], leading)
    axes = [(size, stride) for size, stride in zip(leading, broadcast, strict=True) if size != 1]
    run, row_stride = axes.pop() if axes else (1, 0)
    while axes and axes[-1][1] == run * row_stride:
        run *= axes.pop()[0]
    starts = sums_over([np.arange(size) * stride for size, stride in axes])
    return operand, lowered.table(starts), (run, row_stride, operand.width != 1, 0)


def balanced_cut(sizes: Shape) -> int:
    """Finds where to part the axes, so that a table for each part is small."""
    return min(range(len(sizes) + 1), key=lambda cut: math.prod(sizes[:cut]) + math.prod(sizes[cut:]))


def _broadcast_strides(own: Shape, strides: Sequence[int], shape: Shape) -> list[int]:
    broadcast = [0 if size == 1 else stride for size, stride in zip(own, strides, strict=True)]
    return [0] * (len(shape) - len(own)) + broadcast
