"""The second half of turning QDQ patterns into quantised operations: operations round their own results.

A quantisation to 8 bits moves up through reshapes, transposes and concatenations, and then
1. joins a dequantisation, with which it cancels if both have the same parameters, or
2. becomes the encoding of the arithmetic that makes its input.
"""

from collections.abc import Sequence

from inferd.graph import ElementType, Encoding, Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.dequantized_operands import ARITHMETIC, is_8_bit

_MAX_MOVES = 4


def absorb_quantization(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if isinstance(node.op, ops.Convert) and is_8_bit(node.output) and operands[0].dtype is ElementType.FLOAT32:
        return _quantized(context, node.inputs[0], operands[0], node.output.encoding, _MAX_MOVES)
    return None


def _quantized(context: Context, old: Tensor, new: Tensor, encoding: Encoding, moves_left: int) -> Tensor:
    builder = context.builder
    node = context.builder.producer(new)
    original = context.graph.producers.get(old)
    if node and isinstance(node.op, ops.Convert) and is_8_bit(node.inputs[0]):
        return builder.convert(node.inputs[0], encoding)
    if node and original and context.graph.use_counts[old] == 1:
        if isinstance(node.op, ARITHMETIC):
            return builder.add(node.op, *node.inputs, encoding=encoding)
        if moves_left and isinstance(node.op, ops.Reshape | ops.Transpose | ops.Concat):
            count = len(node.inputs) if isinstance(node.op, ops.Concat) else 1
            pairs = zip(original.inputs[:count], node.inputs[:count], strict=True)
            moved = [_quantized(context, *pair, encoding, moves_left - 1) for pair in pairs]
            return builder.add(node.op, *moved, *node.inputs[count:])
    return builder.convert(new, encoding)
