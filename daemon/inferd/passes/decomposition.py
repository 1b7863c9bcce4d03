"""Decomposes each node of feature level 6 into operations of level 5, for drivers that know no more.

It belongs to no optimisation level. One thing is lost: a NaN among the values of `SpanAttention` that some query sees
reaches the other queries of its head too.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import BinaryFunction, Comparison, Reduction, UnaryFunction
from inferd.passes.context import Context

#: No node above this feature level is left after the pass.
DECOMPOSED_LEVEL = 5

_ADD = BinaryFunction.ADD
_SUBTRACT = BinaryFunction.SUBTRACT
_MULTIPLY = BinaryFunction.MULTIPLY
_DIVIDE = BinaryFunction.DIVIDE
_UINT8_MAX = 255.0
_INT8_MAX = 127.0


def decompose(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    match op := node.op:
        case ops.RmsNorm():
            result = _rms_norm(builder, op, *_widened(builder, operands))
        case ops.Rotary():
            result = _rotary(builder, op, *_widened(builder, operands))
        case ops.SpanAttention():
            result = _span_attention(builder, op, _widened(builder, operands[:3]), *operands[3:])
        case ops.UpdateCache():
            result = _updated_cache(builder, *operands)
        case ops.Attention() if op.group_size > 1:
            keys, values = (_repeated_heads(builder, x, op.group_size) for x in operands[1:3])
            result = builder.add(replace(op, group_size=1), operands[0], keys, values, *operands[3:])
        case ops.FullyConnected() if op.input_grid is not ops.InputGrid.ROWS:
            (x,) = _widened(builder, operands[:1])
            x = (
                _fake_quantize_blocks(builder, x, op.input_block)
                if op.input_block
                else _fake_quantize_tensor(builder, x)
            )
            result = builder.add(ops.FullyConnected(activation=op.activation), x, *operands[1:])
        case _:
            return None
    return builder.convert(result, node.output.encoding)


def _widened(builder: GraphBuilder, operands: Sequence[Tensor]) -> list[Tensor]:
    """Converts the operands to the type that the first is computed in, so that the result is rounded only once."""
    dtype = ElementType.FLOAT32 if operands[0].dtype.is_half else operands[0].real_type
    return [builder.convert(x, dtype) for x in operands]


def _rms_norm(builder: GraphBuilder, op: ops.RmsNorm, x: Tensor, scale: Tensor) -> Tensor:
    over_rows = ops.Reduce(Reduction.MEAN, (x.rank - 1,), keep_dims=True)
    mean_square = builder.add(over_rows, builder.unary(UnaryFunction.SQUARE, x))
    factor = builder.unary(UnaryFunction.RSQRT, builder.binary(_ADD, mean_square, op.epsilon))
    return builder.binary(_MULTIPLY, builder.binary(_MULTIPLY, x, factor), scale)


def _rotary(builder: GraphBuilder, op: ops.Rotary, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = x.shape[-1] or 0
    half = width // 2

    def parts(whole: Tensor) -> list[Tensor]:
        """Returns the first element of each pair, and the second."""
        if whole.shape[-1] == half:
            return [whole, whole]
        if op.is_interleaved:
            return [builder.slice(whole, -1, start, width, 2) for start in (0, 1)]
        return [builder.slice(whole, -1, start, start + half) for start in (0, half)]

    (first, second), cosines, sines = map(parts, (x, cos, sin))
    straight = [builder.binary(_MULTIPLY, *pair) for pair in zip((first, second), cosines, strict=True)]
    crossed = [builder.binary(_MULTIPLY, *pair) for pair in zip((second, first), sines, strict=True)]
    rotated = builder.binary(_SUBTRACT, straight[0], crossed[0]), builder.binary(_ADD, straight[1], crossed[1])
    if not op.is_interleaved:
        return builder.add(ops.Concat(rotated[0].rank - 1), *rotated)
    outer = builder.sizes(rotated[0])[:-1]
    columns = (builder.reshape(part, [builder.product([*outer, half]), 1]) for part in rotated)
    return builder.reshape(builder.add(ops.Concat(1), *columns), [*outer, width])


def _repeated_heads(builder: GraphBuilder, x: Tensor, copies: int) -> Tensor:
    *outer, heads, tokens, width = builder.sizes(x)
    rows = builder.product([*outer, heads])
    spread = builder.broadcast(builder.reshape(x, [rows, 1, tokens, width]), [rows, copies, tokens, width])
    return builder.reshape(spread, [*outer, builder.product([heads, copies]), tokens, width])


def _span_attention(
    builder: GraphBuilder, op: ops.SpanAttention, heads: Sequence[Tensor], stops: Tensor, starts: Tensor | None = None
) -> Tensor:
    """Adds masked attention. Heads that share their keys become more rows of one product."""
    queries, keys, values = heads
    batch, count, tokens, width = builder.sizes(queries)
    _, groups, length, _ = builder.sizes(keys)
    copies = builder.compute_size(BinaryFunction.FLOOR_DIVIDE, count, groups)
    rows = builder.product([copies, tokens])
    positions = _positions(builder, length)

    def compared(comparison: Comparison, bound: Tensor) -> Tensor:
        each = builder.broadcast(builder.convert(bound, ElementType.INT64), [batch, tokens])
        each = builder.broadcast(builder.reshape(each, [batch, 1, tokens]), [batch, copies, tokens])
        return builder.add(ops.Compare(comparison), positions, builder.reshape(each, [batch, 1, rows, 1]))

    is_seen = compared(Comparison.LESS, stops)
    if starts:
        is_seen = builder.binary(BinaryFunction.AND, is_seen, compared(Comparison.GREATER_EQUAL, starts))
    zero = scalar(0, queries.dtype)
    mask = builder.add(ops.Where(), is_seen, zero, scalar(-math.inf, queries.dtype))
    # A probability of 0 would not keep out a NaN in the part of a cache that is not filled.
    is_read = builder.reshape(builder.add(ops.Reduce(Reduction.MAX, (2,)), is_seen), [batch, 1, length, 1])
    values = builder.add(ops.Where(), is_read, values, zero)
    attention = ops.Attention(op.scale, zero_empty_rows=True, empty_rows=ops.EmptyRows.BY_MASK, mask_replaces=True)
    result = builder.add(attention, builder.reshape(queries, [batch, groups, rows, width]), keys, values, mask)
    return builder.reshape(result, [batch, count, tokens, builder.size(values, 3)])


def _updated_cache(builder: GraphBuilder, past: Tensor, new: Tensor, starts: Tensor, length: Tensor) -> Tensor:
    """Adds one gather of rows, from a table that has for each head its past, its new tokens and a row of zeros."""
    both = builder.add(ops.Pad(), builder.add(ops.Concat(2), past, new), builder.pack([0, 0, 0, 0, 0, 0, 1, 0]))
    batch, heads, stored, width = builder.sizes(both)
    old_count = builder.size(past, 2)
    total_heads = builder.product([batch, heads])
    starts = builder.reshape(builder.convert(starts, ElementType.INT64), [batch, 1, 1])
    inside = builder.binary(BinaryFunction.MINIMUM, builder.binary(BinaryFunction.MAXIMUM, starts, 0), old_count)
    fits = builder.add(ops.Compare(Comparison.EQUAL), inside, starts)
    starts = builder.add(ops.Check("a position is outside the past"), starts, fits)

    positions = _positions(builder, builder.convert(builder.reshape(length, []), ElementType.INT64))
    later = builder.binary(_ADD, builder.binary(_SUBTRACT, positions, starts), old_count)
    later = builder.binary(BinaryFunction.MINIMUM, later, builder.compute_size(_SUBTRACT, stored, 1))
    rows = builder.add(ops.Where(), builder.add(ops.Compare(Comparison.LESS), positions, starts), positions, later)
    firsts = builder.binary(_MULTIPLY, builder.reshape(_positions(builder, total_heads), [batch, heads, 1]), stored)
    table = builder.reshape(both, [builder.product([total_heads, stored]), width])
    return builder.add(ops.Gather(0), table, builder.binary(_ADD, rows, firsts))


def _positions(builder: GraphBuilder, count: Size) -> Tensor:
    stop = count if isinstance(count, Tensor) else scalar(count, ElementType.INT64)
    return builder.add(ops.Range(), scalar(0, ElementType.INT64), stop, scalar(1, ElementType.INT64))


def _fake_quantize_tensor(builder: GraphBuilder, x: Tensor) -> Tensor:
    axes = tuple(range(x.rank))
    low = builder.binary(BinaryFunction.MINIMUM, builder.add(ops.Reduce(Reduction.MIN, axes), x), 0)
    high = builder.binary(BinaryFunction.MAXIMUM, builder.add(ops.Reduce(Reduction.MAX, axes), x), 0)
    span = builder.binary(_SUBTRACT, high, low)
    scale = builder.binary(_ADD, builder.binary(_DIVIDE, span, _UINT8_MAX), _one_where_zero(builder, span))

    def rounded(real: Tensor) -> Tensor:
        return builder.unary(UnaryFunction.ROUND, builder.binary(_DIVIDE, real, scale))

    saturate = ops.Clamp((0.0, _UINT8_MAX))
    zero_point = builder.add(saturate, rounded(builder.unary(UnaryFunction.NEGATE, low)))
    quantized = builder.add(ops.Binary(_ADD, activation=saturate.bounds), rounded(x), zero_point)
    return builder.binary(_MULTIPLY, builder.binary(_SUBTRACT, quantized, zero_point), scale)


def _fake_quantize_blocks(builder: GraphBuilder, x: Tensor, length: int) -> Tensor:
    *outer, width = builder.sizes(x)
    count = builder.compute_size(BinaryFunction.FLOOR_DIVIDE, builder.compute_size(_ADD, width, length - 1), length)
    whole_width = builder.product([count, length])
    if whole_width != width:
        missing = builder.compute_size(_SUBTRACT, whole_width, width)
        x = builder.add(ops.Pad(), x, builder.pack([*[0] * (2 * x.rank - 1), missing]))
    blocks = builder.reshape(x, [builder.product([*outer, count]), length])
    largest = builder.add(ops.Reduce(Reduction.MAX, (1,), keep_dims=True), builder.unary(UnaryFunction.ABS, blocks))
    divisor = builder.binary(_ADD, largest, _one_where_zero(builder, largest))
    inverse_scale = builder.binary(_DIVIDE, scalar(_INT8_MAX, x.dtype), divisor)
    quantized = builder.unary(UnaryFunction.ROUND, builder.binary(_MULTIPLY, blocks, inverse_scale))
    rounded = builder.binary(_MULTIPLY, quantized, builder.binary(_DIVIDE, largest, _INT8_MAX))
    rounded = builder.reshape(rounded, [*outer, whole_width])
    return rounded if whole_width == width else builder.slice(rounded, -1, 0, width)


def _one_where_zero(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Gives 1 where `x` is 0, and 0 where it is positive. It needs no comparison, which not every driver has."""
    is_positive = builder.binary(BinaryFunction.MINIMUM, builder.unary(UnaryFunction.CEIL, x), 1)
    return builder.binary(_SUBTRACT, scalar(1, x.dtype), is_positive)
