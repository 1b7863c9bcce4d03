"""A product with a constant matrix becomes a fully connected layer, whose weights drivers pack once."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context


def recognize_fully_connected(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not isinstance(node.op, ops.Matmul):
        return None
    x, matrix = operands
    if not (matrix.is_constant and matrix.rank == 2 and matrix.value.size and x.real_type.is_float):
        return None
    weights = context.builder.transpose(matrix, (1, 0))
    return context.builder.add(ops.FullyConnected(), x, weights, encoding=node.output.encoding)
