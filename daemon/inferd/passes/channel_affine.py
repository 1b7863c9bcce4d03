"""Folds a product or sum with one constant a channel into the float32 layer before it: batch norm, and bias."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Encoding, Node, Tensor, ops
from inferd.graph.ops import BinaryFunction
from inferd.passes.context import Context


def fuse_channel_affine(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    op = node.op
    if not isinstance(op, ops.Binary) or op.function not in (BinaryFunction.ADD, BinaryFunction.MULTIPLY):
        return None
    position = int(operands[0].is_constant)
    layer, term = context.sole_producer(node, operands, position), operands[1 - position]
    if not (layer and isinstance(layer.op, ops.Weighted) and layer.op.activation == ops.UNBOUNDED):
        return None
    x, weights, *bias = layer.inputs
    constants = (weights, *bias, term)
    if not (
        all(tensor.is_constant for tensor in constants)
        and all(tensor.encoding == Encoding(ElementType.FLOAT32) for tensor in (*constants, layer.output, node.output))
        and term.rank <= layer.output.rank
        and term.value.size in {1, weights.shape[0]} & {term.shape[-1] if term.rank else 1}
        and np.isfinite(term.value).all()
    ):
        return None
    per_channel = np.broadcast_to(term.value.ravel(), weights.fixed_shape[:1])
    new_bias = bias[0].value if bias else np.zeros_like(per_channel)
    if op.function is BinaryFunction.ADD:
        new_bias = new_bias + per_channel
    else:
        new_bias = new_bias * per_channel
        weights = Tensor.constant((weights.value.T * per_channel).T)
    return context.builder.add(replace(layer.op, activation=op.activation), x, weights, Tensor.constant(new_bias))
