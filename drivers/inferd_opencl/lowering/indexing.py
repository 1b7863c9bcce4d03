"""Gathers. A run in which an index is out of range is declined, so that the reference driver rejects it."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import Addresses, axis_offsets
from inferd_opencl.lowering.encodings import ALL_INTEGERS
from inferd_opencl.lowering.integers import as_integers
from inferd_opencl.lowering.layouts import defines_for, gathered, reshaped
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Shape, Value

#: The device would hold all of a constant, such as an embedding, of which the CPU reads only the rows that are used.
_MAX_TABLE_ELEMENTS = 2**22


def _refuse_large_table(op: ops.Indexed, node: Node) -> str | None:
    x = node.inputs[0]
    is_large = x.is_constant and math.prod(x.fixed_shape) > _MAX_TABLE_ELEMENTS
    return f"it would have to hold a table of more than {_MAX_TABLE_ELEMENTS:,} elements" if is_large else None


@lowering(ops.Gather, refusal=_refuse_large_table, integers=ALL_INTEGERS)
def gather(op: ops.Gather, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    size = x.shape[op.axis]
    if node.inputs[1].is_constant:
        known = node.inputs[1].value.astype(np.int64).ravel()
        valid = op.valid_indices(size)
        if np.all((known >= valid.start) & (known < valid.stop)):
            flat = _take(lowered, x, op.axis, known % max(size, 1))
            lowered[node.output] = reshaped(lowered, flat, node.output.fixed_shape)
            return
    indices = as_integers(lowered, node.inputs[1])
    before = slice(op.axis)
    after = slice(op.axis + 1, None)
    in_input = [*axis_offsets(x)[before], *_unmoving(indices.shape), *axis_offsets(x)[after]]
    in_indices = [*_unmoving(x.shape[before]), *axis_offsets(indices), *_unmoving(x.shape[after])]
    _look_up(op, lowered, node, [op.axis], indices, in_input, in_indices)


def _take(lowered: LoweredGraph, x: Value, axis: int, indices: Array) -> Value:
    if len(indices) == 1:
        return x.sliced(axis, range(int(indices[0]), int(indices[0]) + 1))
    return gathered(lowered, x, {axis: indices})


@lowering(ops.GatherElements, refusal=_refuse_large_table, integers=ALL_INTEGERS)
def gather_elements(op: ops.GatherElements, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    indices = as_integers(lowered, node.inputs[1])
    in_input = [np.arange(size) * (0 if at == op.axis else x.strides[at]) for at, size in enumerate(indices.shape)]
    _look_up(op, lowered, node, [op.axis], indices, in_input, axis_offsets(indices))


@lowering(ops.GatherNd, refusal=_refuse_large_table, integers=ALL_INTEGERS)
def gather_nd(op: ops.GatherNd, lowered: LoweredGraph, node: Node) -> None:
    x = lowered[node.inputs[0]]
    indices = as_integers(lowered, node.inputs[1])
    depth = indices.width
    in_input = [*_unmoving(indices.shape[:-1]), *axis_offsets(x)[depth:]]
    in_indices = [*axis_offsets(indices)[:-1], *_unmoving(x.shape[depth:])]
    _look_up(op, lowered, node, range(depth), indices, in_input, in_indices)


def _unmoving(shape: Shape) -> list[Array]:
    """Returns the offsets for axes of the result that an operand does not have."""
    return [np.zeros(size, np.int64) for size in shape]


def _look_up(
    op: ops.Indexed,
    lowered: LoweredGraph,
    node: Node,
    axes: Sequence[int],
    indices: Value,
    in_input: Sequence[Array],
    in_indices: Sequence[Array],
) -> None:
    """The indices choose along `axes` of the input. The two lists have the offsets for each axis of the result."""
    x = lowered[node.inputs[0]]
    result = lowered.result_in_rows(node.output)
    step = indices.strides[-1] if isinstance(op, ops.GatherNd) else 0
    limits = [(op.valid_indices(x.shape[axis]).start, x.shape[axis], x.strides[axis], step) for axis in axes]
    sources = Addresses(x.offset, in_input)
    places = Addresses(indices.offset, in_indices)
    moves_by_slices = not any(x.strides[axis] % 4 for axis in axes)
    keeps_slices = sources.keeps_slices and places.is_same_for_all_channels and moves_by_slices
    lowered.launch(
        "look_up",
        result.work,
        x.memory,
        *sources.arguments(lowered),
        indices.memory,
        *places.arguments(lowered),
        lowered.table(np.array(limits)),
        len(limits),
        keeps_slices,
        *result.as_rows,
        result.width,
        defines=defines_for(x),
    )
