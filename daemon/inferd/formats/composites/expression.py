"""Python's operators on the tensors of a graph, so that a lowering reads like its formula."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from inferd.graph import ElementType, GraphBuilder, OperandError, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd.graph.shapes import positive_axis, require

Term: TypeAlias = "Expr | Tensor | float"


class Expr:
    """A tensor with its builder. Each operator or method adds a node to that builder, and returns a new `Expr`.

    An `int` given to the constructor becomes an int64 scalar. A number among operands takes the tensor's real type.
    """

    def __init__(self, builder: GraphBuilder, value: Size) -> None:
        self.builder = builder
        self.tensor = value if isinstance(value, Tensor) else scalar(value, ElementType.INT64)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value while the graph is built")

    @property
    def size(self) -> Size:
        """Returns this integer scalar as a `Size`, which is a number if the scalar is constant."""
        return int(self.tensor.value) if self.tensor.is_constant else self.to(ElementType.INT64).tensor

    def add(self, op: ops.Operation, *others: Term) -> "Expr":
        """Adds a node of any operation, with this tensor as its first operand."""
        return Expr(self.builder, self.builder.add(op, self.tensor, *map(self._operand, others)))

    def apply(self, function: UnaryFunction) -> "Expr":
        return self.add(ops.Unary(function))

    def combine(self, function: BinaryFunction, other: Term) -> "Expr":
        return self.add(ops.Binary(function), other)

    def to(self, dtype: ElementType) -> "Expr":
        return Expr(self.builder, self.builder.convert(self.tensor, dtype))

    def maximum(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.MAXIMUM, other)

    def minimum(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.MINIMUM, other)

    def equal(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.EQUAL), other)

    def not_equal(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.NOT_EQUAL), other)

    def where(self, condition: "Expr | Tensor", otherwise: Term) -> "Expr":
        """Takes this tensor where the condition is true, and `otherwise` elsewhere."""
        return Expr(self.builder, self._operand(condition)).add(ops.Where(), self, self._operand(otherwise))

    def checked(self, condition: "Expr", message: str) -> "Expr":
        """Returns this tensor behind a check of the condition.

        A constant condition fails at load, and any other at run time.
        """
        is_settled = condition.tensor.is_constant
        require(not is_settled or condition.tensor.value.all(), message)
        return self if is_settled else self.add(ops.Check(message), condition)

    def reduce(self, function: ops.Reduction, axes: Iterable[int], keep_dims: bool = False) -> "Expr":
        return self.add(ops.Reduce(function, tuple(sorted(map(self._axis, axes))), keep_dims))

    def reshape(self, sizes: Sequence[Size]) -> "Expr":
        return Expr(self.builder, self.builder.reshape(self.tensor, sizes))

    def unsqueeze(self, *axes: int) -> "Expr":
        return Expr(self.builder, self.builder.unsqueeze(self.tensor, axes))

    def transpose(self, permutation: Sequence[int]) -> "Expr":
        return Expr(self.builder, self.builder.transpose(self.tensor, permutation))

    def take(self, axis: int, indices: "Expr | Size") -> "Expr":
        """Gathers along an axis. A scalar index removes the axis. Negative indices count from the end."""
        op = ops.Gather(self._axis(axis))
        return self.add(op, Expr(self.builder, indices) if isinstance(indices, int) else indices)

    def _axis(self, axis: int) -> int:
        return positive_axis(axis, self.tensor.rank)

    def _operand(self, term: Term) -> Tensor:
        if isinstance(term, Expr | Tensor):
            return term.tensor if isinstance(term, Expr) else term
        if not (self.tensor.real_type.is_float or float(term).is_integer()):
            raise OperandError(f"{term} does not fit {self.tensor.dtype}")
        return self.builder.scalar(term, self.tensor.real_type)

    def _reflected(self, function: BinaryFunction, other: Term) -> "Expr":
        return Expr(self.builder, self._operand(other)).combine(function, self)

    def __neg__(self) -> "Expr":
        return self.apply(UnaryFunction.NEGATE)

    def __abs__(self) -> "Expr":
        return self.apply(UnaryFunction.ABS)

    def __invert__(self) -> "Expr":
        return self.apply(UnaryFunction.NOT)

    def __add__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.ADD, other)

    def __radd__(self, other: Tensor | float) -> "Expr":
        return self._reflected(BinaryFunction.ADD, other)

    def __sub__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.SUBTRACT, other)

    def __rsub__(self, other: Tensor | float) -> "Expr":
        return self._reflected(BinaryFunction.SUBTRACT, other)

    def __mul__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.MULTIPLY, other)

    def __rmul__(self, other: Tensor | float) -> "Expr":
        return self._reflected(BinaryFunction.MULTIPLY, other)

    def __truediv__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.DIVIDE, other)

    def __rtruediv__(self, other: Tensor | float) -> "Expr":
        return self._reflected(BinaryFunction.DIVIDE, other)

    def __floordiv__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.FLOOR_DIVIDE, other)

    def __mod__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.MODULO, other)

    def __pow__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.POWER, other)

    def __and__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.AND, other)

    def __or__(self, other: Term) -> "Expr":
        return self.combine(BinaryFunction.OR, other)

    def __lt__(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.LESS), other)

    def __le__(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.LESS_EQUAL), other)

    def __gt__(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.GREATER), other)

    def __ge__(self, other: Term) -> "Expr":
        return self.add(ops.Compare(Comparison.GREATER_EQUAL), other)
