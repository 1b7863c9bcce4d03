"""Recognises `softmax(scale * queries @ keys.T + mask) @ values`, where nothing else reads the scores."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain


def recognize_attention(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Matmul) and is_plain(node)):
        return None
    builder = context.builder
    match = Matcher(context.builder)
    softmax = context.sole_producer(node, operands, 0)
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
            last = transposed.rank - 1
            keys = builder.transpose(transposed, (*range(last - 1), last, last - 1))
            op = ops.Attention(
                scale * query_scale * key_scale,
                softmax.op.zero_empty_rows,
                softmax.op.empty_rows,
                softmax.op.mask_replaces,
            )
            return builder.add(op, queries, keys, operands[1], *mask)
    return None
