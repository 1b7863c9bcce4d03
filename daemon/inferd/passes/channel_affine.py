"""Folds arithmetic with a per-channel constant into the float32 layer before it: batch norm, and bias."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.passes.context import Context

_ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}


def fuse_channel_affine(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    op = node.op
    if not isinstance(op, ops.Binary) or op.label not in _ARITHMETIC:
        return None
    position = int(operands[0].is_constant)
    scales_weights = op.label in ("multiply", "divide")
    layer, reshaped = context.layer_before(node, operands, position)
    term = operands[1 - position]
    if not (layer and isinstance(layer.op, ops.Weighted) and layer.op.activation == ops.UNBOUNDED):
        return None
    x, weights, *bias = layer.inputs
    shape = operands[position].shape
    channels = weights.shape[0]
    if not (
        (position == 0 or op.label in ("add", "multiply"))
        and all(tensor.is_constant for tensor in (weights, *bias, term))
        and layer.output.dtype is node.output.dtype is ElementType.FLOAT32
        and (weights.dtype is ElementType.FLOAT32 or not scales_weights)
        and term.rank <= len(shape)
        and (term.value.size == 1 or term.value.size == term.shape[-1] == shape[-1] == channels)
    ):
        return None
    combine = _ARITHMETIC[op.label]
    per_channel = np.broadcast_to(term.real_value().ravel(), weights.fixed_shape[:1])
    with np.errstate(all="ignore"):
        old_bias = bias[0].real_value().astype(np.float32) if bias else np.float32(0)
        new_bias = combine(old_bias, per_channel)
        if scales_weights:
            weights = Tensor.constant(combine(weights.value.T, per_channel).T)
    if not np.isfinite(new_bias).all() or (scales_weights and not np.isfinite(weights.value).all()):
        return None
    fused = replace(layer.op, activation=op.activation)
    return reshaped(context.builder.add(fused, x, weights, Tensor.constant(new_bias)))
