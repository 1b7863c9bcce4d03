"""Operators on each element by itself."""

import math
from functools import partial

from inferd.formats.composites.arranging import full, split
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.table import KernelContext, Number, Operand, as_tensor, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction

_ROUNDINGS = ("ceil", "floor", "round", "trunc")
_ANGLES = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")


def _unary(function: UnaryFunction, ctx: KernelContext, x: Tensor) -> Tensor:
    keeps_integers = function in _ROUNDINGS or (function is UnaryFunction.SIGN and x.dtype is ElementType.BOOL)
    return x if keeps_integers and not x.dtype.is_float else ctx.builder.unary(function, ctx.cast(x))


for _name in (*_ROUNDINGS, *_ANGLES, "abs", "sign", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sigmoid"):
    operator(f"{_name}.out")(partial(_unary, UnaryFunction(_name)))
operator("neg.out")(partial(_unary, UnaryFunction.NEGATE))
operator("bitwise_not.out")(partial(_unary, UnaryFunction.NOT))


def _logarithm(base: int, ctx: KernelContext, x: Tensor) -> Expr:
    """Computes in float64, so that a power of the base gives a whole float32."""
    return ctx.expr(x).to(ElementType.FLOAT64).apply(UnaryFunction.LOG) / math.log(base)


operator("log2.out")(partial(_logarithm, 2))
operator("log10.out")(partial(_logarithm, 10))


@operator("logit.out")
def logit(ctx: KernelContext, x: Tensor, margin: float | None) -> Expr:
    probability = ctx.wide(x)
    if margin is not None and margin >= 0:
        probability = probability.minimum(1 - margin).where(~(probability < margin), margin)
    return (probability / (1 - probability)).apply(UnaryFunction.LOG)


@operator("isnan.out")
def is_nan(ctx: KernelContext, x: Tensor) -> Expr:
    return ctx.expr(x).not_equal(x)


@operator("isinf.out")
def is_infinite(ctx: KernelContext, x: Tensor) -> Expr | Tensor:
    if not x.dtype.is_float:
        return full(ctx.builder, ctx.builder.sizes(x), False, ElementType.BOOL)
    return ctx.expr(x).equal(math.inf) | ctx.expr(x).equal(-math.inf)


@operator("glu.out")
def gated_linear_unit(ctx: KernelContext, x: Tensor, dim: int) -> Expr:
    values, gate = split(ctx.builder, ctx.widen(x), dim, [(ctx.length(x, dim) // 2).size] * 2)
    return ctx.expr(gate).apply(UnaryFunction.SIGMOID) * values


@operator("logical_not.out")
def logical_not(ctx: KernelContext, x: Tensor) -> Tensor:
    return ctx.builder.unary(UnaryFunction.NOT, ctx.cast(x, ElementType.BOOL))


@operator("reciprocal.out")
def reciprocal(ctx: KernelContext, x: Tensor) -> Tensor:
    return _binary(BinaryFunction.DIVIDE, ctx, 1, x)


@operator("gelu.out")
def gelu(ctx: KernelContext, x: Tensor, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise UnsupportedError(f"the approximation '{approximate}'")
    return _unary(UnaryFunction.GELU_TANH if approximate == "tanh" else UnaryFunction.GELU, ctx, x)


@operator("leaky_relu.out")
def leaky_relu(ctx: KernelContext, x: Tensor, slope: float) -> Tensor:
    return ctx.builder.add(ops.Unary(UnaryFunction.LEAKY_RELU, float(slope)), x)


@operator("elu.out")
def elu(ctx: KernelContext, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale <= 0:
        below = (ctx.wide(x) * input_scale).apply(UnaryFunction.EXPM1) * alpha
        return (below.where(ctx.wide(x) <= 0, ctx.wide(x)) * scale).tensor
    # The input's scale belongs to the negative side alone, so it is divided out of the positive one again.
    inner = ctx.builder.add(ops.Unary(UnaryFunction.ELU, float(alpha * input_scale)), _scaled(ctx, x, input_scale))
    return _scaled(ctx, inner, scale / input_scale)


@operator("clamp.out", "hardtanh.out", "clamp.Tensor_out")
def clamp(ctx: KernelContext, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = ctx.cast(x)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    match bounds:
        case (int() | float() as lower, int() | float() as upper) if x.dtype.is_float and lower <= upper:
            return ctx.builder.add(ops.Clamp((float(lower), float(upper))), x)
    for function, bound in ((BinaryFunction.MAXIMUM, low), (BinaryFunction.MINIMUM, high)):
        x = x if bound is None else _binary(function, ctx, x, bound)
    return x


@operator("relu.out")
def relu(ctx: KernelContext, x: Tensor) -> Tensor:
    return clamp(ctx, x, 0, None)


def _scaled(ctx: KernelContext, x: Operand, factor: Number) -> Tensor:
    return ctx.widen(x) if factor == 1 else _binary(BinaryFunction.MULTIPLY, ctx, x, factor)


_ON_BOOL = {
    BinaryFunction.ADD: BinaryFunction.OR,
    BinaryFunction.MAXIMUM: BinaryFunction.OR,
    BinaryFunction.MULTIPLY: BinaryFunction.AND,
    BinaryFunction.MINIMUM: BinaryFunction.AND,
}


def _binary(function: BinaryFunction, ctx: KernelContext, left: Operand, right: Operand) -> Tensor:
    function = _ON_BOOL.get(function, function) if ctx.dtype is ElementType.BOOL else function
    return ctx.builder.binary(function, ctx.widen(left), ctx.widen(right))


for _names, _function in {
    ("mul.out", "mul.Scalar_out"): BinaryFunction.MULTIPLY,
    ("div.out", "div.Scalar_out"): BinaryFunction.DIVIDE,
    ("floor_divide.out",): BinaryFunction.FLOOR_DIVIDE,
    ("remainder.Tensor_out", "remainder.Scalar_out"): BinaryFunction.MODULO,
    ("fmod.Tensor_out", "fmod.Scalar_out"): BinaryFunction.REMAINDER,
    ("pow.Tensor_Tensor_out", "pow.Scalar_out"): BinaryFunction.POWER,
    ("maximum.out",): BinaryFunction.MAXIMUM,
    ("minimum.out",): BinaryFunction.MINIMUM,
    ("bitwise_and.Tensor_out", "bitwise_and.Scalar_out", "logical_and.out"): BinaryFunction.AND,
    ("bitwise_or.Tensor_out", "bitwise_or.Scalar_out", "logical_or.out"): BinaryFunction.OR,
    ("bitwise_xor.Tensor_out", "bitwise_xor.Scalar_out", "logical_xor.out"): BinaryFunction.XOR,
    ("bitwise_left_shift.Tensor_out", "bitwise_left_shift.Tensor_Scalar_out"): BinaryFunction.SHIFT_LEFT,
    ("bitwise_right_shift.Tensor_out", "bitwise_right_shift.Tensor_Scalar_out"): BinaryFunction.SHIFT_RIGHT,
    ("atan2.out",): BinaryFunction.ATAN2,
}.items():
    operator(*_names)(partial(_binary, _function))


@operator("pow.Tensor_Scalar_out")
def power(ctx: KernelContext, x: Tensor, exponent: Number) -> Expr:
    """Some exponents become products or roots, as they do in PyTorch."""
    base = ctx.wide(x)
    match exponent if ctx.dtype.is_float else None:
        case 1:
            return base
        case 2:
            return base.apply(UnaryFunction.SQUARE)
        case 3:
            return base.apply(UnaryFunction.SQUARE) * base
        case 0.5:
            return base.apply(UnaryFunction.SQRT)
        case -0.5:
            return base.apply(UnaryFunction.RSQRT)
        case -1:
            return 1 / base
    return base ** ctx.widen(exponent)


@operator("div.out_mode", "div.Scalar_mode_out")
def divide(ctx: KernelContext, left: Operand, right: Operand, rounding: str | None) -> Tensor:
    if rounding not in (None, "floor", "trunc"):
        raise UnsupportedError(f"the rounding '{rounding}'")
    quotient = _binary(BinaryFunction.FLOOR_DIVIDE if rounding == "floor" else BinaryFunction.DIVIDE, ctx, left, right)
    truncates = rounding == "trunc" and quotient.dtype.is_float
    return ctx.builder.unary(UnaryFunction.TRUNC, quotient) if truncates else quotient


@operator("add.out", "add.Scalar_out")
def add(ctx: KernelContext, left: Operand, right: Operand, alpha: Number) -> Tensor:
    return _binary(BinaryFunction.ADD, ctx, left, _scaled(ctx, right, alpha))


@operator("sub.out", "sub.Scalar_out")
def subtract(ctx: KernelContext, left: Operand, right: Operand, alpha: Number) -> Tensor:
    return _binary(BinaryFunction.SUBTRACT, ctx, left, _scaled(ctx, right, alpha))


@operator("rsub.Scalar_out")
def subtract_from(ctx: KernelContext, x: Tensor, minuend: Number, alpha: Number) -> Tensor:
    return subtract(ctx, minuend, x, alpha)


def _compare(function: Comparison, ctx: KernelContext, left: Tensor, right: Operand) -> Tensor:
    dtype = comparison_type(left, right)
    return ctx.builder.add(ops.Compare(function), ctx.cast(left, dtype), ctx.cast(right, dtype))


def comparison_type(*operands: Operand) -> ElementType:
    """Promotes types as PyTorch does: among floats, or else integers, tensors with axes decide, then scalar tensors."""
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
def where(ctx: KernelContext, condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return ctx.builder.add(ops.Where(), ctx.cast(condition, ElementType.BOOL), ctx.cast(if_true), ctx.cast(if_false))


@operator("masked_fill.Scalar_out")
def masked_fill(ctx: KernelContext, x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return where(ctx, mask, value, x)
