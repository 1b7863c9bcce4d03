"""Drops the rounding of whole numbers. Readers leave it so that earlier passes see that a conversion loses nothing."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor
from inferd.passes.context import Context


def drop_redundant_rounding(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    is_plain_rounding = node.op.label == "round" and node.output.encoding == operands[0].encoding
    return operands[0] if is_plain_rounding and node.inputs[0] in context.whole_ranges else None
