"""The `llama` operators of language models. Tensors are [batch, positions, heads, features]."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.table import Int, KernelContext, Result, operator, size
from inferd.formats.pte.memory import Uncomputed
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_SWAP_POSITIONS_AND_HEADS = (0, 2, 1, 3)
_NO_RESULT = Uncomputed("use of the result of llama::update_cache")


@operator("llama::custom_sdpa.out")
def attend(
    ctx: KernelContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Int,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Expr:
    builder = ctx.builder
    if dropout:
        raise UnsupportedError("dropout")
    require(queries.rank == keys.rank == values.rank == 4, "queries, keys and values must have rank 4")
    require(not mask or (mask.rank == 2 and mask.dtype.is_float and not is_causal), "the mask does not fit")
    heads = [ctx.wide(x).transpose(_SWAP_POSITIONS_AND_HEADS) for x in (queries, keys, values)]
    features = keys.shape[3] or queries.shape[3]
    if scale is None and not features:
        heads[0] = heads[0] * ctx.wide(builder.size(queries, 3)).apply(UnaryFunction.RSQRT)
        scale = 1.0
    factor = (features or 1) ** -0.5 if scale is None else float(scale)
    seen = ctx.wide(mask) if mask else _stops(ctx, start, builder.size(queries, 1), builder.size(keys, 1), is_causal)
    attended = _attended if queries.shape[2] and keys.shape[2] else _attended_as_rows
    return attended(heads, seen, factor).transpose(_SWAP_POSITIONS_AND_HEADS)


def _attended(heads: Sequence[Expr], seen: Expr, scale: float) -> Expr:
    """Attends with heads of [batch, heads, positions, features]. `seen` is a mask, or the stop of each query's span."""
    queries, keys, values = heads
    if not seen.tensor.dtype.is_float:
        return queries.add(ops.SpanAttention(scale), keys, values, seen)
    group_size = (queries.tensor.shape[1] or 1) // (keys.tensor.shape[1] or 1)
    return queries.add(ops.Attention(scale, group_size=group_size), keys, values, seen)


def _attended_as_rows(heads: Sequence[Expr], seen: Expr, scale: float) -> Expr:
    """Attends with a free number of heads.

    Each key head joins the batch, and the query heads that share it are rows.
    """
    builder = seen.builder
    batch, count, length, features = builder.sizes(heads[0].tensor)
    _, shared, capacity, _ = builder.sizes(heads[1].tensor)
    sharing = (Expr(builder, count) // shared).size
    entries = builder.product([batch, shared])
    rows = builder.product([sharing, length])
    queries = heads[0].reshape([entries, 1, rows, features])
    keys, values = (x.reshape([entries, 1, capacity, features]) for x in heads[1:])
    columns = [capacity] if seen.tensor.dtype.is_float else []
    seen = Expr(builder, builder.broadcast(seen.tensor, [sharing, length, *columns])).reshape([rows, *columns])
    return _attended([queries, keys, values], seen, scale).reshape([batch, count, length, features])


def _stops(ctx: KernelContext, start: Int, length: Size, capacity: Size, is_causal: bool) -> Expr:
    """Returns how many positions of the cache each query sees."""
    first = ctx.expr(start)
    message = "the positions are outside the cache"
    first = first.checked(first >= 0, message).checked(first <= Expr(ctx.builder, capacity) - length, message)
    return first + (iota(ctx.builder, length) + 1 if is_causal else length)


def _written(ctx: KernelContext, cache: Tensor, positions: Expr, rows: Tensor) -> Tensor:
    require(cache.rank == rows.rank == 4, "the cache and its new rows must have rank 4")
    builder = ctx.builder
    # Each place is a pair: the entry of the batch, and the position.
    entries = iota(builder, builder.size(rows, 0), 0, 3) * builder.pack([1, 0])
    places = entries + positions.to(ElementType.INT64).unsqueeze(-1) * builder.pack([0, 1])
    return builder.add(ops.ScatterNd(wrap_negative=False), cache, places.tensor, rows)


def _appended(ctx: KernelContext, cache: Tensor, start: Int, rows: Tensor) -> Tensor:
    return _written(ctx, cache, iota(ctx.builder, ctx.builder.size(rows, 1)) + size(start), rows)


@operator("llama::update_cache.out", mutates=(1,))
def update_cache(ctx: KernelContext, rows: Tensor, cache: Tensor, start: Int) -> list[Result]:
    return [_NO_RESULT, _appended(ctx, cache, start, rows)]


@operator("llama::update_cache_with_indices.out", mutates=(1,))
def update_cache_at(ctx: KernelContext, rows: Tensor, cache: Tensor, start: Int, positions: Tensor) -> list[Result]:
    return [_NO_RESULT, _written(ctx, cache, ctx.expr(positions), rows)]


@operator("llama::sdpa_with_kv_cache.out", mutates=(3, 4))
def attend_with_cache(
    ctx: KernelContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start: Int,
    length: Int,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> list[Expr | Tensor]:
    keys = _appended(ctx, key_cache, start, keys)
    values = _appended(ctx, value_cache, start, values)
    return [attend(ctx, queries, keys, values, start, mask, dropout, is_causal, scale), keys, values]
