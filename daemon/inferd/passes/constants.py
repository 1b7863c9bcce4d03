"""Computes a node of constants once, unless the result would make the model much larger than it is."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor
from inferd.graph.shapes import min_element_count
from inferd.passes.context import Context

_ALWAYS_FOLDED_ELEMENTS = 2**18


def fold_constants(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if len(node.outputs) > 1 or not (node.op.is_pure and all(x.is_constant for x in operands)):
        return None
    result_size = min_element_count(node.op.infer(*operands).shape)
    operands_size = sum(operand.value.size for operand in operands)
    if result_size > max(_ALWAYS_FOLDED_ELEMENTS, operands_size):
        return None
    (result,) = context.evaluate(Node(node.op, tuple(operands), node.outputs))
    return Tensor.constant(result, node.output.quantization)
