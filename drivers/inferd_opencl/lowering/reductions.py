"""Operations that combine the elements along axes: reductions, softmax and normalisation."""

import math

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.encodings import floats, output_stage
from inferd_opencl.lowering.layouts import NO_OPERAND, broadcast_operand, dense, reshaped, swap_with_last
from inferd_opencl.lowering.table import lowering
from inferd_opencl.lowering.unary import map_unary
from inferd_opencl.runtime.lowered_graph import TEAM, LoweredGraph
from inferd_opencl.runtime.values import Value

#: These are in the order of the enum in team.cl.
_REDUCTIONS = (ops.Reduction.SUM, ops.Reduction.PRODUCT, ops.Reduction.MAX, ops.Reduction.MIN)
#: These are in the order of the enum in softmax.cl.
_EMPTY_ROWS = (ops.EmptyRows.BY_SCORES, ops.EmptyRows.BY_MASK, ops.EmptyRows.BY_RESULT)


@lowering(ops.Reduce)
def reduce(op: ops.Reduce, lowered: LoweredGraph, node: Node) -> None:
    """Each run of neighbouring axes takes one launch. The last axis is a run of its own."""
    value = lowered[node.inputs[0]]
    runs = list[range]()
    for axis in sorted(op.axes):
        if runs and runs[-1].stop == axis and axis < len(value.shape) - 1:
            runs[-1] = range(runs[-1].start, axis + 1)
        else:
            runs.append(range(axis, axis + 1))
    for run in runs:
        value = _reduced(lowered, op.function, value, run, output_stage(node.output if run is runs[-1] else None))
    if not runs:
        value = map_unary(lowered, "identity", value, output_stage(node.output))
    lowered[node.output] = reshaped(lowered, value, node.output.fixed_shape)


def _reduced(lowered: LoweredGraph, function: ops.Reduction, value: Value, run: range, stage: Array) -> Value:
    value = dense(lowered, value)
    result = lowered.temporary(tuple(1 if axis in run else size for axis, size in enumerate(value.shape)))
    count = math.prod(value.shape[run.start : run.stop])
    is_mean = function is ops.Reduction.MEAN
    if run.stop == len(value.shape):
        layout = value.slices, 1, value.width
    else:
        layout = count, math.prod(value.shape[run.stop : -1]) * value.slices, 0
    code = _REDUCTIONS.index(ops.Reduction.SUM if is_mean else function)
    divisor = floats(count if is_mean else 1)
    arguments = value, result, result.width, code, *layout, divisor, stage
    if layout[0] <= TEAM:
        lowered.launch("reduce_few", result.work, *arguments)
    else:
        lowered.launch_teams("reduce", result.rows * result.slices, *arguments)
    return result


def masking_of(op: ops.Softmax | ops.Attention) -> tuple[int, bool]:
    """Returns the arguments `empty_rows` and `mask_replaces` of softmax.cl."""
    empty_rows = 1 + _EMPTY_ROWS.index(op.empty_rows) if op.zero_empty_rows else 0
    return empty_rows, op.mask_replaces


@lowering(ops.Softmax, ops.LogSoftmax)
def softmax(op: ops.Softmax | ops.LogSoftmax, lowered: LoweredGraph, node: Node) -> None:
    x, *mask = (lowered[operand] for operand in node.inputs)
    swap = swap_with_last(op.axis, node.output.rank)
    value = dense(lowered, x.broadcast(node.output.fixed_shape).transposed(swap))
    result = lowered.temporary(value.shape)
    masking = broadcast_operand(lowered, mask[0], value.shape) if mask else NO_OPERAND
    flags = (False, *masking_of(op)) if isinstance(op, ops.Softmax) else (True, 0, False)
    stage = output_stage(node.output)
    lowered.launch_teams("softmax", value.rows, value, *masking, result, value.width, floats(1), *flags, stage)
    lowered[node.output] = result.transposed(swap)


@lowering(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, lowered: LoweredGraph, node: Node) -> None:
    shape = node.output.fixed_shape
    value, scale, shift = (_flattened(lowered, lowered[operand], shape, op.axis) for operand in node.inputs)
    value = dense(lowered, value)
    result = lowered.temporary(value.shape)
    factors = *broadcast_operand(lowered, scale, value.shape), *broadcast_operand(lowered, shift, value.shape)
    stage = output_stage(node.output)
    lowered.launch_teams("normalize_layer", value.rows, value, *factors, result, value.width, floats(op.epsilon), stage)
    lowered[node.output] = reshaped(lowered, result, shape)


def _flattened(lowered: LoweredGraph, value: Value, shape: tuple[int, ...], axis: int) -> Value:
    """Merges the axes from `axis` on. The value still broadcasts to the shape, once that is flattened too."""
    own = (1,) * (len(shape) - len(value.shape)) + value.shape
    merged = own[axis:] if math.prod(own[axis:]) == 1 else shape[axis:]
    return reshaped(lowered, value.broadcast((*own[:axis], *merged)), (*own[:axis], math.prod(merged)))
