"""Gives a kernel its operands in the layout that it reads. A view that lacks it is copied, and only once."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array
from inferd_opencl.lowering.addressing import OUTSIDE, Addresses, axis_offsets, sums_over
from inferd_opencl.lowering.encodings import floats
from inferd_opencl.runtime.lowered_graph import Argument, LoweredGraph
from inferd_opencl.runtime.values import Shape, Value, merged_axes

#: These arguments stand for an operand that broadcasts and is not there.
NO_OPERAND: tuple[Argument, ...] = (None, None, (1, 0, 0, 0))


def defines_for(value: Value) -> list[str]:
    """Returns the defines of elements.cl, for a kernel that moves this value."""
    return ["INTEGERS"] if value.is_integer else []


def swap_with_last(axis: int, rank: int) -> list[int]:
    """Returns the permutation that makes an axis the one along the rows. It is its own inverse."""
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return order


def in_slices(lowered: LoweredGraph, value: Value) -> Value:
    return value if value.is_in_slices else dense(lowered, value)


def in_rows(lowered: LoweredGraph, value: Value) -> Value:
    return value if value.is_in_rows else dense(lowered, value)


def dense(lowered: LoweredGraph, value: Value) -> Value:
    if value.is_dense:
        return value
    if value not in lowered.dense_copies:
        lowered.dense_copies[value] = gathered(lowered, value, {})
    return lowered.dense_copies[value]


def broadcast_operand(lowered: LoweredGraph, operand: Value, shape: Shape) -> tuple[Argument, ...]:
    """Returns the arguments that `BROADCAST` in common.cl declares, for an operand that broadcasts to the shape."""
    operand = in_slices(lowered, operand)
    axes = merged_axes(shape[:-1], operand.broadcast(shape).strides[:-1])
    run, row_stride = axes.pop() if axes else (1, 0)
    starts = operand.offset + sums_over([np.arange(size) * stride for size, stride in axes])
    return operand.memory, lowered.table(starts // 4), (run, row_stride // 4, operand.width != 1, 0)


def reshaped(lowered: LoweredGraph, value: Value, shape: Shape) -> Value:
    """A reshape costs nothing unless the padding has to move."""
    view = value.reshaped(shape)
    if view and (view.is_in_slices or not value.is_in_rows):
        return view
    if not value.is_in_rows:
        return reshaped(lowered, dense(lowered, value), shape)
    result = lowered.temporary(shape, is_integer=value.is_integer)
    lowered.launch("rewrap", result.work, *value.as_rows, value.width, result, result.width, defines=defines_for(value))
    return result


def gathered(
    lowered: LoweredGraph, value: Value, indices: Mapping[int, Array], fill: float = 0, result: Value | None = None
) -> Value:
    """Copies these indices along some axes, and all along the others. A negative one stands for `fill`."""
    offsets: Sequence[Array] = [
        np.where(indices[axis] < 0, OUTSIDE, indices[axis] * value.strides[axis]) if axis in indices else own
        for axis, own in enumerate(axis_offsets(value))
    ]
    result = result or lowered.temporary(tuple(map(len, offsets)), is_integer=value.is_integer)
    addresses = Addresses(value.offset, offsets)
    lowered.launch(
        "rearrange",
        result.work,
        value.memory,
        *addresses.arguments(lowered),
        addresses.keeps_slices,
        int(fill) if value.is_integer else floats(fill),
        *result.as_rows,
        result.width,
        defines=defines_for(value),
    )
    return result
