"""A clamp becomes the activation of the operation before it, where both store their results in the same way."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context


def fuse_activations(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not isinstance(node.op, ops.Clamp):
        return None
    before, reshaped = context.layer_before(node, operands, 0)
    if not (before and isinstance(before.op, ops.Activated) and before.output.encoding == node.output.encoding):
        return None
    low, high = np.clip(before.op.activation, *node.op.bounds).tolist()
    fused = replace(before.op, activation=(low, high))
    return reshaped(context.builder.add(fused, *before.inputs, encoding=node.output.encoding))
