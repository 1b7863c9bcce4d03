"""Computes only once what several nodes compute from the same operands. Small constants count by their value."""

from collections.abc import Hashable, Sequence

from inferd.graph import Node, Tensor
from inferd.graph.builder import SHAPE_FOLD_LIMIT
from inferd.passes.context import Context


def merge_duplicates(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    return add_unless_duplicate(context, node, operands) if len(node.outputs) == 1 else None


def add_unless_duplicate(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor:
    """Carries over a node with one output, or returns the result of an equal node that it has carried over before."""
    if not node.op.is_pure:
        return context.builder.carry_over(node, operands)[0]
    key = (node.op, node.output.encoding, *map(_identity, operands))
    if key not in context.memo:
        (context.memo[key],) = context.builder.carry_over(node, operands)
    return context.memo[key]


def _identity(tensor: Tensor) -> Hashable:
    if tensor.is_constant and tensor.value.size <= SHAPE_FOLD_LIMIT:
        return tensor.encoding, tensor.shape, tensor.value.tobytes()
    return tensor
