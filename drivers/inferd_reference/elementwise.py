"""Kernels that work on each element by itself."""

import math
from collections.abc import Callable

import numpy as np

from inferd.graph import Array, OperandError, Tensor, ops
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd_reference.kernel import kernel

# Abramowitz and Stegun 7.1.26, whose error of 1.5e-7 is about one ULP of a float32 near 1.
_ERF_P = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _erf(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.asarray(np.vectorize(math.erf, [np.float64])(x))
    size = np.abs(x, dtype=np.float64)
    tail = np.polyval(_ERF_COEFFICIENTS, 1 / (1 + _ERF_P * size)) * np.exp(-size * size)
    # Near zero that error is large beside the value, and the Taylor series is exact.
    near_zero = 2 / math.sqrt(math.pi) * size * np.polyval((-1 / 42, 1 / 10, -1 / 3, 1), size * size)
    return np.asarray(np.copysign(np.where(size < 0.2, near_zero, 1 - tail), x), x.dtype)


_UNARY: dict[UnaryFunction, Callable[[Array], Array]] = {
    UnaryFunction.ABS: np.abs,
    UnaryFunction.NEGATE: np.negative,
    UnaryFunction.SQUARE: np.square,
    UnaryFunction.SIGN: np.sign,
    UnaryFunction.CEIL: np.ceil,
    UnaryFunction.FLOOR: np.floor,
    UnaryFunction.ROUND: np.round,
    UnaryFunction.TRUNC: np.trunc,
    UnaryFunction.NOT: np.invert,
    UnaryFunction.SQRT: np.sqrt,
    UnaryFunction.RSQRT: lambda x: 1 / np.sqrt(x),
    UnaryFunction.EXP: np.exp,
    UnaryFunction.LOG: np.log,
    UnaryFunction.SIN: np.sin,
    UnaryFunction.COS: np.cos,
    UnaryFunction.EXPM1: np.expm1,
    UnaryFunction.LOG1P: np.log1p,
    UnaryFunction.SOFTPLUS: lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    UnaryFunction.TAN: np.tan,
    UnaryFunction.ASIN: np.arcsin,
    UnaryFunction.ACOS: np.arccos,
    UnaryFunction.ATAN: np.arctan,
    UnaryFunction.SINH: np.sinh,
    UnaryFunction.COSH: np.cosh,
    UnaryFunction.ASINH: np.arcsinh,
    UnaryFunction.ACOSH: np.arccosh,
    UnaryFunction.ATANH: np.arctanh,
    UnaryFunction.ERF: _erf,
    UnaryFunction.TANH: np.tanh,
    UnaryFunction.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    UnaryFunction.GELU: lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    UnaryFunction.GELU_TANH: lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    UnaryFunction.HARD_SWISH: lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


@kernel(ops.Unary)
def unary(op: ops.Unary, x: Array) -> Array:
    if op.function is UnaryFunction.ELU:
        return np.where(x < 0, op.alpha * np.expm1(x), x)
    if op.function is UnaryFunction.LEAKY_RELU:
        return np.where(x < 0, op.alpha * x, x)
    return _UNARY[op.function](x)


@kernel(ops.Convert, ops.Reinterpret)
def same_values(op: ops.Operation, x: Array) -> Array:
    """These operations only change how the operand is read and how the output is stored."""
    return x


@kernel(ops.Bitcast)
def bitcast(op: ops.Bitcast, x: Array) -> Array:
    shape = op.infer(Tensor.constant(x)).fixed_shape
    return np.ascontiguousarray(x).reshape(-1).view(op.dtype.numpy).reshape(shape)


@kernel(ops.Clamp)
def clamp(op: ops.Clamp, x: Array) -> Array:
    return np.clip(x, *op.bounds)


def _is_integer(x: Array) -> bool:
    return x.dtype.kind != "f"


def _divide(left: Array, right: Array) -> Array:
    return np.asarray((left - np.fmod(left, right)) // right if _is_integer(left) else left / right)


def _power(base: Array, exponent: Array) -> Array:
    if not _is_integer(base):
        return np.asarray(base**exponent)
    # Truncated towards zero, a negative power leaves something only of 1 and -1.
    is_zero = (exponent < 0) & (np.abs(base) != 1)
    natural_exponent = np.where(exponent < 0, exponent % 2, exponent)
    return np.where(is_zero, 0, base**natural_exponent)


_BINARY: dict[BinaryFunction, Callable[[Array, Array], Array]] = {
    BinaryFunction.ADD: np.add,
    BinaryFunction.SUBTRACT: np.subtract,
    BinaryFunction.MULTIPLY: np.multiply,
    BinaryFunction.DIVIDE: _divide,
    BinaryFunction.FLOOR_DIVIDE: np.floor_divide,
    BinaryFunction.MODULO: np.mod,
    BinaryFunction.REMAINDER: np.fmod,
    BinaryFunction.POWER: _power,
    BinaryFunction.MAXIMUM: np.maximum,
    BinaryFunction.MINIMUM: np.minimum,
    BinaryFunction.PRELU: lambda x, slope: np.where(x < 0, x * slope, x),
    BinaryFunction.AND: np.bitwise_and,
    BinaryFunction.OR: np.bitwise_or,
    BinaryFunction.XOR: np.bitwise_xor,
    BinaryFunction.SHIFT_LEFT: np.left_shift,
    BinaryFunction.SHIFT_RIGHT: np.right_shift,
    BinaryFunction.ATAN2: np.arctan2,
}
_DIVISIONS = (BinaryFunction.DIVIDE, BinaryFunction.FLOOR_DIVIDE, BinaryFunction.MODULO, BinaryFunction.REMAINDER)


@kernel(ops.Binary)
def binary(op: ops.Binary, left: Array, right: Array) -> Array:
    if op.function in _DIVISIONS and _is_integer(right) and not right.all():
        raise OperandError("an integer is divided by zero")
    return _BINARY[op.function](left, right)


@kernel(ops.Compare)
def compare(op: ops.Compare, left: Array, right: Array) -> Array:
    return _COMPARISONS[op.function](left, right)


_COMPARISONS: dict[Comparison, Callable[[Array, Array], Array]] = {
    Comparison.EQUAL: np.equal,
    Comparison.NOT_EQUAL: np.not_equal,
    Comparison.LESS: np.less,
    Comparison.LESS_EQUAL: np.less_equal,
    Comparison.GREATER: np.greater,
    Comparison.GREATER_EQUAL: np.greater_equal,
}


@kernel(ops.Where)
def where(op: ops.Where, condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)
