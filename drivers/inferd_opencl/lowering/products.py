"""Products of two tensors, and attention."""

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import axis_offsets, sums_over
from inferd_opencl.lowering.encodings import floats, output_stage
from inferd_opencl.lowering.layouts import NO_OPERAND, broadcast_operand, in_slices
from inferd_opencl.lowering.reductions import masking_of
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Value, divide_up

_SCORES = ["SCORES"]


def _multiply(
    lowered: LoweredGraph, left: Value, right: Value, result: Value, stage: Array, defines: list[str]
) -> None:
    """The operands are read where they lie, so the heads of attention need no copies."""

    def first_slices(operand: Value) -> Array:
        matrices = operand.broadcast((*result.shape[:-2], *operand.shape[-2:]))
        return np.asarray((operand.offset + sums_over(axis_offsets(matrices)[:-2])) // 4)

    left = in_slices(lowered, left)
    right = in_slices(lowered, right)
    starts = np.stack([first_slices(left), first_slices(right)], axis=1)
    pitches = left.strides[-2] // 4, right.strides[-2] // 4
    rows = result.shape[-2]
    work = (result.slices, len(starts) * divide_up(rows, 4))
    operands = left.memory, right.memory, lowered.table(starts), pitches
    lowered.launch("multiply_matrices", work, *operands, result, rows, left.width, result.width, stage, defines=defines)


@lowering(ops.Matmul)
def matmul(op: ops.Matmul, lowered: LoweredGraph, node: Node) -> None:
    left, right = (lowered[operand] for operand in node.inputs)
    _multiply(lowered, left, right, lowered.result(node.output), output_stage(node.output), [])


def _refuse_attention(op: ops.Attention, node: Node) -> str | None:
    queries, keys, _, *mask = node.inputs
    unmasked = op.scores(queries, keys).shape[-2:]
    masked = op.scores(queries, keys, *mask).shape[-2:]
    is_broadcast = any(before == 1 and after != 1 for before, after in zip(unmasked, masked, strict=True))
    return "the mask is larger than the scores" if is_broadcast else None


@lowering(ops.Attention, refusal=_refuse_attention)
def attention(op: ops.Attention, lowered: LoweredGraph, node: Node) -> None:
    queries, keys, values, *mask = node.inputs
    shape = op.scores(queries, keys, *mask).fixed_shape
    scores = lowered.temporary(shape, is_float=True)
    probabilities = lowered.temporary(shape)
    _multiply(lowered, lowered[queries], lowered[keys], scores, output_stage(), _SCORES)
    masking = broadcast_operand(lowered, lowered[mask[0]], shape) if mask else NO_OPERAND
    options = floats(op.scale), False, *masking_of(op), output_stage()
    lowered.launch_teams(
        "softmax", scores.rows, scores, *masking, probabilities, scores.width, *options, defines=_SCORES
    )
    _multiply(lowered, probabilities, lowered[values], lowered.result(node.output), output_stage(node.output), [])
