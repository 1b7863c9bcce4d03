"""Drops arithmetic that changes nothing, also where its number is broadcast to a shape, as by `zeros_like`.

1. A function of a broadcast number becomes a broadcast of the result.
2. Arithmetic reads a broadcast number as the number, if the other operand has the result's shape.
3. A factor or a divisor of 1 goes. So does a term of 0, unless a later node could tell -0 from 0.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import is_plain, scalar_value

#: For each label, this has the neutral element, and the operand positions at which it changes nothing.
_NEUTRAL = {"add": (0, (0, 1)), "subtract": (0, (1,)), "multiply": (1, (0, 1)), "divide": (1, (1,))}


def drop_neutral_arithmetic(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Unary | ops.Binary) and is_plain(node)):
        return None
    builder = context.builder
    broadcasts = [_scalar_broadcast(context, x) for x in operands]
    if isinstance(node.op, ops.Unary):
        (broadcast,) = broadcasts
        return (
            builder.add(broadcast.op, builder.add(node.op, broadcast.inputs[0]), broadcast.inputs[1])
            if broadcast
            else None
        )
    for position, broadcast in enumerate(broadcasts):
        if broadcast and context.shapes.covers(operands[1 - position], broadcast.output):
            narrow = [broadcast.inputs[0] if at == position else x for at, x in enumerate(operands)]
            return _unchanged(context, node, narrow) or builder.add(node.op, *narrow)
    return _unchanged(context, node, operands)


def _scalar_broadcast(context: Context, x: Tensor) -> Node | None:
    """Returns the node that makes `x` by broadcasting a number, if there is one."""
    node = context.builder.producer(x)
    return node if node and isinstance(node.op, ops.Broadcast) and scalar_value(node.inputs[0]) is not None else None


def _unchanged(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    """Returns the operand that is also the result, if the other one is the neutral element."""
    neutral, positions = _NEUTRAL.get(node.op.label, (0, ()))
    for position in positions:
        other = operands[position]
        x = operands[1 - position]
        if scalar_value(other) == neutral and other.rank <= x.rank:
            is_exact = neutral == 1 or not x.dtype.is_float
            return x if is_exact or not context.shows_sign_of_zero(node.output) else None
    return None
