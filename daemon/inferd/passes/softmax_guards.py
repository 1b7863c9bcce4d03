"""Fuses the `Where` nodes around a softmax into it, so that they split no driver's partition. No answer changes.

1. A guard for rows that are all masked becomes a softmax that gives zeros for them. PyTorch's guard tests the scores,
   the one in ONNX's `Attention` the mask, and exporters' `isnan(softmax(x))` the result. The softmax keeps that test.
2. `where(condition, fill, scores)` before a softmax becomes its mask, which takes the place of those scores.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.graph.builder import scalar
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, scalar_value


def recognize_softmax_guards(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Where | ops.Softmax) and is_plain(node)):
        return None
    if isinstance(node.op, ops.Softmax):
        return _with_mask(context, node.op, operands)
    return _with_guard(context, *operands)


def _with_mask(context: Context, op: ops.Softmax, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    match = Matcher(context.builder)
    masked = operands[0]
    if len(operands) > 1 or masked.dtype is not ElementType.FLOAT32 or op.axis != masked.rank - 1:
        return None
    if not (selection := match.operands(masked, "where")):
        return None
    condition, *choices = selection
    for side in (0, 1):
        fill = scalar_value(choices[side])
        scores = choices[1 - side]
        if fill is not None and fill <= -1 and match.node(match.unscaled(scores)[1], "matmul"):
            choices[1 - side] = scalar(0, masked.dtype)
            probabilities = builder.add(
                replace(op, mask_replaces=True), scores, builder.add(ops.Where(), condition, *choices)
            )
            context.memo[probabilities] = masked
            return probabilities
    return None


def _with_guard(context: Context, condition: Tensor, zeros: Tensor, probabilities: Tensor) -> Tensor | None:
    match = Matcher(context.builder)
    softmax = match.node(probabilities, "softmax")
    if not (softmax and isinstance(softmax.op, ops.Softmax) and _is_zeros_like(context, zeros, probabilities)):
        return None
    if condition.rank > probabilities.rank or softmax.op.zero_empty_rows:
        return None
    op = softmax.op

    def guarded(test: ops.EmptyRows, *operands: Tensor) -> Tensor:
        return context.builder.add(replace(op, zero_empty_rows=True, empty_rows=test), *operands)

    if match.operands(condition, "not_equal") == (probabilities, probabilities):
        return guarded(ops.EmptyRows.BY_RESULT, *softmax.inputs)
    scores = context.memo.get(probabilities, softmax.inputs[0])  # as the guard knows them
    if _tests_rows(match, condition, scores, op):
        return guarded(ops.EmptyRows.BY_SCORES, *softmax.inputs)
    for unmasked, mask in match.commuted_operands(scores, "add"):
        if _tests_mask(match, condition, mask, op, scores):
            return guarded(ops.EmptyRows.BY_MASK, unmasked, mask)
    return None


def _is_zeros_like(context: Context, zeros: Tensor, probabilities: Tensor) -> bool:
    source, *_ = Matcher(context.builder).operands(zeros, "broadcast") or (zeros,)
    return source.is_constant and not source.value.any() and context.shapes.covers(probabilities, zeros)


def _tests_rows(match: Matcher, condition: Tensor, scores: Tensor, softmax: ops.Softmax) -> bool:
    for has_any in match.operands(condition, "not"):
        reduction = match.node(has_any, "reduce_max")
        if reduction and reduction.op == ops.Reduce(ops.Reduction.MAX, (softmax.axis,), keep_dims=True):
            for is_masked in match.operands(reduction.inputs[0], "not"):
                pairs = match.commuted_operands(is_masked, "equal")
                return any(x is scores and scalar_value(bound) == -math.inf for x, bound in pairs)
    return False


def _tests_mask(match: Matcher, condition: Tensor, mask: Tensor, softmax: ops.Softmax, scores: Tensor) -> bool:
    if not mask.rank or softmax.axis != scores.rank - 1:
        return False
    if condition.is_constant and mask.is_constant:
        return np.array_equal(condition.value, (mask.value == -math.inf).all(-1, keepdims=True))
    largest = ops.Reduce(ops.Reduction.MAX, (mask.rank - 1,), keep_dims=True)
    pairs = match.commuted_operands(condition, "equal")
    tested = (match.node(x, "reduce_max") for x, bound in pairs if scalar_value(bound) == -math.inf)
    return any(node and node.op == largest and node.inputs == (mask,) for node in tested)
