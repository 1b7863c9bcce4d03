"""Attention and rotary embedding, which read their operands where they lie."""

from collections.abc import Mapping
from dataclasses import replace

from inferd.graph import ElementType, Node, ops
from inferd_xnnpack.kernels.table import MAX_RANK, are_floats, kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.stage import Stage, extents, strided
from inferd_xnnpack.runtime.views import View


@kernel(ops.Attention, takes=lambda op, node: are_floats(*node.tensors) and node.output.rank < MAX_RANK)
def attention(op: ops.Attention, builder: ProgramBuilder, node: Node) -> None:
    queries, keys, values, *mask = map(builder.view, node.inputs)
    *batch, query_count, _ = builder.shapes.shape(node.output)
    key_batch = [*batch[:-1], batch[-1] // op.group_size] if batch else []
    key_count = values.shape[-2]
    by_query = {
        "queries": queries.broadcast([*batch, query_count, queries.shape[-1]]),
        "output": builder.strided_result(node.output),
    }
    if mask:
        by_query["mask"] = mask[0].broadcast([*batch, query_count, key_count])
    by_key = {
        "keys": keys.broadcast([*key_batch, key_count, keys.shape[-1]]),
        "values": values.broadcast([*key_batch, *values.shape[-2:]]),
    }
    stage = _stage(node, by_query, by_key, op.group_size)
    builder.add(stage.fill(scale=op.scale, mask_replaces=op.mask_replaces, zero_empty_rows=op.zero_empty_rows))


def _has_int64_bounds(op: ops.SpanAttention, node: Node) -> bool:
    return are_floats(*node.inputs[:3], node.output) and all(x.dtype is ElementType.INT64 for x in node.inputs[3:])


@kernel(ops.SpanAttention, takes=_has_int64_bounds)
def span_attention(op: ops.SpanAttention, builder: ProgramBuilder, node: Node) -> None:
    queries, keys, values, *bounds = map(builder.view, node.inputs)
    batch, heads, tokens, _ = queries.shape
    by_query = {"queries": queries, "output": builder.strided_result(node.output)}
    for name, bound in zip(("stops", "starts"), bounds, strict=False):
        batch_stride, token_stride = bound.broadcast([batch, tokens]).strides
        by_query[name] = replace(bound, shape=(batch, heads, tokens, 1), strides=(batch_stride, 0, token_stride, 0))
    group_size = heads // keys.shape[1]
    assert isinstance(group_size, int)
    stage = _stage(node, by_query, {"keys": keys, "values": values}, group_size)
    builder.add(stage.fill(scale=op.scale, zero_empty_rows=True))


def _stage(node: Node, by_query: Mapping[str, View], by_key: Mapping[str, View], group_size: int) -> Stage:
    """Gives each view an axis for the heads that share their keys, before its last two."""
    *batch, key_count, value_width = by_key["values"].shape
    views = {name: _grouped(view, group_size) for name, view in by_query.items()}
    views |= {name: _grouped(view, 1) for name, view in by_key.items()}
    return Stage("attention", [node], has_resize=True).fill(
        batch=extents(batch),
        group_size=group_size,
        query_count=by_query["queries"].shape[-2],
        key_count=key_count,
        width=by_query["queries"].shape[-1],
        value_width=value_width,
        **{name: strided(view) for name, view in views.items()},
    )


def _grouped(view: View, group_size: int) -> View:
    heads = len(view.shape) - 3
    if group_size > 1:
        return view.split(heads, view.shape[heads] // group_size, group_size)
    shape = (*view.shape[:-2], 1, *view.shape[-2:])
    strides = (*view.strides[:-2], 0, *view.strides[-2:])
    return replace(view, shape=shape, strides=strides)


@kernel(ops.Rotary, takes=lambda op, node: are_floats(*node.tensors))
def rotary(op: ops.Rotary, builder: ProgramBuilder, node: Node) -> None:
    *outer, width = builder.shapes.shape(node.output)
    x, cos, sin = (view.broadcast([*outer, view.shape[-1]]) for view in map(builder.with_dense_rows, node.inputs))
    stage = Stage("rotary", [node]).fill(
        shape=extents(outer),
        input=strided(x),
        cos=strided(cos),
        sin=strided(sin),
        output=strided(builder.strided_result(node.output)),
        width=width,
        is_interleaved=op.is_interleaved,
        has_wide_tables=cos.shape[-1] == width,
    )
    builder.add(stage)
