"""The table of operators. A lowering's parameters are its ATen schema, and a file's arguments are held to them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.pte.memory import Argument, Complex, RuntimeScalar, Uncomputed
from inferd.formats.pte.program import DeclaredTensor
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.shapes import require

Int = int | RuntimeScalar
Number = int | float | RuntimeScalar
Operand = Tensor | Number
Result = Tensor | Complex | Uncomputed
Lowering = Callable[..., Result | Expr | Sequence[Result | Expr]]
_Lowering = TypeVar("_Lowering", bound=Lowering)


def as_tensor(value: Operand) -> Tensor:
    """A number becomes a scalar of bool, int64 or float64."""
    if isinstance(value, Tensor | RuntimeScalar):
        return value.tensor if isinstance(value, RuntimeScalar) else value
    return Tensor.constant(np.array(value))


def size(value: Int) -> Size:
    return value.tensor if isinstance(value, RuntimeScalar) else int(value)


def sizes(values: Sequence[Int]) -> list[Size]:
    return [size(value) for value in values]


@dataclass(frozen=True)
class KernelContext:
    """What the lowering of one ATen operator is given besides its arguments: the builder, and its out tensors."""

    builder: GraphBuilder
    #: These are the out tensors. The exporter has done PyTorch's type promotion, and results are converted to their
    #: types.
    outputs: Sequence[DeclaredTensor]
    #: These are the first argument's axes in the order in which memory holds them, for operators that speak of strides.
    memory_order: tuple[int, ...] = ()

    @property
    def out(self) -> DeclaredTensor:
        require(self.outputs, "it has no out tensor")
        return self.outputs[0]

    @property
    def dtype(self) -> ElementType:
        return self.out.dtype

    def cast(self, value: Operand, dtype: ElementType | None = None) -> Tensor:
        """Converts a value to the result's type, unless another is given."""
        if isinstance(value, float) and (dtype or self.dtype).is_float:
            return scalar(value, dtype or self.dtype)
        return self.builder.convert(as_tensor(value), dtype or self.dtype)

    def widen(self, value: Operand) -> Tensor:
        """Converts a value to the type that PyTorch computes the result in, which is float32 for half precision."""
        return self.cast(value, ElementType.FLOAT32 if self.dtype.is_half else self.dtype)

    def real(self, x: Tensor) -> Tensor:
        """Converts integers to floats that hold them, for operations that take only floats."""
        if x.dtype.is_float:
            return x
        return self.cast(x, ElementType.FLOAT32 if x.dtype.size == 1 else ElementType.FLOAT64)

    def expr(self, value: Operand) -> Expr:
        return Expr(self.builder, as_tensor(value))

    def wide(self, value: Operand) -> Expr:
        return self.expr(self.widen(value))

    def length(self, x: Tensor, axis: int) -> Expr:
        return Expr(self.builder, self.builder.size(x, axis))


class Operator:
    """A lowering, which checks a file's arguments against the annotations of its parameters before it runs.

    With `lifts_scalars`, the lowering sees a tensor of rank 0 as one of shape [1], which has the axis that it needs.
    `mutates` has the positions of the arguments that it writes to. Their new contents follow its results.
    """

    def __init__(self, lower: Lowering, lifts_scalars: bool = False, mutates: tuple[int, ...] = ()) -> None:
        self._lower = lower
        self._lifts_scalars = lifts_scalars
        self.mutates = mutates
        _, *self._parameters = inspect.signature(lower).parameters.values()
        self.arity = len(self._parameters)

    def __call__(self, ctx: KernelContext, arguments: Sequence[Argument]) -> list[Result]:
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            if not _fits(argument, parameter.annotation):
                if holds(argument, RuntimeScalar):
                    raise UnsupportedError(f"a '{parameter.name}' that is known only at run time")
                raise OperandError(f"'{parameter.name}' cannot be {argument!r}")
        if self._lifts_scalars:
            arguments = [ctx.builder.reshape(x, [1]) if isinstance(x, Tensor) and not x.rank else x for x in arguments]
        given = self._lower(ctx, *arguments)
        given_list = given if isinstance(given, Sequence) else [given]
        results = [x.tensor if isinstance(x, Expr) else x for x in given_list]
        if self._lifts_scalars and not ctx.out.sizes:
            return [ctx.builder.reshape(x, []) if isinstance(x, Tensor) else x for x in results]
        return results


def holds(argument: Argument, kind: type) -> bool:
    """Returns whether the argument is of that kind, or is a list with such a member."""
    return any(holds(part, kind) for part in argument) if isinstance(argument, list) else isinstance(argument, kind)


def _fits(value: object, annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return any(_fits(value, option) for option in get_args(annotation))
    if get_origin(annotation) is list:
        return isinstance(value, list) and all(_fits(part, *get_args(annotation)) for part in value)
    return isinstance(value, int | float if annotation is float else annotation)


#: The key is the qualified name with its overload, such as `aten::add.out`.
OPERATORS: dict[str, Operator] = {}


def qualified(name: str) -> str:
    """A name without a namespace is in `aten`."""
    return name if "::" in name else f"aten::{name}"


def operator(
    *names: str, lifts_scalars: bool = False, mutates: tuple[int, ...] = ()
) -> Callable[[_Lowering], _Lowering]:
    def register(lower: _Lowering) -> _Lowering:
        OPERATORS.update({qualified(name): Operator(lower, lifts_scalars, mutates) for name in names})
        return lower

    return register
