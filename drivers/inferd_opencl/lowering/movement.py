"""Operations that pick and arrange elements."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import balanced_cut, sums_over
from inferd_opencl.lowering.encodings import floats
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph, Shape, Value, divide_up, padded

#: This offset stays negative in any sum.
_OUTSIDE = -(2**48)


def reshaped(lowered: LoweredGraph, value: Value, shape: Shape) -> Value:
    """A reshape costs nothing unless the padding has to move."""
    view = Value(value.memory, shape)
    if view.width == value.width or view.width % 4 == value.width % 4 == 0:
        return view
    result = lowered.temporary(shape)
    lowered.launch("rewrap", result.work, value, value.width, result, result.width)
    return result


def transposed(lowered: LoweredGraph, value: Value, permutation: Sequence[int]) -> Value:
    if list(permutation) == sorted(permutation):
        return value
    return _rearranged(lowered, value, [np.arange(value.shape[axis]) * value.strides[axis] for axis in permutation])


def broadcast_to(lowered: LoweredGraph, value: Value, shape: Shape) -> Value:
    value = Value(value.memory, (1,) * (len(shape) - len(value.shape)) + value.shape)
    repeats = {axis: np.zeros(size, np.int64) for axis, size in enumerate(shape) if value.shape[axis] != size}
    return gathered(lowered, value, repeats) if repeats else value


def gathered(lowered: LoweredGraph, value: Value, indices: Mapping[int, Array], fill: float = 0) -> Value:
    """Takes these indices along some axes, and all along the others. A negative one stands for `fill`."""
    axes = [indices.get(axis, np.arange(size)) for axis, size in enumerate(value.shape)]
    offsets = [np.where(own < 0, _OUTSIDE, own * stride) for own, stride in zip(axes, value.strides, strict=True)]
    return _rearranged(lowered, value, offsets, fill)


def _rearranged(lowered: LoweredGraph, value: Value, offsets: Sequence[Array], fill: float = 0) -> Value:
    """`offsets` has, for each axis of the result, what each index adds to an element's place in the input."""
    result = lowered.temporary(tuple(map(len, offsets)))
    *leading, channels = offsets or [np.zeros(1, np.int64)]
    cut = balanced_cut(result.shape[:-1])
    runs = np.maximum(sums_over(leading[:cut]), -1)
    rows = np.maximum(sums_over(leading[cut:]), -1)
    channels = np.maximum(channels, -1)
    slice_starts = np.repeat(channels[::4], 4)[: len(channels)]
    are_rows_aligned = all(np.all((starts % 4 == 0) | (starts < 0)) for starts in (runs, rows))
    are_slices_whole = np.array_equal(channels, slice_starts + np.arange(len(channels)) % 4)
    keeps_slices = are_rows_aligned and are_slices_whole and not np.any(slice_starts % 4)
    tables = lowered.table(runs), lowered.table(rows), len(rows), lowered.table(padded(channels, 0))
    lowered.launch("rearrange", result.work, value, result, result.width, *tables, keeps_slices, floats(fill))
    return result


@lowering(ops.Reshape, takes_integers=True)
def reshape(op: ops.Reshape, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = reshaped(lowered, lowered[node.inputs[0]], node.output.fixed_shape)


@lowering(ops.Transpose, takes_integers=True)
def transpose(op: ops.Transpose, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = transposed(lowered, lowered[node.inputs[0]], op.permutation)


@lowering(ops.Broadcast, takes_integers=True)
def broadcast(op: ops.Broadcast, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = broadcast_to(lowered, lowered[node.inputs[0]], node.output.fixed_shape)


@lowering(ops.Slice, takes_integers=True)
def take_slice(op: ops.Slice, lowered: LoweredGraph, node: Node) -> None:
    value = lowered[node.inputs[0]]
    starts, stops = (bound.value.tolist() for bound in node.inputs[1:])
    bounds = zip(op.axes, starts, stops, op.steps, strict=True)
    indices = {axis: np.arange(value.shape[axis])[start:stop:step] for axis, start, stop, step in bounds}
    lowered[node.output] = gathered(lowered, value, indices)


@lowering(ops.Pad, takes_integers=True)
def pad(op: ops.Pad, lowered: LoweredGraph, node: Node) -> None:
    value = lowered[node.inputs[0]]
    result = node.output
    indices = {}
    for axis, (size, amounts) in enumerate(zip(value.shape, node.inputs[1].value.reshape(2, -1).T, strict=True)):
        if op.mode is ops.PadMode.CONSTANT:
            indices[axis] = np.pad(np.arange(size), amounts, constant_values=-1)
        elif amounts.any():
            indices[axis] = op.sources(size, (amounts[0], amounts[1]))
    with np.errstate(over="ignore"):
        if quantization := result.quantization:
            fill = quantization.dequantize(quantization.quantize(np.array(op.value, np.float32), result.dtype))
        else:
            fill = np.array(op.value).astype(result.dtype.numpy)
    lowered[result] = gathered(lowered, value, indices, float(fill))


def _refuse_gather(op: ops.Gather, node: Node) -> str | None:
    x, indices = node.inputs
    size = x.shape[op.axis]
    if not indices.is_constant or size is None:
        return "a kernel cannot report an index that is out of range"
    valid = op.valid_indices(size)
    is_valid = np.all((indices.value >= valid.start) & (indices.value < valid.stop))
    return None if is_valid else "an index is out of range"


@lowering(ops.Gather, refusal=_refuse_gather, takes_integers=True)
def gather(op: ops.Gather, lowered: LoweredGraph, node: Node) -> None:
    value = lowered[node.inputs[0]]
    indices = node.inputs[1].value.astype(np.int64).ravel()
    flat = gathered(lowered, value, {op.axis: indices % max(value.shape[op.axis], 1)})
    lowered[node.output] = reshaped(lowered, flat, node.output.fixed_shape)


@lowering(ops.Concat, takes_integers=True)
def concat(op: ops.Concat, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result(node.output)
    start = 0
    is_of_channels = op.axis == len(result.shape) - 1
    for part in (lowered[tensor] for tensor in node.inputs if 0 not in tensor.shape):
        part_run, run = (math.prod(value.shape[op.axis : -1]) for value in (part, result))
        row = 0 if is_of_channels else start
        channel = start if is_of_channels else 0
        work = divide_up(channel % 4 + part.width, 4), part.rows
        lowered.launch("place", work, part, part.width, part_run, result, result.width, run, row, channel)
        start += part.width if is_of_channels else part_run
