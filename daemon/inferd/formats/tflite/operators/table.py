"""The tables of lowerings, which the modules beside this one fill."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.program import ABSENT, Operator
from inferd.formats.tflite.scope import Operands, Scope, Value
from inferd.graph.errors import UnsupportedError

Result = Value | Expr
Lowering = Callable[[Call], Result | Sequence[Result]]
_Lowering = TypeVar("_Lowering", bound=Lowering)

#: By the names that `codes.operator_name` gives.
OPERATORS: dict[str, Lowering] = {}
#: What is used instead where an input or an output is complex.
COMPLEX_OPERATORS: dict[str, Lowering] = {}


def operator(*names: str, table: dict[str, Lowering] = OPERATORS) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        table.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lower(scope: Scope, operator: Operator, operands: Operands) -> list[Value]:
    indices = (index for index in (*operator.inputs, *operator.outputs) if index != ABSENT)
    # One that calls a subgraph only hands its operands on.
    is_complex = not operator.callees and any(scope.subgraph.tensors[index].is_complex for index in indices)
    if is_complex and operator.name not in COMPLEX_OPERATORS:
        raise UnsupportedError("complex numbers")
    return results((COMPLEX_OPERATORS if is_complex else OPERATORS)[operator.name], Call(scope, operator, operands))


def results(lowering: Lowering, call: Call) -> list[Value]:
    given = lowering(call)
    return [x.tensor if isinstance(x, Expr) else x for x in (given if isinstance(given, Sequence) else [given])]
