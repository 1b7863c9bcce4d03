"""Products of two tensors, and attention."""

import numpy as np

from inferd.graph import Array, Node, ops
from inferd_opencl.lowering.addressing import NO_SPREAD, broadcast_offsets, spread
from inferd_opencl.lowering.encodings import floats, stage
from inferd_opencl.lowering.reductions import masking_of
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import Recipe, Value, in_groups

_SCORES = ["SCORES"]


def _multiply(recipe: Recipe, left: Value, right: Value, result: Value, settling: Array, defines: list[str]) -> None:
    def first_rows(operand: Value) -> Array:
        batch = operand.shape[:-2]
        strides = [int(np.prod(operand.shape[axis + 1 : -1])) for axis in range(len(batch))]
        return broadcast_offsets(batch, strides, result.shape[:-2])

    starts = np.stack([first_rows(left), first_rows(right)], axis=1)
    rows = result.shape[-2]
    work = (result.slices, len(starts) * in_groups(rows))
    sizes = (rows, left.width, result.width)
    recipe.launch(
        "multiply_matrices", work, left, right, recipe.table(starts), result, *sizes, settling, defines=defines
    )


@lowering(ops.Matmul)
def matmul(op: ops.Matmul, recipe: Recipe, node: Node) -> None:
    left, right = (recipe[operand] for operand in node.inputs)
    _multiply(recipe, left, right, recipe.result(node.output), stage(node.output), [])


def _refuse_attention(op: ops.Attention, node: Node) -> str | None:
    queries, keys, _, *mask = node.inputs
    sizes = zip(op.scores(queries, keys).shape[-2:], op.scores(queries, keys, *mask).shape[-2:], strict=True)
    return "the mask is larger than the scores" if any(own == 1 != masked for own, masked in sizes) else None


@lowering(ops.Attention, refusal=_refuse_attention)
def attention(op: ops.Attention, recipe: Recipe, node: Node) -> None:
    queries, keys, values, *mask = node.inputs
    shape = op.scores(queries, keys, *mask).fixed_shape
    scores = recipe.blank(shape, is_float=True)
    shares = recipe.blank(shape)
    _multiply(recipe, recipe[queries], recipe[keys], scores, stage(), _SCORES)
    masking = spread(recipe, recipe[mask[0]], shape) if mask else NO_SPREAD
    options = floats(op.scale), False, *masking_of(op), stage()
    recipe.launch_teams("softmax", scores.rows, scores, *masking, shares, scores.width, *options, defines=_SCORES)
    _multiply(recipe, shares, recipe[values], recipe.result(node.output), stage(node.output), [])
