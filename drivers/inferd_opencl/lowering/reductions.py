"""Operations that combine the elements along axes: reductions, softmax and normalisation."""

import math

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import NO_SPREAD, spread
from inferd_opencl.lowering.elementwise import mapped
from inferd_opencl.lowering.encodings import floats, stage
from inferd_opencl.lowering.movement import broadcast_to, picked, reshaped, transposed
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import Recipe, Value

#: In the order of the enum in team.cl.
_REDUCTIONS = (ops.Reduction.SUM, ops.Reduction.PRODUCT, ops.Reduction.MAX, ops.Reduction.MIN)
#: In the order of the enum in softmax.cl.
_EMPTY_ROWS = (ops.EmptyRows.BY_SCORES, ops.EmptyRows.BY_MASK, ops.EmptyRows.BY_RESULT)


@lowering(ops.Reduce)
def reduce(op: ops.Reduce, recipe: Recipe, node: Node) -> None:
    """One launch for each run of neighbouring axes. The last axis is a run of its own."""
    value = recipe[node.inputs[0]]
    runs = list[range]()
    for axis in sorted(op.axes):
        is_neighbour = runs and runs[-1].stop == axis < len(value.shape) - 1
        runs.append(range(runs.pop().start if is_neighbour else axis, axis + 1))
    for run in runs:
        value = _reduced(recipe, op.function, value, run, stage(node.output if run is runs[-1] else None))
    if not runs:
        value = mapped(recipe, "identity", value, stage(node.output))
    recipe[node.output] = reshaped(recipe, value, node.output.fixed_shape)


def _reduced(recipe: Recipe, function: ops.Reduction, value: Value, run: range, settling: Array) -> Value:
    result = recipe.blank(tuple(1 if axis in run else size for axis, size in enumerate(value.shape)))
    count = math.prod(value.shape[run.start : run.stop])
    is_mean = function is ops.Reduction.MEAN
    if run.stop == len(value.shape):
        places = value.slices, 1, value.width
    else:
        places = count, value.strides[run.stop - 1] // 4, 0
    code = _REDUCTIONS.index(ops.Reduction.SUM if is_mean else function)
    divisor = floats(count if is_mean else 1)
    teams = result.rows * result.slices
    recipe.launch_teams("reduce", teams, value, result, result.width, code, *places, divisor, settling)
    return result


def masking_of(op: ops.Softmax | ops.Attention) -> tuple[int, bool]:
    """`empty_rows` and `mask_replaces` in softmax.cl."""
    return 1 + _EMPTY_ROWS.index(op.empty_rows) if op.zero_empty_rows else 0, op.mask_replaces


@lowering(ops.Softmax, ops.LogSoftmax)
def softmax(op: ops.Softmax | ops.LogSoftmax, recipe: Recipe, node: Node) -> None:
    x, *mask = (recipe[operand] for operand in node.inputs)
    swap = list(range(node.output.rank))
    swap[op.axis], swap[-1] = swap[-1], swap[op.axis]
    value = transposed(recipe, broadcast_to(recipe, x, node.output.fixed_shape), swap)
    result = recipe.blank(value.shape)
    masking = spread(recipe, mask[0], value.shape) if mask else NO_SPREAD
    flags = (False, *masking_of(op)) if isinstance(op, ops.Softmax) else (True, 0, False)
    settling = stage(node.output)
    recipe.launch_teams("softmax", value.rows, value, *masking, result, value.width, floats(1), *flags, settling)
    recipe[node.output] = transposed(recipe, result, swap)


@lowering(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, recipe: Recipe, node: Node) -> None:
    shape = node.output.fixed_shape
    value, scale, shift = (_flattened(recipe, recipe[operand], shape, op.axis) for operand in node.inputs)
    result = recipe.blank(value.shape)
    factors = *spread(recipe, scale, value.shape), *spread(recipe, shift, value.shape)
    settling = stage(node.output)
    recipe.launch_teams(
        "normalize_layer", value.rows, value, *factors, result, value.width, floats(op.epsilon), settling
    )
    recipe[node.output] = reshaped(recipe, result, shape)


def _flattened(recipe: Recipe, value: Value, shape: tuple[int, ...], axis: int) -> Value:
    """With the axes from `axis` on as one. It still broadcasts to the shape, once that is flattened too."""
    own = (1,) * (len(shape) - len(value.shape)) + value.shape
    value = Value(value.memory, own)
    if own[axis:] != shape[axis:] and math.prod(own[axis:]) != 1:
        value = picked(recipe, value, {at: np.zeros(shape[at], int) for at in range(axis, len(shape)) if own[at] == 1})
    return reshaped(recipe, value, (*own[:axis], math.prod(value.shape[axis:])))
