"""The table of operators."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.values import Value

#: A lowering returns a result for each output, in order. Those that nothing reads may be None, or left off the end.
Results = Value | Expr | Sequence[Value | Expr | None]
_Lowering = TypeVar("_Lowering", bound=Callable[[OnnxNode], Results])

#: The key is the operator's name, after its domain and a dot unless that is the default domain.
OPERATORS: dict[str, Callable[[OnnxNode], Results]] = {}


def operator(*names: str) -> Callable[[_Lowering], _Lowering]:
    def register(lower: _Lowering) -> _Lowering:
        OPERATORS.update(dict.fromkeys(names, lower))
        return lower

    return register
