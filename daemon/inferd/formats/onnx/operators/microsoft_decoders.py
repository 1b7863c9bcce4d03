"""`GroupQueryAttention` of `com.microsoft`: rotary embedding, a cache, and attention over it.

Its integers follow only from the node's lengths and from sizes, so all layers of a model come to share them.
"""

import math
from collections.abc import Sequence

from inferd.formats.composites.arranging import full, iota, pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.heads import (
    additive_mask,
    as_features,
    as_heads,
    head_count,
    masked,
    refuse_if_set,
    scaled_scores,
    size_of,
    weighted_values,
)
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.rotary import angles_at, rotated
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_BEFORE_SOFTMAX = 1
_AFTER_SOFTMAX = 2


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(node: OnnxNode) -> Results:
    builder = node.builder
    count = head_count(node, "num_heads")
    groups = head_count(node, "kv_num_heads")
    require(count % groups == 0, "num_heads must be a multiple of kv_num_heads")
    refuse_if_set(node, "sliding_window_cache")
    if node.integer("smooth_softmax", 0) > 0 or {node.text(f"{x}_quant_type", "NONE") for x in "kv"} != {"NONE"}:
        raise UnsupportedError("smooth_softmax, or a quantised cache")
    query, key, value = _grouped_heads(node, count, groups)
    batch, _, tokens, _ = builder.sizes(query.tensor)
    key = key.reshape([batch, groups, tokens, size_of(query, 3)])

    total = node.expr(6).reshape([]).to(ElementType.INT64)
    ends = node.expr(5).reshape([batch, 1]).to(ElementType.INT64) + 1
    ends = ends.checked(ends.minimum(total).maximum(1).equal(ends), "seqlens_k does not fit total_sequence_length")
    # A first prompt is padded at its end, and has no past.
    has_past = total.not_equal(tokens)
    starts = (ends - tokens).where(has_past, 0)
    places = starts + iota(builder, tokens, 1, 2)

    query, key = _with_positions(node, [query, key], places, has_past)
    present = [_updated_cache(node, *pair, starts.reshape([batch]), total) for pair in ((3, key), (4, value))]
    span = _span(node, places, ends)
    stage = node.integer("qk_output", 0)
    require(stage in (0, _BEFORE_SOFTMAX, _AFTER_SOFTMAX), "qk_output must be 0, 1 or 2")
    stage *= node.is_output_used(3)
    if not (node.real("softcap", 0.0) or node.optional(10) or stage):
        return as_features(_attended(node, query, present, span)), *present
    key, value = (_repeated(x, count // groups) for x in present)
    scores, is_allowed = _masked_scores(node, query, key, span)
    return weighted_values(scores, value), *present, _shown_scores(stage, scores, is_allowed, total.size)


def _grouped_heads(node: OnnxNode, count: int, groups: int) -> list[Expr]:
    builder = node.builder
    query = node.expr(0)
    if node.optional(1):
        return [as_heads(query, count), *(as_heads(node.expr(at), groups) for at in (1, 2))]
    packed = as_heads(query, count + 2 * groups).tensor
    bounds = (0, count), (count, count + groups), (count + groups, count + 2 * groups)
    return [Expr(builder, builder.slice(packed, 1, *pair)) for pair in bounds]


def _with_positions(node: OnnxNode, heads: Sequence[Expr], places: Expr, has_past: Expr) -> Sequence[Expr]:
    tables = [*filter(None, map(node.optional, (7, 8)))]
    is_interleaved = node.flag("rotary_interleaved")
    if not node.flag("do_rotary"):
        return heads
    require(len(tables) == 2, "it needs cosines and sines")
    if node.optional(9):  # of a first prompt, only the first counts
        given = node.expr(9).to(ElementType.INT64)
        places = given.where(has_past, given.reshape([-1]).take(0, 0) + places)
    angles = angles_at(places, tables)
    return [rotated(x, angles, is_interleaved) for x in heads]


def _updated_cache(node: OnnxNode, position: int, new: Expr, starts: Expr, total: Expr) -> Expr:
    """Adds the new tokens to a cache.

    A past that is longer than the total is a buffer of a fixed size, and keeps it.
    """
    builder = node.builder
    batch, heads, _, width = node.builder.sizes(new.tensor)
    past = node.input(position) if node.optional(3) else full(builder, [batch, heads, 0, width], 0, new.tensor.dtype)
    length = builder.pack([total.maximum(builder.size(past, 2)).size])
    return Expr(builder, past).add(ops.UpdateCache(), new, starts, length)


def _span(node: OnnxNode, places: Expr, ends: Expr) -> list[Expr]:
    """Returns where the keys that each query sees stop, and with a window also where they start."""
    causal_stops = (places + 1).minimum(ends)
    stops = causal_stops if node.flag("causal", True) else ends
    window = node.integer("local_window_size", -1)
    return [stops, causal_stops - window] if window >= 0 else [stops]


def _attended(node: OnnxNode, query: Expr, present: Sequence[Expr], span: Sequence[Expr]) -> Expr:
    scale = node.real("scale", 0.0)
    width = size_of(query, 3)
    if not scale and isinstance(width, Tensor):
        factor = Expr(node.builder, width).to(ElementType.FLOAT32).apply(UnaryFunction.RSQRT)
        query = query * factor.to(query.tensor.dtype)
        scale = 1.0
    elif not scale and isinstance(width, int):
        scale = max(width, 1) ** -0.5
    return query.add(ops.SpanAttention(scale), *present, *span)


def _repeated(x: Expr, copies: int) -> Expr:
    batch, heads, *rest = x.builder.sizes(x.tensor)
    if copies == 1:
        return x
    spread = x.builder.broadcast(x.unsqueeze(2).tensor, [batch, heads, copies, *rest])
    return Expr(x.builder, spread).reshape([batch, x.builder.product([heads, copies]), *rest])


def _masked_scores(node: OnnxNode, query: Expr, key: Expr, span: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Returns the scores with their soft cap, mask and bias, and which of them lie in the span."""
    builder = node.builder
    length = size_of(key, 2)
    scores = scaled_scores(node, query, key)
    at = iota(builder, length)
    if cap := node.real("softcap", 0.0):
        scores = (scores / cap).apply(UnaryFunction.TANH) * cap
    is_allowed = at < span[0].unsqueeze(1, 3)
    for starts in span[1:]:
        is_allowed &= at >= starts.unsqueeze(1, 3)
    terms = [additive_mask(is_allowed, -math.inf, query)]
    if bias := node.optional(10):
        missing = Expr(builder, length) - builder.size(bias, -1)
        terms.append(Expr(builder, pad_axis(builder, bias, -1, 0, missing.size)))
    return masked(scores, terms), is_allowed


def _shown_scores(stage: int, scores: Expr, is_allowed: Expr, keys: Size) -> Tensor | None:
    """Returns the scores before the softmax or after it, as `qk_output` says. They are 0 where a key is masked."""
    if not stage:
        return None
    shown = scores.where(is_allowed, 0) if stage == _BEFORE_SOFTMAX else scores.add(ops.Softmax(3))
    return scores.builder.slice(shown.tensor, 3, 0, keys)
