"""The table of operators. A lowering's parameters are its ATen schema, and a file's arguments are held to them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from inferd.formats.pte.memory import Absent, Argument, Symbolic
from inferd.formats.pte.program import Declared
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.shapes import require

Int = int | Symbolic
Number = int | float | Symbolic
Operand = Tensor | Number
Result = Tensor | Absent
_Lowering = TypeVar("_Lowering", bound=Callable[..., Result | Sequence[Result]])


def as_tensor(value: Operand) -> Tensor:
    """A number becomes a scalar of bool, int64 or float64."""
    if isinstance(value, Tensor | Symbolic):
        return value.tensor if isinstance(value, Symbolic) else value
    return Tensor.constant(np.array(value))


def size(value: Int) -> Size:
    return value.tensor if isinstance(value, Symbolic) else int(value)


def sizes(values: Sequence[Int]) -> list[Size]:
    return [size(value) for value in values]


@dataclass(frozen=True)
class Call:
    builder: GraphBuilder
    #: The out tensors. The exporter has done PyTorch's type promotion, and results are converted to these types.
    outputs: Sequence[Declared]

    @property
    def dtype(self) -> ElementType:
        require(self.outputs, "it has no out tensor")
        return self.outputs[0].dtype

    def cast(self, value: Operand, dtype: ElementType | None = None) -> Tensor:
        """To the result's type, unless another is given."""
        if isinstance(value, float) and (dtype or self.dtype).is_float:
            return scalar(value, dtype or self.dtype)
        return self.builder.convert(as_tensor(value), dtype or self.dtype)

    def widen(self, value: Operand) -> Tensor:
        """To the type that PyTorch computes the result in, which is float32 for half precision."""
        return self.cast(value, ElementType.FLOAT32 if self.dtype.is_half else self.dtype)


class Operator:
    def __init__(self, lower: Callable[..., Result | Sequence[Result]]) -> None:
        self._lower = lower
        _, *self._parameters = inspect.signature(lower).parameters.values()
        self.arity = len(self._parameters)

    def __call__(self, call: Call, arguments: Sequence[Argument]) -> Sequence[Result]:
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            if not _fits(argument, parameter.annotation):
                if any(isinstance(part, Symbolic) for part in (argument if isinstance(argument, list) else [argument])):
                    raise UnsupportedError(f"a '{parameter.name}' that is known only at run time")
                raise OperandError(f"'{parameter.name}' cannot be {argument!r}")
        results = self._lower(call, *arguments)
        return [results] if isinstance(results, Tensor | Absent) else results


def _fits(value: object, annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return any(_fits(value, option) for option in get_args(annotation))
    if get_origin(annotation) is list:
        return isinstance(value, list) and all(_fits(part, *get_args(annotation)) for part in value)
    return isinstance(value, int | float if annotation is float else annotation)


#: By qualified name and overload.
OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[_Lowering], _Lowering]:
    """A name without a namespace is in `aten`."""

    def register(lower: _Lowering) -> _Lowering:
        OPERATORS.update({name if "::" in name else f"aten::{name}": Operator(lower) for name in names})
        return lower

    return register
