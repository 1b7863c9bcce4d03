"""Moves complex numbers as pairs, where a reader has split them, moved both parts alike, and stacked them again."""

from collections.abc import Hashable, Sequence

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.graph.limits import MAX_RANK
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, scalar_value

_MAX_MOVES = 8


def rejoin_complex_pairs(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if node.op != ops.Concat(node.outputs[0].rank - 1) or [x.shape[-1] for x in operands] != [1, 1]:
        return None
    if not node.output.dtype.is_float:
        return None
    builder = context.builder
    pairs = _stacked(builder, operands[0], operands[1], _MAX_MOVES)
    return pairs and builder.squeeze(pairs, [-2])


def _stacked(builder: GraphBuilder, real: Tensor, imaginary: Tensor, moves: int) -> Tensor | None:
    """Returns the two parts stacked along a new last axis, or None if that would take a copy of each."""
    first, second = (Matcher(builder).node(x, "gather", "reshape", "slice", "transpose") for x in (real, imaginary))
    if not (moves and first and second and first.op == second.op and real.rank < MAX_RANK):
        return None
    op = first.op
    source, *settings = first.inputs
    if isinstance(op, ops.Gather):
        is_split = op.axis == real.rank and source.shape[real.rank :] == (2,) and source is second.inputs[0]
        return source if is_split and [scalar_value(node.inputs[1]) for node in (first, second)] == [0, 1] else None
    if [*map(_identity, settings)] != [*map(_identity, second.inputs[1:])]:
        return None
    if not (pairs := _stacked(builder, source, second.inputs[0], moves - 1)):
        return None
    if isinstance(op, ops.Transpose):
        return builder.transpose(pairs, (*op.permutation, real.rank))
    if isinstance(op, ops.Reshape):
        two = builder.convert(builder.pack([2]), settings[0].dtype)
        return builder.add(op, pairs, builder.add(ops.Concat(0), settings[0], two))
    return builder.add(op, pairs, *settings)


def _identity(sizes: Tensor) -> Hashable:
    return sizes.integers() if sizes.is_constant else sizes
