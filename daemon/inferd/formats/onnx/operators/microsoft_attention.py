"""The attention operators of `com.microsoft`. Heads are [batch, heads, tokens, width]."""

import math
from collections.abc import Sequence
from functools import reduce

from inferd.formats.composites.arranging import iota, pad_axis, split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import Grid
from inferd.formats.onnx.operators.microsoft_quantized import dequantized_product
from inferd.formats.onnx.table import Results, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def _refuse_if_set(call: Call, *names: str) -> None:
    for name in names:
        if call.integer(name, 0):
            raise UnsupportedError(f"attribute {name}")


def _count(call: Call, name: str) -> int:
    require(call.integer(name) > 0, f"{name} must be positive")
    return call.integer(name)


def _size(x: Expr, axis: int) -> Size:
    return x.builder.size(x.tensor, axis)


def _cut(x: Expr, axis: int, start: Size, stop: Size, step: int = 1) -> Expr:
    return Expr(x.builder, x.builder.slice(x.tensor, axis, start, stop, step))


def _as_heads(x: Expr, heads: Size) -> Expr:
    require(x.tensor.rank == 3, f"{x.tensor} is not [batch, tokens, features]")
    batch, tokens, features = x.builder.sizes(x.tensor)
    return x.reshape([batch, tokens, heads, (Expr(x.builder, features) // heads).size]).transpose(
        _SWAP_HEADS_AND_TOKENS
    )


def _as_features(x: Expr) -> Expr:
    batch, heads, tokens, width = x.builder.sizes(x.tensor)
    return x.transpose(_SWAP_HEADS_AND_TOKENS).reshape([batch, tokens, x.builder.product([heads, width])])


def _penalty(is_allowed: Expr, amount: float, like: Expr) -> Expr:
    return Expr(like.builder, scalar(0, like.tensor.dtype)).where(is_allowed, amount)


def _scores(call: Call, query: Expr, key: Expr) -> Expr:
    scores = query.add(ops.Matmul(), key.transpose((0, 1, 3, 2)))
    width = Expr(call.builder, _size(query, 3)).to(ElementType.FLOAT32)
    return scores * (call.real("scale", 0.0) or width.apply(UnaryFunction.RSQRT).to(scores.tensor.dtype))


def _masked(scores: Expr, terms: Sequence[Expr]) -> Expr:
    """The terms are summed first, since they are smaller than the scores."""
    return (scores + reduce(Expr.__add__, terms)).reshape(scores.builder.sizes(scores.tensor)) if terms else scores


def _mixed(scores: Expr, value: Expr) -> Expr:
    return _as_features(scores.add(ops.Softmax(3)).add(ops.Matmul(), value))


def _unpadded_keys(mask: Expr, batch: Size, keys: Size) -> Expr:
    """From 0 for padding, or from where the keys of each entry end, and perhaps after that where they start."""
    builder, rank = mask.builder, mask.tensor.rank
    if rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - rank))
    if rank != 1:
        raise UnsupportedError(f"a mask of rank {rank}")
    count, both = Expr(builder, _size(mask, 0)), Expr(builder, batch) * 2
    missing = (both - count).checked(
        count.equal(batch) | count.equal(both), "a mask must have ends, or ends and starts"
    )
    bounds = Expr(builder, pad_axis(builder, mask.tensor, 0, 0, missing.size)).to(ElementType.INT64)
    ends, starts = (bounds.reshape([2, batch, 1, 1, 1]).take(0, row) for row in (0, 1))
    return (iota(builder, keys) >= starts) & (iota(builder, keys) < ends)


def _attend(
    call: Call, heads: Sequence[Expr], past: Sequence[Expr], mask: Tensor | None, bias: Tensor | None
) -> tuple[Expr, Expr, Expr]:
    """From query, key and value, and perhaps the past of the last two: the result, and their present."""
    builder, (query, key, value) = call.builder, heads
    terms, masked_value = [Expr(builder, bias)] if bias else [], call.real("mask_filter_value", -10000.0)
    if past:
        key, value = (old.add(ops.Concat(2), new) for old, new in zip(past, (key, value), strict=True))
    if mask:
        terms.append(_penalty(_unpadded_keys(Expr(builder, mask), _size(query, 0), _size(key, 2)), masked_value, query))
    if call.flag("unidirectional"):
        rows = iota(builder, _size(query, 2), 0, 2)
        is_past = iota(builder, _size(key, 2)) <= rows + (_size(past[0], 2) if past else 0)
        # In ONNX Runtime the last query sees every key, also where there are more keys than queries.
        terms.append(_penalty(is_past | (rows + 1).equal(_size(query, 2)), -math.inf, query))
    return _mixed(_masked(_scores(call, query, key), terms), value), key, value


def _thirds(call: Call, x: Expr, widths: Sequence[Size]) -> list[Expr]:
    return [Expr(call.builder, part) for part in split(call.builder, x.tensor, -1, widths)]


def _self_attention(call: Call, merged: Expr, mask: Tensor | None, past: Tensor | None, bias: Tensor | None) -> Results:
    _refuse_if_set(call, "do_rotary", "past_present_share_buffer")
    widths: Sequence[Size] = (
        call.integers("qkv_hidden_sizes", ()) or [(Expr(call.builder, _size(merged, -1)) // 3).size] * 3
    )
    require(len(widths) == 3 and not (past and past.rank != 5), "qkv_hidden_sizes or the past has the wrong shape")
    heads = [_as_heads(part, _count(call, "num_heads")) for part in _thirds(call, merged, widths)]
    result, *present = _attend(
        call, heads, [Expr(call.builder, past).take(0, row) for row in (0, 1)] if past else [], mask, bias
    )
    return result, stack(call.builder, [part.tensor for part in present], 0) if call.wants(1) else None


@operator("com.microsoft.Attention")
def attention(call: Call) -> Results:
    merged, bias = call.expr(0).add(ops.Matmul(), call.input(1)), call.optional(2)
    return _self_attention(call, merged + bias if bias else merged, *map(call.optional, (3, 4, 5)))


@operator("com.microsoft.QAttention")
def quantized_attention(call: Call) -> Results:
    centred = Grid.of_integers(call, 6).read_as_float(call.input(0))
    weights = Grid(call.builder, call.input(4), call.optional(7), axis=1)
    merged = dequantized_product(call, centred, call.builder.reshape(call.input(3), []), weights, call.input(2))
    return _self_attention(call, merged, call.optional(5), call.optional(8), None)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(call: Call) -> Results:
    builder, count = call.builder, _count(call, "num_heads")
    if not (call.optional(1) and call.optional(2)):
        raise UnsupportedError("packed inputs")
    parts = [call.expr(position) for position in range(3)]
    if bias := call.optional(3):
        # Keys and values that are heads already have had their bias.
        widths = [_size(x, 2) if x.tensor.rank == 3 else builder.product([count, _size(x, 3)]) for x in parts]
        terms = _thirds(call, Expr(builder, bias), widths)
        parts = [x + term if x.tensor.rank == 3 else x for x, term in zip(parts, terms, strict=True)]
    heads = [x if at and x.tensor.rank == 4 else _as_heads(x, count) for at, x in enumerate(parts)]
    past = [call.expr(position) for position in (6, 7)] if call.optional(6) else []
    return _attend(call, heads, past, call.optional(4), call.optional(5))


def _rotated(x: Expr, positions: Expr, tables: Sequence[Tensor], is_interleaved: bool) -> Expr:
    """Heads, by the cosines and sines at [batch, tokens] positions. What the tables do not reach stays as it is."""
    builder, lookup = x.builder, ops.Gather(0, wrap_negative=False)
    require(all(table.rank == 2 for table in tables), "the cosines and sines must have rank 2")
    cos, sin = (Expr(builder, table).add(lookup, positions).unsqueeze(1) for table in tables)
    *outer, width = builder.sizes(x.tensor)
    half = _size(cos, 3)
    turned = builder.product([2, half])
    # The two numbers of each pair get an axis of their own.
    axis, shape = (4, [*outer, half, 2]) if is_interleaved else (3, [*outer, 2, half])
    first, second = (_cut(x, 3, 0, turned).reshape(shape).take(axis, part) for part in (0, 1))
    pairs = stack(builder, [(first * cos - second * sin).tensor, (second * cos + first * sin).tensor], axis)
    result = Expr(builder, pairs).reshape([*outer, turned])
    return (
        result
        if turned == width
        else result.add(ops.Concat(3), _cut(x, 3, turned, TO_THE_END)).reshape([*outer, width])
    )


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call) -> Expr:
    builder, x, positions = call.builder, call.expr(0), call.expr(1)
    _refuse_if_set(call, "is_packed_batching")
    if call.real("scale", 1.0) != 1:
        raise UnsupportedError("attribute scale")
    tables, count, turned = (
        [call.input(2), call.input(3)],
        call.integer("num_heads", 0),
        call.integer("rotary_embedding_dim", 0),
    )
    require(min(count, turned) >= 0, "num_heads and rotary_embedding_dim must not be negative")
    width = Expr(builder, builder.size(tables[0], -1)) * 2
    heads = x if x.tensor.rank == 4 else _as_heads(x, count or (Expr(builder, _size(x, -1)) // width).size)
    half = (Expr(builder, turned or _size(heads, 3)) // 2).size
    tables = [builder.reshape(builder.slice(table, 1, 0, half), [builder.size(table, 0), half]) for table in tables]
    if positions.tensor.rank < 2:  # that of the first token
        positions = positions.reshape([]).to(ElementType.INT64) + iota(builder, _size(heads, 2), 1, 2)
    result = _rotated(heads, positions, tables, call.flag("interleaved"))
    return result if x.tensor.rank == 4 else _as_features(result)


def _appended(past: Expr | None, new: Expr, starts: Expr, length: Size) -> Expr:
    """A cache of that length: each entry's past up to its start, then the new tokens, then zeros."""
    builder, (batch, heads, tokens, width) = new.builder, new.builder.sizes(new.tensor)
    both = new if past is None else past.add(ops.Concat(2), new)
    stored, at = Expr(builder, _size(both, 2)), iota(builder, length, 2, 3)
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
        return [_as_heads(query, count), *(_as_heads(call.expr(at), groups) for at in (1, 2))]
    packed = _as_heads(query, count + 2 * groups).tensor
    return [Expr(call.builder, part) for part in split(call.builder, packed, 1, [count, groups, groups])]


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(call: Call) -> Results:
    builder, count, groups = call.builder, _count(call, "num_heads"), _count(call, "kv_num_heads")
    require(count % groups == 0, "num_heads must be a multiple of kv_num_heads")
    _refuse_if_set(call, "sliding_window_cache", "qk_output")
    if call.integer("smooth_softmax", 0) > 0 or {call.text(f"{x}_quant_type", "NONE") for x in "kv"} != {"NONE"}:
        raise UnsupportedError("smooth_softmax, or a quantised cache")
    query, key, value = _grouped_heads(call, count, groups)
    batch, _, tokens, _ = builder.sizes(query.tensor)
    key = key.reshape([batch, groups, tokens, _size(query, 3)])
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
    length = (total if past[0] is None else total.maximum(_size(past[0], 2))).size
    present = [_appended(old, new, starts, length) for old, new in zip(past, (key, value), strict=True)]
    key, value = (_repeated(x, count // groups) for x in present)

    scores, at, latest = _scores(call, query, key), iota(builder, length), places.unsqueeze(1, 3)
    if cap := call.real("softcap", 0.0):
        scores = (scores / cap).apply(UnaryFunction.TANH) * cap
    is_allowed = at < ends.unsqueeze(2, 3)
    if call.flag("causal", True):
        is_allowed &= at <= latest
    if (window := call.integer("local_window_size", -1)) >= 0:
        is_allowed &= at > latest.minimum(ends.unsqueeze(2, 3) - 1) - window
    terms = [_penalty(is_allowed, -math.inf, query)]
    if bias := call.optional(10):
        terms.append(
            Expr(builder, pad_axis(builder, bias, -1, 0, (Expr(builder, length) - builder.size(bias, -1)).size))
        )
    return _mixed(_masked(scores, terms), value), *present
