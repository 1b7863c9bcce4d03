"""The tables of lowerings, which the modules beside this one fill."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.program import ABSENT, Operator
from inferd.formats.tflite.scope import Operands, Scope, Value
from inferd.graph.errors import UnsupportedError

Result = Value | Expr
Lowering = Callable[[TfliteNode], Result | Sequence[Result]]
_Lowering = TypeVar("_Lowering", bound=Lowering)

#: The keys are the names that `codes.operator_name` gives.
OPERATORS: dict[str, Lowering] = {}
#: These lowerings replace an operator's own where an input or an output is complex.
COMPLEX_OPERATORS: dict[str, Lowering] = {}


def operator(*names: str, table: dict[str, Lowering] = OPERATORS) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        table.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lower(scope: Scope, operator: Operator, operands: Operands) -> list[Value]:
    indices = (index for index in (*operator.inputs, *operator.outputs) if index != ABSENT)
    # An operator that calls a subgraph only hands its operands on.
    is_complex = not operator.callees and any(scope.subgraph.tensors[index].is_complex for index in indices)
    if is_complex and operator.name not in COMPLEX_OPERATORS:
        raise UnsupportedError("complex numbers")
    table = COMPLEX_OPERATORS if is_complex else OPERATORS
    return results(table[operator.name], TfliteNode(scope, operator, operands))


def results(lowering: Lowering, node: TfliteNode) -> list[Value]:
    given = lowering(node)
    given_list = given if isinstance(given, Sequence) else [given]
    return [x.tensor if isinstance(x, Expr) else x for x in given_list]
