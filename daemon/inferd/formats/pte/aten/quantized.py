"""The `quantized_decomposed` operators.

With constant parameters a (de)quantisation is a conversion and a reinterpretation, which passes can fuse into their
neighbours. With any others it is arithmetic.
"""

from functools import partial

import numpy as np

from inferd.formats.composites.arranging import pad_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.products import linear
from inferd.formats.pte.aten.table import KernelContext, Operand, as_tensor, operator
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_FLOAT = ElementType.FLOAT32
#: ExecuTorch never chooses a smaller scale than this.
_MIN_SCALE = float(np.float32(6.1e-5))
#: It chooses this scale for a range that is empty.
_SCALE_OF_ZEROS = 0.1
#: For each width in bits, this says where in a byte each element of a packed row starts.
_BIT_POSITIONS = {4: (4, 0), 2: (0, 2, 4, 6)}


def _names(*names: str) -> list[str]:
    return [f"quantized_decomposed::{name}" for name in names]


def _static_encoding(
    x: Tensor, dtype: ElementType, scale: Tensor, zero_point: Tensor, axis: int | None
) -> Encoding | None:
    """Returns the encoding that has these parameters, or None if they are not constants that one can hold."""
    shape = () if axis is None else (x.shape[axis],)
    if not (scale.is_constant and zero_point.is_constant and dtype.is_integer) or None in shape:
        return None
    with np.errstate(over="ignore"):
        scales = scale.value.astype(np.float32).ravel()
        zero_points = zero_point.value.astype(np.float64).ravel()
    count = x.shape[axis] if axis is not None else 1
    require(scales.size == count and zero_points.size in (1, count), f"it needs {count} scales and zero points")
    is_whole = np.array_equal(zero_points, zero_points.round().clip(*dtype.limits))
    if not (is_whole and np.all(np.isfinite(scales) & (scales > 0))):
        return None
    if axis is None:
        return Encoding(dtype, Quantization.of(scales[0], zero_points[0]))
    return Encoding(dtype, Quantization.of(scales, np.broadcast_to(zero_points, scales.shape), axis))


def _broadcastable(ctx: KernelContext, parameter: Tensor, x: Tensor, axis: int | None) -> Expr:
    return ctx.expr(parameter).to(_FLOAT).reshape([] if axis is None else [-1] + [1] * (x.rank - axis - 1))


def _quantize_by_arithmetic(ctx: KernelContext, x: Tensor, scale: Expr, zero_point: Expr, low: int, high: int) -> Expr:
    quantized = (ctx.expr(x).to(_FLOAT) * (1 / scale)).apply(UnaryFunction.ROUND)
    exact = _FLOAT if ctx.dtype.size < _FLOAT.size else ElementType.FLOAT64
    return (quantized.to(exact) + zero_point.to(exact)).add(ops.Clamp((float(low), float(high))))


def _quantize(
    ctx: KernelContext, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, low: int, high: int
) -> Expr:
    builder = ctx.builder
    encoding = _static_encoding(x, ctx.dtype, scale, zero_point, axis)
    if not (encoding and encoding.quantization):
        return _quantize_by_arithmetic(
            ctx, x, _broadcastable(ctx, scale, x, axis), _broadcastable(ctx, zero_point, x, axis), low, high
        )
    real = ctx.cast(x, _FLOAT)
    is_narrow = (low, high) != ctx.dtype.limits
    if is_narrow and axis is None:
        real_low, real_high = encoding.quantization.dequantize(np.array([low, high])).tolist()
        real = builder.add(ops.Clamp((real_low, real_high)), real)
        is_narrow = False
    stored = ctx.expr(builder.reinterpret(builder.convert(real, encoding), Encoding(ctx.dtype)))
    return stored.maximum(low).minimum(high) if is_narrow else stored


def _dequantize(ctx: KernelContext, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None) -> Expr:
    zero_point = zero_point or as_tensor(0)
    if encoding := _static_encoding(x, x.dtype, scale, zero_point, axis):
        return ctx.expr(ctx.builder.reinterpret(x, encoding)).to(_FLOAT)
    return (ctx.expr(x).to(_FLOAT) - _broadcastable(ctx, zero_point, x, axis)) * _broadcastable(ctx, scale, x, axis)


@operator(*_names("quantize_per_tensor.out", "quantize_per_tensor.Tensor_out"))
def quantize(
    ctx: KernelContext, x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int, dtype: int
) -> Expr:
    return _quantize(ctx, x, as_tensor(scale), as_tensor(zero_point), None, low, high)


@operator(*_names("dequantize_per_tensor.out", "dequantize_per_tensor.Tensor_out"))
def dequantize(
    ctx: KernelContext,
    x: Tensor,
    scale: Operand,
    zero_point: Operand,
    low: int,
    high: int,
    dtype: int,
    out_dtype: int | None,
) -> Expr:
    return _dequantize(ctx, x, as_tensor(scale), as_tensor(zero_point), None)


@operator(*_names("quantize_per_channel.out"))
def quantize_channels(
    ctx: KernelContext, x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: int
) -> Expr:
    return _quantize(ctx, x, scales, zero_points, positive_axis(axis, x.rank), low, high)


@operator(*_names("dequantize_per_channel.out"))
def dequantize_channels(
    ctx: KernelContext,
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    low: int,
    high: int,
    dtype: int,
    out_dtype: int | None,
) -> Expr:
    return _dequantize(ctx, x, scales, zero_points, positive_axis(axis, x.rank))


def _per_token(ctx: KernelContext, x: Tensor, *parameters: Tensor) -> list[Expr]:
    return [ctx.expr(part).to(_FLOAT).reshape([*ctx.builder.sizes(x)[:-1], 1]) for part in parameters]


@operator(*_names("quantize_per_token.out"))
def quantize_tokens(
    ctx: KernelContext, x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: int
) -> Expr:
    scale, zero_point = _per_token(ctx, x, scales, zero_points)
    return _quantize_by_arithmetic(ctx, x, scale, zero_point, low, high)


@operator(*_names("dequantize_per_token.out"))
def dequantize_tokens(
    ctx: KernelContext, x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: int, out_dtype: int
) -> Expr:
    scale, zero_point = _per_token(ctx, x, scales, zero_points)
    return (ctx.expr(x).to(_FLOAT) - zero_point) * scale


def _choose_parameters(rows: Expr, low: int, high: int) -> list[Expr]:
    """Returns the scale and the zero point that fit each row's range, and zero, into the integers' range."""
    require(low < high, "the range of the integers is empty")
    min_value, max_value = (
        rows.reduce(end, [-1], True).to(ElementType.FLOAT64) for end in (Reduction.MIN, Reduction.MAX)
    )
    min_value = min_value.minimum(0)
    max_value = max_value.maximum(0)
    scale = (max_value - min_value) / (high - low)
    has_range = scale >= 1 / float(np.finfo(np.float32).max)
    zero_point = (low - min_value / scale).where(has_range, low if abs(low) < abs(high) else high)
    return [
        scale.maximum(_MIN_SCALE).where(has_range, _SCALE_OF_ZEROS),
        zero_point.to(_FLOAT).apply(UnaryFunction.ROUND),
    ]


@operator(*_names("choose_qparams.Tensor_out"))
def choose_parameters(ctx: KernelContext, x: Tensor, low: int, high: int, min_scale: float, dtype: int) -> list[Expr]:
    """Like ExecuTorch's kernel, it ignores `min_scale`, and has a minimum of its own."""
    return [part.reshape(ctx.out.sizes) for part in _choose_parameters(ctx.expr(x).reshape([-1]), low, high)]


@operator(*_names("choose_qparams_per_token_asymmetric.out"))
def choose_parameters_of_tokens(ctx: KernelContext, x: Tensor, dtype: int) -> list[Expr]:
    return _choose_parameters(ctx.expr(x), *ElementType.INT8.limits)


@operator(*_names("add.out"))
def add(
    ctx: KernelContext,
    left: Tensor,
    left_scale: float,
    left_zero_point: int,
    left_low: int,
    left_high: int,
    right: Tensor,
    right_scale: float,
    right_zero_point: int,
    right_low: int,
    right_high: int,
    scale: float,
    zero_point: int,
    low: int,
    high: int,
) -> Expr:
    total = _dequantize(ctx, left, as_tensor(left_scale), as_tensor(left_zero_point), None)
    total += _dequantize(ctx, right, as_tensor(right_scale), as_tensor(right_zero_point), None)
    return _quantize(ctx, total.tensor, as_tensor(scale), as_tensor(zero_point), None, low, high)


def _mixed_weights(ctx: KernelContext, weights: Tensor, scales: Tensor, zero_points: Tensor | None) -> Expr:
    """Dequantises a matrix with a scale for each row, or for each group in a row, of which the last may be shorter."""
    if zero_points:
        raise UnsupportedError("zero points")  # ExecuTorch has none either
    require(weights.rank == 2 and scales.rank in (1, 2), "it needs a matrix, with scales for its rows")
    if scales.rank == 1:
        return _dequantize(ctx, weights, scales, None, 0)
    builder = ctx.builder
    columns = ctx.length(weights, 1)
    groups = ctx.length(scales, 1)
    length = -(-columns // groups)
    whole = ctx.expr(pad_axis(builder, weights, 1, 0, (groups * length - columns).size)).to(_FLOAT)
    scaled = whole.reshape([-1, groups.size, length.size]) * ctx.expr(scales).to(_FLOAT).unsqueeze(2)
    return ctx.expr(builder.slice(scaled.reshape([-1, (groups * length).size]).tensor, 1, 0, columns.size))


@operator(*_names("mixed_mm.out"))
def mixed_matmul(ctx: KernelContext, x: Tensor, weights: Tensor, scales: Tensor, zero_points: Tensor | None) -> Expr:
    return ctx.expr(x).to(_FLOAT).add(ops.Matmul(), _mixed_weights(ctx, weights, scales, zero_points))


@operator(*_names("mixed_linear.out"))
def mixed_linear(
    ctx: KernelContext, x: Tensor, weights: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int | None
) -> Expr:
    return linear(ctx, ctx.widen(x), ctx.widen(_mixed_weights(ctx, weights, scales, zero_points).tensor), None)


def _look_up(
    ctx: KernelContext, bits: int, table: Tensor, scales: Tensor, zero_points: Tensor | None, ids: Tensor
) -> Expr:
    """Only the rows that are asked for are unpacked. Scales are for whole rows, or for equal groups in each."""
    builder = ctx.builder
    require(table.rank == 2 and scales.rank in (1, 2), "it needs a matrix, with scales for its rows")
    leading = builder.sizes(ids)
    groups = builder.product(builder.sizes(scales)[1:])
    width = ctx.length(table, 1) * (8 // bits)

    def rows_of(x: Tensor) -> Expr:
        return ctx.expr(x).add(ops.Gather(0, wrap_negative=False), ids)

    rows = rows_of(table)
    if bits < 8:
        require(table.dtype is ElementType.UINT8, "packed rows must be uint8")
        fields = np.arange(256)[:, None] >> np.array(_BIT_POSITIONS[bits]) & 2**bits - 1
        meanings = Tensor.constant((fields - 2 ** (bits - 1)).astype(np.float32))
        rows = ctx.expr(meanings).take(0, rows.to(ElementType.INT32))
    rows = rows.to(_FLOAT).reshape([*leading, groups, (width // groups).size])
    if zero_points:
        rows -= rows_of(zero_points).to(_FLOAT).reshape([*leading, groups, 1])
    return (rows * rows_of(scales).to(_FLOAT).reshape([*leading, groups, 1])).reshape([*leading, width.size])


def _embedding(
    bits: int,
    ctx: KernelContext,
    table: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    low: int,
    high: int,
    ids: Tensor,
) -> Expr:
    return _look_up(ctx, bits, table, scales, zero_points, ids)


def _embedding_as(
    bits: int,
    ctx: KernelContext,
    table: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    low: int,
    high: int,
    ids: Tensor,
    dtype: int | None,
) -> Expr:
    return _look_up(ctx, bits, table, scales, zero_points, ids)


for _name, _bits in (("embedding_byte", 8), ("embedding_4bit", 4), ("embedding_2bit", 2)):
    operator(*_names(f"{_name}.out"))(partial(_embedding, _bits))
    operator(*_names(f"{_name}.dtype_out"))(partial(_embedding_as, _bits))


def dequantized_rows(ctx: KernelContext, table: Tensor, ids: Tensor) -> Tensor | None:
    """Returns rows of a table that is a dequantised constant, without the whole of it. None for any other table."""
    node = ctx.builder.producer(table)
    if not (node and isinstance(node.op, ops.Convert) and (stored := node.inputs[0]).is_constant):
        return None
    if not (quantization := stored.quantization) or quantization.axis not in (None, 0) or stored.rank != 2:
        return None
    scales, zero_points = (
        Tensor.constant(np.broadcast_to(part, stored.fixed_shape[:1]))
        for part in (quantization.scale, quantization.zero_point)
    )
    return _look_up(ctx, 8, Tensor.constant(stored.value), scales, zero_points, ids).tensor
