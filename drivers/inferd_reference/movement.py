"""Kernels that rearrange and look up elements."""

import numpy as np

from inferd.graph import Array, OperandError, ops
from inferd_reference.kernel import COMBINERS, kernel


@kernel(ops.ShapeOf)
def shape_of(op: ops.ShapeOf, x: Array) -> Array:
    return np.array(x.shape, np.int64)


@kernel(ops.Range)
def make_range(op: ops.Range, start: Array, stop: Array, step: Array) -> Array:
    return np.asarray(start + np.arange(op.length(start.item(), stop.item(), step.item())) * step)


@kernel(ops.Reshape)
def reshape(op: ops.Reshape, x: Array, shape: Array) -> Array:
    return x.reshape(shape.tolist())


@kernel(ops.Transpose)
def transpose(op: ops.Transpose, x: Array) -> Array:
    return x.transpose(op.permutation)


@kernel(ops.Broadcast)
def broadcast(op: ops.Broadcast, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist()))


@kernel(ops.Concat)
def concat(op: ops.Concat, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


@kernel(ops.Slice)
def take_slice(op: ops.Slice, x: Array, starts: Array, stops: Array) -> Array:
    index = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(op.axes, starts.tolist(), stops.tolist(), op.steps, strict=True):
        index[axis] = slice(start, stop, step)
    return x[tuple(index)]


@kernel(ops.Pad)
def pad(op: ops.Pad, x: Array, amounts: Array) -> Array:
    if not amounts.any():
        return x
    pairs = amounts.reshape(2, -1).T
    if op.mode is ops.PadMode.CONSTANT:
        return np.pad(x, pairs, constant_values=np.array(op.value).astype(x.dtype))
    for axis, (before, after) in enumerate(pairs):
        x = x.take(op.sources(x.shape[axis], (before, after)), axis) if before or after else x
    return x


@kernel(ops.Check)
def check(op: ops.Check, x: Array, condition: Array) -> Array:
    if not condition.all():
        raise OperandError(op.message)
    return x


def _checked(op: ops.Indexed, indices: Array, size: int) -> Array:
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if index not in op.valid_indices(size):
                raise OperandError(f"index {index} is out of range for a size of {size}")
    return indices.astype(np.intp, copy=False)


@kernel(ops.Gather)
def gather(op: ops.Gather, x: Array, indices: Array) -> Array:
    return np.asarray(x.take(_checked(op, indices, x.shape[op.axis]), op.axis))


@kernel(ops.GatherElements)
def gather_elements(op: ops.GatherElements, x: Array, indices: Array) -> Array:
    used = x[tuple(slice(None if axis == op.axis else size) for axis, size in enumerate(indices.shape))]
    return np.take_along_axis(used, _checked(op, indices, x.shape[op.axis]), op.axis)


def _positions(op: ops.Indexed, x: Array, indices: Array) -> tuple[Array, ...]:
    return tuple(_checked(op, indices[..., axis], x.shape[axis]) for axis in range(indices.shape[-1]))


@kernel(ops.GatherNd)
def gather_nd(op: ops.GatherNd, x: Array, indices: Array) -> Array:
    return x[_positions(op, x, indices)]


@kernel(ops.ScatterNd)
def scatter_nd(op: ops.ScatterNd, x: Array, indices: Array, updates: Array) -> Array:
    result = x.copy()
    if op.combine:
        COMBINERS[op.combine].at(result, _positions(op, x, indices), updates)
    else:
        result[_positions(op, x, indices)] = updates
    return result
