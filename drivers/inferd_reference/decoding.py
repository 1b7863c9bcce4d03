"""Kernels of language models."""

import numpy as np

from inferd.graph import Array, OperandError, ops
from inferd_reference.kernel import kernel


@kernel(ops.RmsNorm)
def rms_norm(op: ops.RmsNorm, x: Array, scale: Array) -> Array:
    mean_square = np.square(x).sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt(mean_square + op.epsilon) * scale)


@kernel(ops.Rotary)
def rotary(op: ops.Rotary, x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    firsts = slice(0, None, 2) if op.is_interleaved else slice(half)
    seconds = slice(1, None, 2) if op.is_interleaved else slice(half, None)
    if cos.shape[-1] == half:
        cos, sin = (table.repeat(2, -1) if op.is_interleaved else np.tile(table, 2) for table in (cos, sin))
    rotated = np.empty_like(x)
    rotated[..., firsts] = -x[..., seconds]
    rotated[..., seconds] = x[..., firsts]
    return np.asarray(x * cos + rotated * sin)


@kernel(ops.SpanAttention)
def span_attention(
    op: ops.SpanAttention, queries: Array, keys: Array, values: Array, stops: Array, starts: Array | None = None
) -> Array:
    batch, heads, tokens, width = queries.shape
    groups = keys.shape[1]
    result = np.zeros((batch, heads, tokens, values.shape[3]), queries.dtype)
    starts = np.broadcast_to(0 if starts is None else starts, (batch, tokens)).clip(0)
    stops = np.broadcast_to(stops, (batch, tokens)).clip(0)
    for entry, token in np.ndindex(batch, tokens):
        seen = np.s_[entry, :, starts[entry, token] : stops[entry, token]]
        if keys[seen].shape[1]:
            grouped = queries[entry, :, token].reshape(groups, heads // groups, width)
            scores = grouped @ keys[seen].swapaxes(1, 2) * op.scale
            exponentials = np.exp(scores - scores.max(-1, keepdims=True))
            weighted = exponentials / exponentials.sum(-1, keepdims=True) @ values[seen]
            result[entry, :, token] = weighted.reshape(heads, values.shape[3])
    return result


@kernel(ops.UpdateCache)
def update_cache(op: ops.UpdateCache, past: Array, new: Array, starts: Array, length: Array) -> Array:
    result = np.zeros((*new.shape[:2], int(length[0]), new.shape[3]), past.dtype)
    for entry, start in enumerate(starts.tolist()):
        if not 0 <= start <= past.shape[2]:
            raise OperandError(f"position {start} is outside a past of {past.shape[2]} tokens")
        kept = np.concatenate([past[entry, :, :start], new[entry]], 1)[:, : result.shape[2]]
        result[entry, :, : kept.shape[1]] = kept
    return result
