"""Drops what changes nothing.

1. A reshape, broadcast, slice or padding to the shape that its input has, and a conversion to the encoding that it has.
2. The first of two reshapes, transposes or reinterpretations in a row. Moves may lie between two reinterpretations.
3. The copy in a transpose that moves only axes of size 1: it becomes a reshape.

A node stays if it may reject a request.
"""

from collections.abc import Sequence

from inferd.graph import Encoding, GraphBuilder, Node, Tensor, ops
from inferd.passes.context import Context

_MAX_MOVES = 3


def drop_identities(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    x = operands[0]
    before = builder.producer(x)
    match node.op:
        case ops.Convert() if x.encoding == node.output.encoding:
            return x
        case ops.Reinterpret():
            return _reinterpreted(builder, x, node.output.encoding)
        case ops.Reshape() | ops.Broadcast() | ops.Slice() | ops.Pad():
            return _moved(context, node, operands)
        case ops.Transpose(permutation):
            if before and isinstance(before.op, ops.Transpose):
                x = before.inputs[0]
                permutation = tuple(before.op.permutation[axis] for axis in permutation)
            moved = [axis for axis in permutation if x.shape[axis] != 1]
            if moved == sorted(moved) and len(moved) < x.rank:
                return context.shapes.reshape(x, [context.shapes.shape(x)[axis] for axis in permutation])
            return builder.transpose(x, permutation)
    return None


def _moved(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor:
    builder = context.builder
    shapes = context.shapes
    x = operands[0]
    (result,) = builder.carry_over(node, operands)
    if result.is_constant or (isinstance(node.op, ops.Slice) and min(node.op.steps, default=1) < 0):
        return result
    before = builder.producer(x)
    if isinstance(node.op, ops.Reshape) and before and isinstance(before.op, ops.Reshape) and not shapes.can_reject(x):
        x = before.inputs[0]
    if x.shape == result.shape and shapes.has_shape(x, shapes.shape(result)) and not shapes.can_reject(result):
        return x
    if x is operands[0]:
        return result
    # The first reshape may be the only node that makes a size static.
    merged = builder.add(node.op, x, operands[1])
    return merged if merged.shape == result.shape else result


def _reinterpreted(builder: GraphBuilder, x: Tensor, encoding: Encoding) -> Tensor:
    moves: list[Node] = []
    source = builder.producer(x)
    while source and isinstance(source.op, ops.Reshape | ops.Transpose) and len(moves) < _MAX_MOVES:
        moves.append(source)
        source = builder.producer(source.inputs[0])
    can_move = not (moves and encoding.quantization and not encoding.quantization.is_per_tensor)
    if source and isinstance(source.op, ops.Reinterpret) and can_move:
        x = builder.reinterpret(source.inputs[0], encoding)
        for move in reversed(moves):
            x = builder.add(move.op, x, *move.inputs[1:])
    return builder.reinterpret(x, encoding)
