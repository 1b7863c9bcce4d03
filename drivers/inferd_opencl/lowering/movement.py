"""Operations that arrange elements in an order that is known beforehand. Most only make a new view."""

import numpy as np

from inferd.graph import Node, ops
from inferd_opencl.lowering.encodings import ALL_INTEGERS, fits_int32
from inferd_opencl.lowering.layouts import gathered, reshaped
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import is_wide_integer


@lowering(ops.Reshape, integers=ALL_INTEGERS)
def reshape(op: ops.Reshape, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = reshaped(lowered, lowered[node.inputs[0]], node.output.fixed_shape)


@lowering(ops.Transpose, integers=ALL_INTEGERS)
def transpose(op: ops.Transpose, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = lowered[node.inputs[0]].transposed(op.permutation)


@lowering(ops.Broadcast, integers=ALL_INTEGERS)
def broadcast(op: ops.Broadcast, lowered: LoweredGraph, node: Node) -> None:
    lowered[node.output] = lowered[node.inputs[0]].broadcast(node.output.fixed_shape)


def slice_ranges(op: ops.Slice, node: Node) -> dict[int, range]:
    """Returns the indices that the slice takes along each of its axes."""
    shape = node.inputs[0].fixed_shape
    starts, stops = (bound.value.tolist() for bound in node.inputs[1:])
    bounds = zip(op.axes, starts, stops, op.steps, strict=True)
    return {axis: range(shape[axis])[start:stop:step] for axis, start, stop, step in bounds}


@lowering(ops.Slice, integers=ALL_INTEGERS)
def take_slice(op: ops.Slice, lowered: LoweredGraph, node: Node) -> None:
    value = lowered[node.inputs[0]]
    for axis, indices in slice_ranges(op, node).items():
        value = value.sliced(axis, indices)
    lowered[node.output] = value


def _refuse_pad(op: ops.Pad, node: Node) -> str | None:
    is_too_wide = is_wide_integer(node.output) and not fits_int32(np.array(op.value))
    return "its value does not fit 32 bits" if is_too_wide else None


@lowering(ops.Pad, refusal=_refuse_pad, integers=ALL_INTEGERS)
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
    gathered(lowered, value, indices, float(fill), lowered.result_in_rows(result))
