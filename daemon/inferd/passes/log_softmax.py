"""Recognises `s - log(sum(exp(s)))` with `s = x - max(x)`. In that form, the result for the maximum rounds to 0."""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain


def recognize_log_softmax(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if node.op.label != "subtract" or not is_plain(node):
        return None
    match = Matcher(context.builder)
    shifted, logarithm = operands
    x, largest = match.operands(shifted, "subtract") or (shifted, shifted)
    for total in match.operands(logarithm, "log"):
        top = match.node(largest, "reduce_max")
        summed = match.node(total, "reduce_sum")
        if not (top and summed and top.inputs == (x,) and match.operands(summed.inputs[0], "exp") == (shifted,)):
            return None
        for axis in range(x.rank):
            is_maximum = top.op == ops.Reduce(ops.Reduction.MAX, (axis,), keep_dims=True)
            is_sum = summed.op == ops.Reduce(ops.Reduction.SUM, (axis,), keep_dims=True)
            if is_maximum and is_sum:
                return context.builder.add(ops.LogSoftmax(axis), x)
    return None
