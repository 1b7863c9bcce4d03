"""Recognises `softmax(scale * queries @ keys.T + mask) @ values`, where nothing else reads the scores.

The last product may be written transposed, as `values.T @ softmax(...).T`, which is how a YOLO has it.
"""

from collections.abc import Callable, Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain


def recognize_attention(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Matmul) and is_plain(node)):
        return None
    builder = context.builder
    swap = context.sole_producer(node, operands, 1)
    if swap and swap.op == _swap_of(swap.output) and operands[0].rank > 1:
        old = context.graph.producers[node.inputs[1]]
        softmax = context.sole_producer(old, swap.inputs, 0) if old.op == swap.op else None
        if result := _attention(context, softmax, lambda: builder.add(_swap_of(operands[0]), operands[0])):
            return builder.add(_swap_of(result), result)
    return _attention(context, context.sole_producer(node, operands, 0), lambda: operands[1])


def _swap_of(x: Tensor) -> ops.Transpose:
    """The transpose of the last two axes."""
    return ops.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _attention(context: Context, softmax: Node | None, values: Callable[[], Tensor]) -> Tensor | None:
    builder = context.builder
    match = Matcher(context.builder)
    if not (softmax and isinstance(softmax.op, ops.Softmax) and is_plain(softmax)):
        return None
    logits, *own_mask = softmax.inputs
    if softmax.op.axis != softmax.output.rank - 1:
        return None
    sums = () if own_mask else match.commuted_operands(logits, "add")
    for scaled, *mask in (softmax.inputs, *sums):
        scale, scores = match.unscaled(scaled)
        product = match.operands(scores, "matmul")
        if product and all(context.graph.use_counts.get(x, 1) == 1 for x in (logits, scaled, scores)):
            query_scale, queries = match.unscaled(product[0])
            key_scale, transposed = match.unscaled(product[1])
            keys = builder.add(_swap_of(transposed), transposed)
            op = ops.Attention(
                scale * query_scale * key_scale,
                softmax.op.zero_empty_rows,
                softmax.op.empty_rows,
                softmax.op.mask_replaces,
            )
            return builder.add(op, queries, keys, values(), *mask)
    return None
