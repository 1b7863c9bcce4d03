"""The multi-head attention operators of `com.microsoft`."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.formats.composites.arranging import iota, pad_axis, split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.heads import (
    additive_mask,
    as_heads,
    head_count,
    masked,
    refuse_if_set,
    scaled_scores,
    size_of,
    weighted_values,
)
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.microsoft_quantized import dequantized_product
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def _unpadded_keys(mask: Expr, batch: Size, keys: Size) -> Expr:
    """Returns which keys are not padding.

    The mask has 0 for padding, or else lists where each entry's keys end, and perhaps after that where they start.
    """
    builder = mask.builder
    rank = mask.tensor.rank
    if rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - rank))
    if rank != 1:
        raise UnsupportedError(f"a mask of rank {rank}")
    count = Expr(builder, size_of(mask, 0))
    both = Expr(builder, batch) * 2
    missing = both - count
    missing = missing.checked(count.equal(batch) | count.equal(both), "a mask must have ends, or ends and starts")
    bounds = Expr(builder, pad_axis(builder, mask.tensor, 0, 0, missing.size)).to(ElementType.INT64)
    ends, starts = (bounds.reshape([2, batch, 1, 1, 1]).take(0, row) for row in (0, 1))
    return (iota(builder, keys) >= starts) & (iota(builder, keys) < ends)


def _attend(
    node: OnnxNode, heads: Sequence[Expr], past: Sequence[Expr], mask: Tensor | None, bias: Tensor | None
) -> tuple[Expr, Expr, Expr, Expr]:
    """Attends with query, key and value heads, and perhaps the past of the last two.

    Returns the result, the present keys and values, and the scores.
    """
    builder = node.builder
    query, key, value = heads
    terms = [Expr(builder, bias)] if bias else []
    masked_value = node.real("mask_filter_value", -10000.0)
    if past:
        key, value = (old.add(ops.Concat(2), new) for old, new in zip(past, (key, value), strict=True))
    if mask:
        is_unpadded = _unpadded_keys(Expr(builder, mask), size_of(query, 0), size_of(key, 2))
        terms.append(additive_mask(is_unpadded, masked_value, query))
    if node.flag("unidirectional"):
        rows = iota(builder, size_of(query, 2), 0, 2)
        is_past = iota(builder, size_of(key, 2)) <= rows + (size_of(past[0], 2) if past else 0)
        # In ONNX Runtime the last query sees every key, also where there are more keys than queries.
        terms.append(additive_mask(is_past | (rows + 1).equal(size_of(query, 2)), -math.inf, query))
    scores = masked(scaled_scores(node, query, key), terms)
    return weighted_values(scores, value), key, value, scores


def _thirds(node: OnnxNode, x: Expr, widths: Sequence[Size]) -> list[Expr]:
    return [Expr(node.builder, part) for part in split(node.builder, x.tensor, -1, widths)]


def _self_attention(
    node: OnnxNode, merged: Expr, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> Results:
    refuse_if_set(node, "do_rotary", "past_present_share_buffer")
    widths: Sequence[Size] = node.integers("qkv_hidden_sizes", ())
    if not widths:
        widths = [(Expr(node.builder, size_of(merged, -1)) // 3).size] * 3
    require(len(widths) == 3 and not (past and past.rank != 5), "qkv_hidden_sizes or the past has the wrong shape")
    heads = [as_heads(part, head_count(node, "num_heads")) for part in _thirds(node, merged, widths)]
    past_heads = [Expr(node.builder, past).take(0, row) for row in (0, 1)] if past else []
    result, *present, _ = _attend(node, heads, past_heads, mask, bias)
    return result, stack(node.builder, [part.tensor for part in present], 0) if node.is_output_used(1) else None


@operator("com.microsoft.Attention")
def attention(node: OnnxNode) -> Results:
    merged = node.expr(0).add(ops.Matmul(), node.input(1))
    bias = node.optional(2)
    return _self_attention(node, merged + bias if bias else merged, *map(node.optional, (3, 4, 5)))


@operator("com.microsoft.QAttention")
def quantized_attention(node: OnnxNode) -> Results:
    centred = QuantParams.from_zero_point(node, 6).dequantize_to_float(node.input(0))
    weights = QuantParams(node.builder, node.input(4), node.optional(7), axis=1)
    merged = dequantized_product(node, centred, node.builder.reshape(node.input(3), []), weights, node.input(2))
    return _self_attention(node, merged, node.optional(5), node.optional(8), None)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> Results:
    builder = node.builder
    count = head_count(node, "num_heads")
    if not (node.optional(1) and node.optional(2)):
        raise UnsupportedError("packed inputs")
    parts = [node.expr(position) for position in range(3)]
    if bias := node.optional(3):
        # Keys and values that are heads already have had their bias.
        widths = [size_of(x, 2) if x.tensor.rank == 3 else builder.product([count, size_of(x, 3)]) for x in parts]
        terms = _thirds(node, Expr(builder, bias), widths)
        parts = [x + term if x.tensor.rank == 3 else x for x, term in zip(parts, terms, strict=True)]
    heads = [x if at and x.tensor.rank == 4 else as_heads(x, count) for at, x in enumerate(parts)]
    past = [node.expr(position) for position in (6, 7)] if node.optional(6) else []
    *results, scores = _attend(node, heads, past, node.optional(4), node.optional(5))
    # Where a key lies in the future, ONNX Runtime shows the lowest finite score.
    return *results, scores.maximum(float(np.finfo(np.float32).min)) if node.is_output_used(3) else None
