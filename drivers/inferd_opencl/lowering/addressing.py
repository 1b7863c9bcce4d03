"""The tables from which kernels find their operands, whatever the rank. They spare a division for each axis."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from inferd.graph import Array
from inferd_opencl.runtime.lowered_graph import Argument, Recipe, Shape, Value

#: In place of an operand that is not there.
NO_SPREAD: tuple[Argument, ...] = (None, None, (1, 0, 0, 0))


def sums_over(axes: Sequence[Array]) -> Array:
    """Of one entry from each axis, in row-major order."""
    return np.asarray(reduce(np.add.outer, axes, np.zeros((), np.int64))).ravel()


def broadcast_offsets(own: Shape, strides: Sequence[int], shape: Shape) -> Array:
    """For each position in `shape`, that of the element which broadcasts to it."""
    steps = _steps(own, strides, shape)
    return sums_over([np.arange(size) * step for size, step in zip(shape, steps, strict=True)])


def spread(recipe: Recipe, operand: Value, shape: Shape) -> tuple[Argument, ...]:
    """What `SPREAD` in common.cl takes, for an operand that broadcasts to the shape."""
    leading = shape[:-1]
    steps = _steps(operand.shape[:-1], [stride // 4 for stride in operand.strides[:-1]], leading)
    axes = [(size, step) for size, step in zip(leading, steps, strict=True) if size != 1]
    run, row_step = axes.pop() if axes else (1, 0)
    while axes and axes[-1][1] == run * row_step:
        run *= axes.pop()[0]
    starts = sums_over([np.arange(size) * step for size, step in axes])
    return operand, recipe.table(starts), (run, row_step, operand.width != 1, 0)


def balanced_cut(sizes: Shape) -> int:
    """Where to part the axes, so that a table for each part is small."""
    return min(range(len(sizes) + 1), key=lambda cut: math.prod(sizes[:cut]) + math.prod(sizes[cut:]))


def _steps(own: Shape, strides: Sequence[int], shape: Shape) -> list[int]:
    steps = [0 if size == 1 else stride for size, stride in zip(own, strides, strict=True)]
    return [0] * (len(shape) - len(own)) + steps
