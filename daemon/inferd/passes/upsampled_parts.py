"""A pointwise convolution of a concatenation takes an upsampled part before it is upsampled.

`conv(concat(upsample(a), b))` becomes `upsample(conv(a)) + conv(b)`, with the weights split between the two. Every
feature pyramid has this, and upsampling by two makes four pixels of each. It runs before activations are fused.
"""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import is_plain

_CHANNELS = 3
_MIN_ENLARGEMENT = 2


def convolve_before_upsampling(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Conv) and is_plain(node) and node.output.dtype is ElementType.FLOAT32):
        return None
    builder = context.builder
    _, weights, *bias = operands
    concat = context.sole_producer(node, operands, 0)
    if node.op.row_rank(weights.shape) != 1 or not weights.is_constant or not concat:
        return None
    old = context.graph.producers[node.inputs[0]]
    if concat.op != ops.Concat(_CHANNELS) or len(concat.inputs) != 2 or not is_plain(concat):
        return None
    first, second = (context.shapes.shape(x)[:_CHANNELS] for x in concat.inputs)
    if first != second:  # The concatenation may reject a request that the sum would take.
        return None
    for at in range(2):
        resize = context.sole_producer(old, concat.inputs, at)
        other = concat.inputs[1 - at]
        first_channels = concat.inputs[0].shape[_CHANNELS]
        if not (resize and _enlarges(resize) and first_channels and other.shape[_CHANNELS] and not other.is_constant):
            continue
        parts = [Tensor.constant(part.copy()) for part in np.split(weights.value, [first_channels], _CHANNELS)]
        small = builder.add(node.op, resize.inputs[0], parts[at])
        large = builder.add(resize.op, small, *resize.inputs[1:])
        return builder.binary(ops.BinaryFunction.ADD, builder.add(node.op, other, parts[1 - at], *bias), large)
    return None


def _enlarges(node: Node) -> bool:
    """Free sizes are taken to grow, as they do in a pyramid."""
    if not (isinstance(node.op, ops.Resize) and is_plain(node)):
        return False
    before, after = (math.prod(size or 0 for size in x.shape[1:3]) for x in (node.inputs[0], node.output))
    return after >= _MIN_ENLARGEMENT * before
