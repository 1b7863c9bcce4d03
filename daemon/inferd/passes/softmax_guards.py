"""Takes the selections around a masked softmax into arithmetic, so that they cut no driver's step in two.

1. A guard for rows that are all masked becomes a softmax that gives zeros for them. PyTorch's tests the scores, the one
   in ONNX's `Attention` the mask, and exporters' `isnan(softmax(x))`; a NaN among the scores now stays one.
2. `where(mask, lowest, scores)` before a softmax becomes a sum, in which the scores are lost to rounding. One that is
   NaN or plus infinity is not lost, and makes its row NaN.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.graph.builder import scalar
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, number

#: In float32, adding anything under 1e22 to this changes nothing.
_ABSORBING = -1e30


def recognize_softmax_guards(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Where | ops.Softmax) and is_plain(node)):
        return None
    builder, match = context.builder, Matcher(context.builder)
    if isinstance(node.op, ops.Softmax):
        if not (masked := _as_sum(match, operands[0])):
            return None
        context.memo[masked] = operands[0]
        return builder.add(node.op, masked)
    condition, zeros, shares = operands
    softmax = match.node(shares, "softmax")
    if not (softmax and isinstance(softmax.op, ops.Softmax) and _is_zeros_like(match, zeros, softmax)):
        return None
    if condition.rank > shares.rank:
        return None
    scores = context.memo.get(softmax.inputs[0], softmax.inputs[0])  # as the guard knows them
    if (
        match.operands(condition, "not_equal") == (shares, shares)
        or _tests_rows(match, condition, scores, softmax.op)
        or any(_tests_mask(match, condition, mask, softmax.op, scores) for _, mask in match.either_way(scores, "add"))
    ):
        return builder.add(replace(softmax.op, zero_empty_rows=True), *softmax.inputs)
    return None


def _is_zeros_like(match: Matcher, zeros: Tensor, softmax: Node) -> bool:
    """With a free dimension, they are taken to have the result's size there, as `zeros_like` gives them."""
    source, *_ = match.operands(zeros, "broadcast") or (zeros,)
    fits = zeros.shape == softmax.output.shape or (number(zeros) == 0 and zeros.rank <= softmax.output.rank)
    return fits and source.is_constant and not source.value.any()


def _tests_rows(match: Matcher, condition: Tensor, scores: Tensor, softmax: ops.Softmax) -> bool:
    for has_any in match.operands(condition, "not"):
        reduction = match.node(has_any, "reduce_max")
        if reduction and reduction.op == ops.Reduce(ops.Reduction.MAX, (softmax.axis,), keep_dims=True):
            for is_masked in match.operands(reduction.inputs[0], "not"):
                pairs = match.either_way(is_masked, "equal")
                return any(x is scores and number(bound) == -math.inf for x, bound in pairs)
    return False


def _tests_mask(match: Matcher, condition: Tensor, mask: Tensor, softmax: ops.Softmax, scores: Tensor) -> bool:
    if not mask.rank or softmax.axis != scores.rank - 1:
        return False
    if condition.is_constant and mask.is_constant:
        return np.array_equal(condition.value, (mask.value == -math.inf).all(-1, keepdims=True))
    largest = ops.Reduce(ops.Reduction.MAX, (mask.rank - 1,), keep_dims=True)
    tested = (
        match.node(x, "reduce_max") for x, bound in match.either_way(condition, "equal") if number(bound) == -math.inf
    )
    return any(node and node.op == largest and node.inputs == (mask,) for node in tested)


def _as_sum(match: Matcher, masked: Tensor) -> Tensor | None:
    if masked.dtype is not ElementType.FLOAT32 or not (selection := match.operands(masked, "where")):
        return None
    condition, *choices = selection
    for side in (0, 1):
        fill, scores = number(choices[side]), choices[1 - side]
        if fill is not None and fill <= _ABSORBING and match.node(match.unscaled(scores)[1], "matmul"):
            choices[1 - side] = scalar(0, masked.dtype)
            mask = match.builder.add(ops.Where(), condition, *choices)
            return match.builder.binary(ops.BinaryFunction.ADD, scores, mask)
    return None
