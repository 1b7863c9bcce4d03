"""Operations on each element by itself. Operands broadcast as NumPy's do."""

import enum
from typing import TYPE_CHECKING

from inferd.graph.enums import ElementType
from inferd.graph.ops.base import Activated, Bounds, Operation, require_float, require_same_type
from inferd.graph.quantization import Encoding
from inferd.graph.shapes import broadcast_shapes, require, same_dim
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Node

_TRANSCENDENTAL_COST = 8
_NIBBLES = (ElementType.INT4, ElementType.UINT4)


class Convert(Operation, frozen=True):
    """Changes the encoding: a cast, which truncates towards zero, or any change of quantisation."""

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(x.real_type, x.shape, known=x.known)

    def can_encode(self, inferred: Tensor, encoding: Encoding) -> bool:
        return True


class Reinterpret(Operation, frozen=True):
    """Gives the same stored integers under the output's quantisation parameters, or under none."""

    element_cost = 0

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(x.dtype, x.shape)

    def can_encode(self, inferred: Tensor, encoding: Encoding) -> bool:
        return encoding.dtype is inferred.dtype


class Bitcast(Operation, frozen=True):
    """Reads the same little-endian bytes as another type.

    A narrower type adds a last axis, and a wider one removes it.
    """

    element_cost = 0

    dtype: ElementType

    def infer(self, x: Tensor) -> Tensor:
        require(not x.quantization and {x.dtype, self.dtype}.isdisjoint(_NIBBLES), "it takes whole, plain bytes")
        if x.dtype.size >= self.dtype.size:
            parts = x.dtype.size // self.dtype.size
            return Tensor(self.dtype, x.shape if parts == 1 else (*x.shape, parts))
        require(x.rank, "the input must not be a scalar")
        same_dim(x.shape[-1], self.dtype.size // x.dtype.size, "the last axis and the ratio of the widths")
        return Tensor(self.dtype, x.shape[:-1])


class UnaryFunction(enum.StrEnum):
    """The functions that `Unary` can apply."""

    ABS = "abs"
    NEGATE = "negate"
    SQUARE = "square"
    SIGN = "sign"
    CEIL = "ceil"
    FLOOR = "floor"
    ROUND = "round"  # ties to even
    TRUNC = "trunc"
    NOT = "not"  # logical for bool, bitwise for integers
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    EXP = "exp"
    LOG = "log"
    EXPM1 = "expm1"
    LOG1P = "log1p"
    SOFTPLUS = "softplus"  # log(1 + exp(x))
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    SINH = "sinh"
    COSH = "cosh"
    ASINH = "asinh"
    ACOSH = "acosh"
    ATANH = "atanh"
    ERF = "erf"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    HARD_SWISH = "hard_swish"
    ELU = "elu"  # alpha * (exp(x) - 1) below zero
    LEAKY_RELU = "leaky_relu"  # alpha * x below zero


_EXACT = frozenset(map(UnaryFunction, ("abs", "negate", "square", "sign", "ceil", "floor", "round", "trunc")))


class Unary(Operation, frozen=True):
    """Applies a function to each element. Only ELU and leaky ReLU read `alpha`."""

    function: UnaryFunction
    alpha: float = 0.0

    @property
    def label(self) -> str:
        return self.function

    def infer(self, x: Tensor) -> Tensor:
        if self.function is UnaryFunction.NOT:
            require(not x.real_type.is_float, "it takes integers or bool")
        elif self.function not in _EXACT or x.dtype is ElementType.BOOL:
            require_float(x)
        return Tensor(x.real_type, x.shape)

    def work(self, node: "Node") -> int:
        return super().work(node) * (1 if self.function in _EXACT else _TRANSCENDENTAL_COST)


class Clamp(Operation, frozen=True):
    """Limits each element to the bounds."""

    bounds: Bounds

    def infer(self, x: Tensor) -> Tensor:
        require_float(x)
        require(self.bounds[0] <= self.bounds[1], f"the range {self.bounds} is empty")
        return Tensor(x.real_type, x.shape)


class BinaryFunction(enum.StrEnum):
    """The functions that `Binary` can apply."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"  # integers truncate towards zero
    FLOOR_DIVIDE = "floor_divide"
    MODULO = "modulo"  # has the divisor's sign
    REMAINDER = "remainder"  # has the dividend's sign
    POWER = "power"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    PRELU = "prelu"  # the first operand, times the second where it is negative
    AND = "and"  # these three are logical for bool, bitwise for integers
    OR = "or"
    XOR = "xor"
    SHIFT_LEFT = "shift_left"  # a count that is negative, or not below the width, shifts every bit out
    SHIFT_RIGHT = "shift_right"  # likewise; it keeps the sign
    ATAN2 = "atan2"


_BITWISE = frozenset((BinaryFunction.AND, BinaryFunction.OR, BinaryFunction.XOR))


class Binary(Activated, frozen=True):
    """Applies a function to each pair of elements."""

    function: BinaryFunction

    @property
    def label(self) -> str:
        return self.function

    def infer(self, left: Tensor, right: Tensor) -> Tensor:
        require_same_type(left, right)
        if self.function in _BITWISE:
            require(not left.real_type.is_float, "it takes integers or bool")
        elif self.function in (BinaryFunction.SHIFT_LEFT, BinaryFunction.SHIFT_RIGHT):
            require(left.real_type.is_integer, "it takes integers")
        elif self.function is BinaryFunction.ATAN2:
            require_float(left)
        else:
            require(left.dtype is not ElementType.BOOL, "it takes numbers")
        return Tensor(left.real_type, broadcast_shapes(left.shape, right.shape))


class Comparison(enum.StrEnum):
    """The tests that `Compare` can apply."""

    EQUAL = "equal"
    NOT_EQUAL = "not_equal"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    GREATER = "greater"
    GREATER_EQUAL = "greater_equal"


class Compare(Operation, frozen=True):
    """Compares each pair of elements, and gives bools."""

    function: Comparison

    @property
    def label(self) -> str:
        return self.function

    def infer(self, left: Tensor, right: Tensor) -> Tensor:
        require_same_type(left, right)
        return Tensor(ElementType.BOOL, broadcast_shapes(left.shape, right.shape))


class Where(Operation, frozen=True):
    """Takes each element from `if_true` where the condition is true, and from `if_false` elsewhere."""

    def infer(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        require(condition.dtype is ElementType.BOOL, "the condition must be bool")
        require_same_type(if_true, if_false)
        return Tensor(if_true.real_type, broadcast_shapes(condition.shape, if_true.shape, if_false.shape))
