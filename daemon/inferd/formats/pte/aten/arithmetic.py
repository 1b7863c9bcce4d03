"""Operators on each element by itself."""

import math
from functools import partial

from inferd.formats.composites.arranging import full, split
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.table import Call, Number, Operand, as_tensor, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction

_ROUNDINGS = ("ceil", "floor", "round", "trunc")
_ANGLES = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")


def _unary(function: UnaryFunction, call: Call, x: Tensor) -> Tensor:
    keeps_integers = function in _ROUNDINGS or (function is UnaryFunction.SIGN and x.dtype is ElementType.BOOL)
    return x if keeps_integers and not x.dtype.is_float else call.builder.unary(function, call.cast(x))


for _name in (*_ROUNDINGS, *_ANGLES, "abs", "sign", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sigmoid"):
    operator(f"{_name}.out")(partial(_unary, UnaryFunction(_name)))
operator("neg.out")(partial(_unary, UnaryFunction.NEGATE))
operator("bitwise_not.out")(partial(_unary, UnaryFunction.NOT))


def _logarithm(base: int, call: Call, x: Tensor) -> Expr:
    """Computes in float64, so that a power of the base gives a whole float32."""
    return call.expr(x).to(ElementType.FLOAT64).apply(UnaryFunction.LOG) / math.log(base)


operator("log2.out")(partial(_logarithm, 2))
operator("log10.out")(partial(_logarithm, 10))


@operator("logit.out")
def logit(call: Call, x: Tensor, margin: float | None) -> Expr:
    chance = call.wide(x)
    if margin is not None and margin >= 0:
        chance = chance.minimum(1 - margin).where(~(chance < margin), margin)
    return (chance / (1 - chance)).apply(UnaryFunction.LOG)


@operator("isnan.out")
def is_nan(call: Call, x: Tensor) -> Expr:
    return call.expr(x).not_equal(x)


@operator("isinf.out")
def is_infinite(call: Call, x: Tensor) -> Expr | Tensor:
    if not x.dtype.is_float:
        return full(call.builder, call.builder.sizes(x), False, ElementType.BOOL)
    return call.expr(x).equal(math.inf) | call.expr(x).equal(-math.inf)


@operator("glu.out")
def gated_linear_unit(call: Call, x: Tensor, dim: int) -> Expr:
    values, gate = split(call.builder, call.widen(x), dim, [(call.length(x, dim) // 2).size] * 2)
    return call.expr(gate).apply(UnaryFunction.SIGMOID) * values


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
        below = (call.wide(x) * input_scale).apply(UnaryFunction.EXPM1) * alpha
        return (below.where(call.wide(x) <= 0, call.wide(x)) * scale).tensor
    # The input's scale belongs to the negative side alone, so it is divided out of the positive one again.
    inner = call.builder.add(ops.Unary(UnaryFunction.ELU, float(alpha * input_scale)), _scaled(call, x, input_scale))
    return _scaled(call, inner, scale / input_scale)


@operator("clamp.out", "hardtanh.out", "clamp.Tensor_out")
def clamp(call: Call, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = call.cast(x)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    match bounds:
        case (int() | float() as lower, int() | float() as upper) if x.dtype.is_float and lower <= upper:
            return call.builder.add(ops.Clamp((float(lower), float(upper))), x)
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
def power(call: Call, x: Tensor, exponent: Number) -> Expr:
    """Some exponents become products or roots, as they do in PyTorch."""
    base = call.wide(x)
    match exponent if call.dtype.is_float else None:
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
    return base ** call.widen(exponent)


@operator("div.out_mode", "div.Scalar_mode_out")
def divide(call: Call, left: Operand, right: Operand, rounding: str | None) -> Tensor:
    if rounding not in (None, "floor", "trunc"):
        raise UnsupportedError(f"the rounding '{rounding}'")
    quotient = _binary(BinaryFunction.FLOOR_DIVIDE if rounding == "floor" else BinaryFunction.DIVIDE, call, left, right)
    truncates = rounding == "trunc" and quotient.dtype.is_float
    return call.builder.unary(UnaryFunction.TRUNC, quotient) if truncates else quotient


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
    dtype = comparison_type(left, right)
    return call.builder.add(ops.Compare(function), call.cast(left, dtype), call.cast(right, dtype))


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
def where(call: Call, condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return call.builder.add(
        ops.Where(), call.cast(condition, ElementType.BOOL), call.cast(if_true), call.cast(if_false)
    )


@operator("masked_fill.Scalar_out")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return where(call, mask, value, x)
