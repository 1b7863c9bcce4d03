"""Elementwise operators and reductions."""

import math
from functools import partial

from inferd.formats.pte.aten.table import Call, Number, Operand, as_tensor, operator
from inferd.formats.pte.program import SCALAR_TYPES
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Comparison, Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis


def _unary(function: UnaryFunction, call: Call, x: Tensor) -> Tensor:
    return call.builder.unary(function, call.cast(x))


for _name in (
    "abs",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "tanh",
):
    operator(f"{_name}.out")(partial(_unary, UnaryFunction(_name)))
operator("neg.out")(partial(_unary, UnaryFunction.NEGATE))
operator("bitwise_not.out")(partial(_unary, UnaryFunction.NOT))


@operator("logical_not.out")
def logical_not(call: Call, x: Tensor) -> Tensor:
    return call.builder.unary(UnaryFunction.NOT, call.cast(x, ElementType.BOOL))


@operator("reciprocal.out")
def reciprocal(call: Call, x: Tensor) -> Tensor:
    return _binary(BinaryFunction.DIVIDE, call, 1, x)


@operator("gelu.out")
def gelu(call: Call, x: Tensor, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise UnsupportedError(f"the approximation '{approximate}'")
    return _unary(UnaryFunction.GELU_TANH if approximate == "tanh" else UnaryFunction.GELU, call, x)


@operator("leaky_relu.out")
def leaky_relu(call: Call, x: Tensor, slope: float) -> Tensor:
    return call.builder.add(ops.Unary(UnaryFunction.LEAKY_RELU, float(slope)), x)


@operator("elu.out")
def elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale <= 0:
        raise UnsupportedError(f"an input scale of {input_scale}")
    # The input's scale belongs to the negative side alone, so it is divided out of the positive one again.
    inner = call.builder.add(ops.Unary(UnaryFunction.ELU, float(alpha * input_scale)), _scaled(call, x, input_scale))
    return _scaled(call, inner, scale / input_scale)


@operator("clamp.out", "hardtanh.out", "clamp.Tensor_out")
def clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x, bounds = call.cast(x), (-math.inf if low is None else low, math.inf if high is None else high)
    match bounds:
        case (int() | float() as least, int() | float() as most) if x.dtype.is_float and least <= most:
            return call.builder.add(ops.Clamp((float(least), float(most))), x)
    for function, bound in ((BinaryFunction.MAXIMUM, low), (BinaryFunction.MINIMUM, high)):
        x = x if bound is None else _binary(function, call, x, bound)
    return x


@operator("relu.out")
def relu(call: Call, x: Tensor) -> Tensor:
    return clamp(call, x, 0, None)


def _scaled(call: Call, x: Operand, factor: Number) -> Tensor:
    return call.widen(x) if factor == 1 else _binary(BinaryFunction.MULTIPLY, call, x, factor)


_ON_BOOL = {
    BinaryFunction.ADD: BinaryFunction.OR,
    BinaryFunction.MAXIMUM: BinaryFunction.OR,
    BinaryFunction.MULTIPLY: BinaryFunction.AND,
    BinaryFunction.MINIMUM: BinaryFunction.AND,
}


def _binary(function: BinaryFunction, call: Call, left: Operand, right: Operand) -> Tensor:
    function = _ON_BOOL.get(function, function) if call.dtype is ElementType.BOOL else function
    return call.builder.binary(function, call.widen(left), call.widen(right))


for _names, _function in {
    ("mul.out", "mul.Scalar_out"): BinaryFunction.MULTIPLY,
    ("div.out", "div.Scalar_out"): BinaryFunction.DIVIDE,
    ("floor_divide.out",): BinaryFunction.FLOOR_DIVIDE,
    ("remainder.Tensor_out", "remainder.Scalar_out"): BinaryFunction.MODULO,
    ("fmod.Tensor_out", "fmod.Scalar_out"): BinaryFunction.REMAINDER,
    ("pow.Tensor_Tensor_out", "pow.Tensor_Scalar_out", "pow.Scalar_out"): BinaryFunction.POWER,
    ("maximum.out",): BinaryFunction.MAXIMUM,
    ("minimum.out",): BinaryFunction.MINIMUM,
    ("bitwise_and.Tensor_out", "bitwise_and.Scalar_out", "logical_and.out"): BinaryFunction.AND,
    ("bitwise_or.Tensor_out", "bitwise_or.Scalar_out", "logical_or.out"): BinaryFunction.OR,
    ("bitwise_xor.Tensor_out", "bitwise_xor.Scalar_out", "logical_xor.out"): BinaryFunction.XOR,
}.items():
    operator(*_names)(partial(_binary, _function))


@operator("div.out_mode", "div.Scalar_mode_out")
def divide(call: Call, left: Operand, right: Operand, rounding: str | None) -> Tensor:
    if rounding not in (None, "floor", "trunc"):
        raise UnsupportedError(f"the rounding '{rounding}'")
    quotient = _binary(BinaryFunction.FLOOR_DIVIDE if rounding == "floor" else BinaryFunction.DIVIDE, call, left, right)
    if rounding != "trunc" or not quotient.dtype.is_float:
        return quotient
    size = call.builder.unary(UnaryFunction.FLOOR, call.builder.unary(UnaryFunction.ABS, quotient))
    return call.builder.binary(BinaryFunction.MULTIPLY, call.builder.unary(UnaryFunction.SIGN, quotient), size)


@operator("add.out", "add.Scalar_out")
def add(call: Call, left: Operand, right: Operand, alpha: Number) -> Tensor:
    return _binary(BinaryFunction.ADD, call, left, _scaled(call, right, alpha))


@operator("sub.out", "sub.Scalar_out")
def subtract(call: Call, left: Operand, right: Operand, alpha: Number) -> Tensor:
    return _binary(BinaryFunction.SUBTRACT, call, left, _scaled(call, right, alpha))


@operator("rsub.Scalar_out")
def subtract_from(call: Call, x: Tensor, minuend: Number, alpha: Number) -> Tensor:
    return subtract(call, minuend, x, alpha)


def _compare(function: Comparison, call: Call, left: Tensor, right: Operand) -> Tensor:
    dtype = _comparison_type(left, right)
    return call.builder.add(ops.Compare(function), call.cast(left, dtype), call.cast(right, dtype))


def _comparison_type(*operands: Operand) -> ElementType:
    """PyTorch's promotion: among floats, or else integers, tensors with axes decide, then scalar tensors."""
    if len(types := {as_tensor(operand).dtype for operand in operands}) == 1:
        return types.pop()
    is_real = any(dtype.is_float for dtype in types)
    peers = [x for x in operands if isinstance(x, Tensor) and (x.dtype.is_float if is_real else x.dtype.is_integer)]
    deciding = {x.dtype for x in peers if x.rank} or {x.dtype for x in peers}
    if len(deciding) == 1:
        return deciding.pop()
    if not is_real:
        return ElementType.INT64
    return ElementType.FLOAT64 if ElementType.FLOAT64 in deciding else ElementType.FLOAT32


for _name, _comparison in {
    "eq": Comparison.EQUAL,
    "ne": Comparison.NOT_EQUAL,
    "lt": Comparison.LESS,
    "le": Comparison.LESS_EQUAL,
    "gt": Comparison.GREATER,
    "ge": Comparison.GREATER_EQUAL,
}.items():
    operator(f"{_name}.Tensor_out", f"{_name}.Scalar_out")(partial(_compare, _comparison))


@operator("where.self_out")
def where(call: Call, condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return call.builder.add(
        ops.Where(), call.cast(condition, ElementType.BOOL), call.cast(if_true), call.cast(if_false)
    )


@operator("masked_fill.Scalar_out")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return where(call, mask, value, x)


def _reduce(function: Reduction, call: Call, x: Tensor, dims: list[int] | int | None, keep_dims: bool) -> Tensor:
    """No axes means all of them. A scalar has an axis 0, which changes nothing."""
    listed = [dims] if isinstance(dims, int) else dims
    axes = sorted(positive_axis(dim, x.rank) for dim in listed) if listed and x.rank else range(x.rank)
    return call.builder.add(ops.Reduce(function, tuple(axes), keep_dims), call.cast(x))


def _reduce_as(function: Reduction, call: Call, x: Tensor, dims: list[int] | None, keep: bool, _: int | None) -> Tensor:
    return _reduce(function, call, x, dims, keep)


operator("amax.out", "any.out")(partial(_reduce, Reduction.MAX))
operator("amin.out")(partial(_reduce, Reduction.MIN))
operator("sum.IntList_out")(partial(_reduce_as, Reduction.SUM))
operator("mean.out")(partial(_reduce_as, Reduction.MEAN))


@operator("any.dims_out")
def any_along(call: Call, x: Tensor, dims: list[int] | None, keep_dims: bool) -> Tensor:
    """Here alone, an empty list means no axes."""
    flags = call.cast(x, ElementType.BOOL)
    return flags if dims == [] else _reduce(Reduction.MAX, call, flags, dims, keep_dims)


def _reduce_all(function: Reduction, call: Call, x: Tensor) -> Tensor:
    return _reduce(function, call, x, None, False)


operator("max.unary_out", "any.all_out")(partial(_reduce_all, Reduction.MAX))
operator("min.unary_out")(partial(_reduce_all, Reduction.MIN))


@operator("mean.dtype_out")
def mean_of_all(call: Call, x: Tensor, dtype: int | None) -> Tensor:
    return _reduce_all(Reduction.MEAN, call, x)


def _arg_reduce(function: Reduction, call: Call, x: Tensor, dim: int | None, keep_dims: bool) -> Tensor:
    if dim is None or not x.rank:
        index = call.builder.add(ops.ArgReduce(function, 0), call.builder.reshape(x, [-1]))
        return call.builder.reshape(index, [1] * x.rank * keep_dims)
    return call.builder.add(ops.ArgReduce(function, positive_axis(dim, x.rank), keep_dims), x)


def _extreme(function: Reduction, call: Call, x: Tensor, dim: int, keep_dims: bool) -> list[Tensor]:
    return [_reduce(function, call, x, dim, keep_dims), _arg_reduce(function, call, x, dim, keep_dims)]


for _reduction in (Reduction.MAX, Reduction.MIN):
    operator(f"arg{_reduction}.out")(partial(_arg_reduce, _reduction))
    operator(f"{_reduction}.dim_{_reduction}")(partial(_extreme, _reduction))


@operator("cumsum.out")
def cumulative_sum(call: Call, x: Tensor, dim: int, dtype: int | None) -> Tensor:
    return call.builder.add(ops.Cumulative(Reduction.SUM, positive_axis(dim, x.rank)), call.cast(x)) if x.rank else x


@operator("quantized_decomposed::quantize_per_tensor.out")
def quantize(call: Call, x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: int) -> Tensor:
    builder, stored = call.builder, SCALAR_TYPES.decode(dtype)
    encoding = Encoding(stored, Quantization.of(scale, zero_point))
    clamp = ops.Clamp(((low - zero_point) * scale, (high - zero_point) * scale))
    return builder.reinterpret(
        builder.add(clamp, call.cast(x, ElementType.FLOAT32), encoding=encoding), Encoding(stored)
    )


@operator("quantized_decomposed::dequantize_per_tensor.out")
def dequantize(
    call: Call, x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: int, out_dtype: int | None
) -> Tensor:
    return call.cast(call.builder.reinterpret(x, Encoding(x.dtype, Quantization.of(scale, zero_point))))
