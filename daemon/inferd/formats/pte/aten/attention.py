"""The `llama` operators of language models. Tensors are [batch, positions, heads, features].

Attention reads the whole cache under a mask, so that shapes stay the same from one position to the next.
"""

import math

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import with_batch_positions
from inferd.formats.pte.aten.table import Call, Int, Result, operator, size
from inferd.formats.pte.memory import Absent
from inferd.graph import Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_NO_RESULT = Absent("use of the result of llama::update_cache")


@operator("llama::custom_sdpa.out")
def attend(
    call: Call,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Int,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Expr:
    builder = call.builder
    if dropout:
        raise UnsupportedError("dropout")
    require(queries.rank == keys.rank == values.rank == 4, "queries, keys and values must have rank 4")
    require(not mask or (mask.rank == 2 and mask.dtype.is_float and not is_causal), "the mask does not fit")
    (batch, length, heads, features), (_, capacity, shared, _) = builder.sizes(queries), builder.sizes(keys)
    # Heads that share their keys become more rows of one product.
    sharing = (call.expr(heads) // shared).size
    rows = [batch, shared, builder.product([sharing, length])]
    factor = call.wide(features).apply(UnaryFunction.RSQRT) if scale is None else call.wide(float(scale))
    scaled = (call.wide(queries) * factor).transpose((0, 2, 1, 3)).reshape([*rows, features])
    scores = scaled.add(ops.Matmul(), call.wide(keys).transpose((0, 2, 3, 1)))
    if mask:
        bias = call.wide(mask)
    else:
        stop = call.expr(start) + length
        stop = stop.checked((stop >= length) & (stop <= capacity), "the positions are outside the cache")
        seen = stop - length + 1 + iota(builder, length, 0, 2) if is_causal else stop
        bias = call.wide(0).where(iota(builder, capacity, 1, 2) < seen, -math.inf)
    weights = (scores.reshape([batch, heads, length, capacity]) + bias).add(ops.Softmax(3))
    mixed = weights.reshape([*rows, capacity]).add(ops.Matmul(), call.wide(values).transpose((0, 2, 1, 3)))
    return mixed.reshape([batch, heads, length, features]).transpose((0, 2, 1, 3))


def _written(call: Call, cache: Tensor, positions: Expr, rows: Tensor) -> Tensor:
    builder = call.builder
    require(cache.rank == rows.rank == 4, "the cache and its new rows must have rank 4")
    places = builder.broadcast(positions.unsqueeze(-1).tensor, [*builder.sizes(rows)[:2], 1])
    return builder.add(ops.ScatterNd(wrap_negative=False), cache, with_batch_positions(builder, places, 1), rows)


def _appended(call: Call, cache: Tensor, start: Int, rows: Tensor) -> Tensor:
    return _written(call, cache, iota(call.builder, call.builder.size(rows, 1)) + size(start), rows)


@operator("llama::update_cache.out", mutates=(1,))
def update_cache(call: Call, rows: Tensor, cache: Tensor, start: Int) -> list[Result]:
    return [_NO_RESULT, _appended(call, cache, start, rows)]


@operator("llama::update_cache_with_indices.out", mutates=(1,))
def update_cache_at(call: Call, rows: Tensor, cache: Tensor, start: Int, positions: Tensor) -> list[Result]:
    return [_NO_RESULT, _written(call, cache, call.expr(positions), rows)]


@operator("llama::sdpa_with_kv_cache.out", mutates=(3, 4))
def attend_with_cache(
    call: Call,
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
    keys, values = _appended(call, key_cache, start, keys), _appended(call, value_cache, start, values)
    return [attend(call, queries, keys, values, start, mask, dropout, is_causal, scale), keys, values]
