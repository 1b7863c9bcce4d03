"""Lets attention share heads of keys and values, where the model repeats each of them for it.

1. Neighbouring copies are a broadcast along a new axis, and a reshape that merges it into the heads.
2. They may also be a gather at constant indices, and either may come before a transpose.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import Node, Tensor, ops, sizes
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain


def recognize_shared_heads(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Attention) and is_plain(node) and min(x.rank for x in operands[1:3]) > 2):
        return None
    keys, values = (_unrepeated(context, x, x.rank - 3, x.rank - 2) for x in operands[1:3])
    if not (keys and values and keys[1] == values[1]):
        return None
    op = replace(node.op, group_size=node.op.group_size * keys[1])
    return context.builder.add(op, operands[0], keys[0], values[0], *operands[3:])


def _unrepeated(context: Context, x: Tensor, axis: int, token_axis: int) -> tuple[Tensor, int] | None:
    """Undoes a repetition of heads along `axis`. Returns the tensor with each head once, and the number of copies."""
    node = Matcher(context.builder).node(x, "transpose", "reshape", "gather")
    if not (node and x.shape[axis]):
        return None
    if isinstance(node.op, ops.Transpose):
        found = _unrepeated(context, node.inputs[0], node.op.permutation[axis], node.op.permutation[token_axis])
        return found and (context.builder.add(node.op, found[0]), found[1])
    if isinstance(node.op, ops.Gather):
        return _ungathered(node.inputs[0], node.inputs[1], axis) if node.op.axis == axis else None
    return _unmerged(context, x, node.inputs[0], axis, token_axis)


def _ungathered(source: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, int] | None:
    if not (indices.is_constant and (heads := source.shape[axis])):
        return None
    copies = indices.value.size // heads
    return (source, copies) if copies > 1 and np.array_equal(indices.value, np.arange(heads).repeat(copies)) else None


def _unmerged(context: Context, x: Tensor, spread: Tensor, axis: int, token_axis: int) -> tuple[Tensor, int] | None:
    shapes = context.shapes
    match = Matcher(context.builder)
    broadcast = match.operands(spread, "broadcast")
    if not broadcast or broadcast[0].rank != spread.rank:
        return None
    source = broadcast[0]
    shape = list(shapes.shape(x))
    wide = shapes.shape(spread)
    grown = [at for at, size in enumerate(shapes.shape(source)) if size != wide[at]]
    if len(grown) != 1 or source.shape[grown[0]] != 1:
        return None
    copies = spread.shape[grown[0]]
    heads = x.shape[axis] or 0
    # The copies must be the fastest part of the heads' index.
    if not copies or heads % copies or sizes.product(wide[: grown[0] + 1]) != sizes.product(shape[: axis + 1]):
        return None
    shape[axis] = heads // copies
    for earlier in match.operands(source, "reshape")[:1]:
        # The number of tokens follows from the others, though ONNX's rule for a size of 0 hides that.
        others = (at for at in range(x.rank) if at != token_axis)
        if earlier.rank != x.rank or not earlier.shape[axis]:
            continue
        if all(shapes.shape(earlier)[at] == shape[at] for at in others):
            return earlier, copies
    return context.builder.reshape(source, [*map(shapes.size, shape)]), copies
