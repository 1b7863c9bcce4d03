"""Drops what changes nothing.

1. A reshape, broadcast, slice or padding to the shape that its input has, and a conversion to the encoding that it has.
2. Of two reshapes, transposes or reinterpretations in a row, the first.
3. The copy in a transpose that moves only axes of size 1: it becomes a reshape.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context


def drop_identities(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder, x = context.builder, operands[0]
    before = builder.producer(x)
    match node.op:
        case ops.Convert() if x.encoding == node.output.encoding:
            return x
        case ops.Reinterpret():
            source = before.inputs[0] if before and isinstance(before.op, ops.Reinterpret) else x
            return builder.reinterpret(source, node.output.encoding)
        case ops.Reshape() | ops.Broadcast() | ops.Slice() | ops.Pad() if x.is_fixed:
            (result,) = builder.carry_over(node, operands)
            if isinstance(node.op, ops.Reshape) and before and isinstance(before.op, ops.Reshape):
                x = before.inputs[0] if before.inputs[0].is_fixed else x
            if result.shape == x.shape and not (isinstance(node.op, ops.Slice) and min(node.op.steps, default=1) < 0):
                return x if all(operand.is_constant for operand in operands[1:]) else result
            return result if x is operands[0] else builder.add(node.op, x, *operands[1:])
        case ops.Transpose(permutation):
            if before and isinstance(before.op, ops.Transpose):
                x, permutation = before.inputs[0], tuple(before.op.permutation[axis] for axis in permutation)
            moved = [axis for axis in permutation if x.shape[axis] != 1]
            if x.is_fixed and moved == sorted(moved):
                return builder.reshape(x, [x.fixed_shape[axis] for axis in permutation])
            return builder.transpose(x, permutation)
    return None
