"""Rotary embeddings, and grouped attention with a cache, of `com.microsoft`."""

import math
from collections.abc import Sequence

from inferd.formats.composites.arranging import iota, pad_axis, split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.heads import (
    as_features,
    as_heads,
    head_count,
    masked,
    mixed_values,
    penalty,
    refuse_if_set,
    scaled_scores,
    size_of,
)
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_BEFORE_SOFTMAX, _AFTER_SOFTMAX = 1, 2


def _features(x: Expr, start: Size, stop: Size) -> Expr:
    return Expr(x.builder, x.builder.slice(x.tensor, 3, start, stop))


def _rotated(x: Expr, positions: Expr, tables: Sequence[Tensor], is_interleaved: bool) -> Expr:
    """Heads, by the cosines and sines at [batch, tokens] positions. What the tables do not reach stays as it is."""
    builder, lookup = x.builder, ops.Gather(0, wrap_negative=False)
    require(all(table.rank == 2 for table in tables), "the cosines and sines must have rank 2")
    cos, sin = (Expr(builder, table).add(lookup, positions).unsqueeze(1) for table in tables)
    *outer, width = builder.sizes(x.tensor)
    half = size_of(cos, 3)
    turned = builder.product([2, half])
    # The two numbers of each pair get an axis of their own.
    axis, shape = (4, [*outer, half, 2]) if is_interleaved else (3, [*outer, 2, half])
    first, second = (_features(x, 0, turned).reshape(shape).take(axis, part) for part in (0, 1))
    pairs = stack(builder, [(first * cos - second * sin).tensor, (second * cos + first * sin).tensor], axis)
    result = Expr(builder, pairs).reshape([*outer, turned])
    return (
        result
        if turned == width
        else result.add(ops.Concat(3), _features(x, turned, TO_THE_END)).reshape([*outer, width])
    )


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call) -> Expr:
    builder, x, positions = call.builder, call.expr(0), call.expr(1)
    refuse_if_set(call, "is_packed_batching")
    if call.real("scale", 1.0) != 1:
        raise UnsupportedError("attribute scale")
    tables, count, turned = (
        [call.input(2), call.input(3)],
        call.integer("num_heads", 0),
        call.integer("rotary_embedding_dim", 0),
    )
    require(min(count, turned) >= 0, "num_heads and rotary_embedding_dim must not be negative")
    width = Expr(builder, builder.size(tables[0], -1)) * 2
    heads = x if x.tensor.rank == 4 else as_heads(x, count or (Expr(builder, size_of(x, -1)) // width).size)
    half = (Expr(builder, turned or size_of(heads, 3)) // 2).size
    tables = [builder.reshape(builder.slice(table, 1, 0, half), [builder.size(table, 0), half]) for table in tables]
    if positions.tensor.rank < 2:  # that of the first token
        positions = positions.reshape([]).to(ElementType.INT64) + iota(builder, size_of(heads, 2), 1, 2)
    result = _rotated(heads, positions, tables, call.flag("interleaved"))
    return result if x.tensor.rank == 4 else as_features(result)


def _appended(past: Expr | None, new: Expr, starts: Expr, length: Size) -> Expr:
    """A cache of that length: each entry's past up to its start, then the new tokens, then zeros."""
    builder, (batch, heads, tokens, width) = new.builder, new.builder.sizes(new.tensor)
    both = new if past is None else past.add(ops.Concat(2), new)
    stored, at = Expr(builder, size_of(both, 2)), iota(builder, length, 2, 3)
    starts = starts.checked((starts >= 0) & (starts <= stored - tokens), "seqlens_k does not fit the past").unsqueeze(2)
    rows = at.where(at < starts, at - starts + stored - tokens)
    rows += (iota(builder, batch, 0, 3) * heads + iota(builder, heads, 1, 3)) * stored
    table = pad_axis(builder, both.reshape([builder.product([batch, heads, stored.size]), width]).tensor, 0, 0, 1)
    return Expr(builder, table).take(0, rows.where(at < starts + tokens, -1))


def _repeated(x: Expr, copies: int) -> Expr:
    batch, heads, *rest = x.builder.sizes(x.tensor)
    if copies == 1:
        return x
    spread = x.builder.broadcast(x.unsqueeze(2).tensor, [batch, heads, copies, *rest])
    return Expr(x.builder, spread).reshape([batch, x.builder.product([heads, copies]), *rest])


def _grouped_heads(call: Call, count: int, groups: int) -> list[Expr]:
    query = call.expr(0)
    if call.optional(1):
        return [as_heads(query, count), *(as_heads(call.expr(at), groups) for at in (1, 2))]
    packed = as_heads(query, count + 2 * groups).tensor
    return [Expr(call.builder, part) for part in split(call.builder, packed, 1, [count, groups, groups])]


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(call: Call) -> Results:
    builder, count, groups = call.builder, head_count(call, "num_heads"), head_count(call, "kv_num_heads")
    require(count % groups == 0, "num_heads must be a multiple of kv_num_heads")
    refuse_if_set(call, "sliding_window_cache")
    if call.integer("smooth_softmax", 0) > 0 or {call.text(f"{x}_quant_type", "NONE") for x in "kv"} != {"NONE"}:
        raise UnsupportedError("smooth_softmax, or a quantised cache")
    query, key, value = _grouped_heads(call, count, groups)
    batch, _, tokens, _ = builder.sizes(query.tensor)
    key = key.reshape([batch, groups, tokens, size_of(query, 3)])
    total = call.expr(6).reshape([]).to(ElementType.INT64)
    ends = call.expr(5).reshape([batch, 1]).to(ElementType.INT64) + 1
    ends = ends.checked((ends > 0) & (ends <= total), "seqlens_k does not fit total_sequence_length")
    # A first prompt is padded at its end, and has no past.
    starts = (ends - tokens).where(total.not_equal(tokens), 0)
    places, is_interleaved = starts + iota(builder, tokens, 1, 2), call.flag("rotary_interleaved")
    tables = [*filter(None, map(call.optional, (7, 8)))]
    if call.flag("do_rotary"):
        require(len(tables) == 2, "it needs cosines and sines")
        positions = places
        if call.optional(9):  # of a first prompt, only the first counts
            given = call.expr(9).to(ElementType.INT64)
            positions = given.where(total.not_equal(tokens), given.reshape([-1]).take(0, 0) + places)
        query, key = (_rotated(x, positions, tables, is_interleaved) for x in (query, key))
    past = [call.expr(position) if call.optional(3) else None for position in (3, 4)]
    length = (total if past[0] is None else total.maximum(size_of(past[0], 2))).size
    present = [_appended(old, new, starts, length) for old, new in zip(past, (key, value), strict=True)]
    key, value = (_repeated(x, count // groups) for x in present)

    scores, at, latest = scaled_scores(call, query, key), iota(builder, length), places.unsqueeze(1, 3)
    if cap := call.real("softcap", 0.0):
        scores = (scores / cap).apply(UnaryFunction.TANH) * cap
    is_allowed = at < ends.unsqueeze(2, 3)
    if call.flag("causal", True):
        is_allowed &= at <= latest
    if (window := call.integer("local_window_size", -1)) >= 0:
        is_allowed &= at > latest.minimum(ends.unsqueeze(2, 3) - 1) - window
    terms = [penalty(is_allowed, -math.inf, query)]
    if bias := call.optional(10):
        terms.append(
            Expr(builder, pad_axis(builder, bias, -1, 0, (Expr(builder, length) - builder.size(bias, -1)).size))
        )
    scores = masked(scores, terms)
    return mixed_values(scores, value), *present, _shown_scores(call, scores, is_allowed, total.size)


def _shown_scores(call: Call, scores: Expr, is_allowed: Expr, keys: Size) -> Tensor | None:
    """The scores before the softmax or after it, as `qk_output` says. They are 0 where a key is masked."""
    stage = call.integer("qk_output", 0)
    require(stage in (0, _BEFORE_SOFTMAX, _AFTER_SOFTMAX), "qk_output must be 0, 1 or 2")
    if not (stage and call.wants(3)):
        return None
    shown = scores.where(is_allowed, 0) if stage == _BEFORE_SOFTMAX else scores.add(ops.Softmax(3))
    return call.builder.slice(shown.tensor, 3, 0, keys)
