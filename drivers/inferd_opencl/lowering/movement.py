"""Operations that pick and arrange elements."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import balanced_cut, sums_over
from inferd_opencl.lowering.encodings import floats
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import Recipe, Shape, Value, in_groups, padded

#: An offset that stays negative in any sum.
_OUTSIDE = -(2**48)


def reshaped(recipe: Recipe, value: Value, shape: Shape) -> Value:
    """It costs nothing unless the padding has to move."""
    view = Value(value.memory, shape)
    if view.width == value.width or view.width % 4 == value.width % 4 == 0:
        return view
    result = recipe.blank(shape)
    recipe.launch("rewrap", result.work, value, value.width, result, result.width)
    return result


def transposed(recipe: Recipe, value: Value, permutation: Sequence[int]) -> Value:
    if list(permutation) == sorted(permutation):
        return value
    return _rearranged(recipe, value, [np.arange(value.shape[axis]) * value.strides[axis] for axis in permutation])


def broadcast_to(recipe: Recipe, value: Value, shape: Shape) -> Value:
    value = Value(value.memory, (1,) * (len(shape) - len(value.shape)) + value.shape)
    repeats = {axis: np.zeros(size, np.int64) for axis, size in enumerate(shape) if value.shape[axis] != size}
    return picked(recipe, value, repeats) if repeats else value


def picked(recipe: Recipe, value: Value, indices: Mapping[int, Array], fill: float = 0) -> Value:
    """Takes these indices along some axes, and all along the others. A negative one stands for `fill`."""
    axes = [indices.get(axis, np.arange(size)) for axis, size in enumerate(value.shape)]
    offsets = [np.where(own < 0, _OUTSIDE, own * stride) for own, stride in zip(axes, value.strides, strict=True)]
    return _rearranged(recipe, value, offsets, fill)


def _rearranged(recipe: Recipe, value: Value, offsets: Sequence[Array], fill: float = 0) -> Value:
    """`offsets` has, for each axis of the result, what each index adds to an element's place in the input."""
    result = recipe.blank(tuple(map(len, offsets)))
    *leading, channels = offsets or [np.zeros(1, np.int64)]
    cut = balanced_cut(result.shape[:-1])
    runs, rows, lanes = (np.maximum(x, -1) for x in (sums_over(leading[:cut]), sums_over(leading[cut:]), channels))
    firsts = np.repeat(lanes[::4], 4)[: len(lanes)]
    is_aligned = all(np.all((starts % 4 == 0) | (starts < 0)) for starts in (runs, rows)) and not np.any(firsts % 4)
    keeps_slices = is_aligned and np.array_equal(lanes, firsts + np.arange(len(lanes)) % 4)
    tables = recipe.table(runs), recipe.table(rows), len(rows), recipe.table(padded(lanes, 0))
    recipe.launch("rearrange", result.work, value, result, result.width, *tables, keeps_slices, floats(fill))
    return result


@lowering(ops.Reshape, takes_integers=True)
def reshape(op: ops.Reshape, recipe: Recipe, node: Node) -> None:
    recipe[node.output] = reshaped(recipe, recipe[node.inputs[0]], node.output.fixed_shape)


@lowering(ops.Transpose, takes_integers=True)
def transpose(op: ops.Transpose, recipe: Recipe, node: Node) -> None:
    recipe[node.output] = transposed(recipe, recipe[node.inputs[0]], op.permutation)


@lowering(ops.Broadcast, takes_integers=True)
def broadcast(op: ops.Broadcast, recipe: Recipe, node: Node) -> None:
    recipe[node.output] = broadcast_to(recipe, recipe[node.inputs[0]], node.output.fixed_shape)


@lowering(ops.Slice, takes_integers=True)
def take_slice(op: ops.Slice, recipe: Recipe, node: Node) -> None:
    value = recipe[node.inputs[0]]
    starts, stops = (bound.value.tolist() for bound in node.inputs[1:])
    bounds = zip(op.axes, starts, stops, op.steps, strict=True)
    indices = {axis: np.arange(value.shape[axis])[start:stop:step] for axis, start, stop, step in bounds}
    recipe[node.output] = picked(recipe, value, indices)


@lowering(ops.Pad, takes_integers=True)
def pad(op: ops.Pad, recipe: Recipe, node: Node) -> None:
    value = recipe[node.inputs[0]]
    result = node.output
    indices = {}
    for axis, (size, amounts) in enumerate(zip(value.shape, node.inputs[1].value.reshape(2, -1).T, strict=True)):
        if op.mode is ops.PadMode.CONSTANT:
            indices[axis] = np.pad(np.arange(size), amounts, constant_values=-1)
        elif amounts.any():
            indices[axis] = op.sources(size, (amounts[0], amounts[1]))
    with np.errstate(over="ignore"):
        if grid := result.quantization:
            fill = grid.dequantize(grid.quantize(np.array(op.value, np.float32), result.dtype))
        else:
            fill = np.array(op.value).astype(result.dtype.numpy)
    recipe[result] = picked(recipe, value, indices, float(fill))


def _refuse_gather(op: ops.Gather, node: Node) -> str | None:
    x, indices = node.inputs
    if not indices.is_constant or (size := x.shape[op.axis]) is None:
        return "a kernel cannot report an index that is out of range"
    valid = op.valid_indices(size)
    is_valid = np.all((indices.value >= valid.start) & (indices.value < valid.stop))
    return None if is_valid else "an index is out of range"


@lowering(ops.Gather, refusal=_refuse_gather, takes_integers=True)
def gather(op: ops.Gather, recipe: Recipe, node: Node) -> None:
    value = recipe[node.inputs[0]]
    indices = node.inputs[1].value.astype(np.int64).ravel()
    flat = picked(recipe, value, {op.axis: indices % max(value.shape[op.axis], 1)})
    recipe[node.output] = reshaped(recipe, flat, node.output.fixed_shape)


@lowering(ops.Concat, takes_integers=True)
def concat(op: ops.Concat, recipe: Recipe, node: Node) -> None:
    result = recipe.result(node.output)
    start = 0
    is_of_channels = op.axis == len(result.shape) - 1
    for part in (recipe[tensor] for tensor in node.inputs if 0 not in tensor.shape):
        part_run, run = (math.prod(value.shape[op.axis : -1]) for value in (part, result))
        row, channel = (0, start) if is_of_channels else (start, 0)
        work = in_groups(channel % 4 + part.width), part.rows
        recipe.launch("place", work, part, part.width, part_run, result, result.width, run, row, channel)
        start += part.width if is_of_channels else part_run
