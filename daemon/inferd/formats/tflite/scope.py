"""Lowers a subgraph. One that is called from several places is lowered at each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from inferd.formats.common import error_context
from inferd.formats.tflite.program import ABSENT, Operator, Program, Subgraph
from inferd.formats.tflite.tensors import DeclaredTensor
from inferd.formats.tflite.variables import Handle, State, Variables
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import ModelError
from inferd.graph.limits import MAX_NESTING, MAX_NODES
from inferd.graph.shapes import require

Value: TypeAlias = Tensor | Handle
#: None is an optional input that is left out.
Operands: TypeAlias = Sequence[Value | None]
Lower: TypeAlias = Callable[["Scope", Operator, Operands], Sequence[Value]]

#: Each operator of a file may be lowered this often, on average. That keeps the time of a load linear in the file.
_MAX_USES = 256


class ModelContext:
    """What all the scopes of one model share. Each call of a subgraph takes from its budget, through `charge`."""

    def __init__(self, program: Program, lower: Lower) -> None:
        self.program = program
        self.variables = Variables(program)
        self.lower = lower
        size = sum(map(_size, program.subgraphs.values()))
        self._limit = self._left = min(_MAX_USES * size, 4 * MAX_NODES)

    def charge(self, subgraph: Subgraph) -> None:
        self._left -= _size(subgraph)
        if self._left < 0:
            raise ModelError(f"the calls of its subgraphs expand to more than the limit of {self._limit} steps")


def _size(subgraph: Subgraph) -> int:
    return 1 + len(subgraph.inputs) + len(subgraph.outputs) + len(subgraph.operators)


@dataclass(frozen=True)
class Caller:
    """A place from which subgraphs are called, with the builder and the values of the variables there."""

    context: ModelContext
    builder: GraphBuilder
    state: State
    depth: int = 0

    def invoke(self, index: int, arguments: Sequence[Value]) -> list[Value]:
        if self.depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
        subgraph = self.context.program.subgraphs[index]
        self.context.charge(subgraph)
        require(len(arguments) == len(subgraph.inputs), f"subgraph {index} takes {len(subgraph.inputs)} inputs")
        return Scope(replace(self, depth=self.depth + 1), subgraph).run(arguments)

    def within(self, body: GraphBuilder) -> "Caller":
        """Returns the caller for the body of a branch or a loop, which must return the variables that it changes."""
        return replace(self, builder=body, state=self.state.fork())

    def assign(self, name: str, value: Tensor) -> None:
        start = self.context.variables.start_of(name)
        require((value.dtype, value.rank) == (start.dtype, start.rank), f"{value} cannot replace the variable {start}")
        self.state.written[name] = self.builder.reinterpret(value, start.encoding)


class Scope:
    """The values of a subgraph's tensors during one call of it. Only `run` and `TfliteNode.update` assign to them."""

    def __init__(self, caller: Caller, subgraph: Subgraph) -> None:
        self.caller = caller
        self.subgraph = subgraph
        self._variables = caller.context.variables.tensors[subgraph.index]
        self._values: dict[int, Value] = {}
        #: Each tensor that an operator gave has that operator, and the operands that it read.
        self.producers: dict[int, tuple[Operator, Operands]] = {}

    def run(self, arguments: Sequence[Value]) -> list[Value]:
        for index, argument in zip(self.subgraph.inputs, arguments, strict=True):
            self[index] = argument
        for operator in self.subgraph.operators:
            if operator in self.caller.context.variables.initializers:
                continue
            # An operator has no name, and goes by its first result.
            name = next((self.subgraph.tensors.name(index) for index in operator.outputs if index != ABSENT), "")
            with error_context(operator.name, name), self.caller.builder.naming(name):
                operands = [None if index == ABSENT else self[index] for index in operator.inputs]
                results = self.caller.context.lower(self, operator, operands)
                # Outputs past the results are scratch space, which nothing may read.
                for index, result in zip(operator.outputs, results, strict=False):
                    if index != ABSENT:
                        self[index] = result
                        self.producers[index] = (operator, operands)
        return [self[index] for index in self.subgraph.outputs]

    def __getitem__(self, index: int) -> Value:
        if index in self._variables:
            return self.caller.state[self._variables[index]]
        if value := self._values.get(index):
            return value
        if (tensor := self.subgraph.tensors[index].tensor).is_constant:
            return tensor
        raise ModelError(f"corrupt file: tensor {index} is read before it is written")

    def __setitem__(self, index: int, value: Value) -> None:
        if isinstance(value, Tensor):
            value = _stored(self.caller.builder, value, self.subgraph.tensors[index])
            self.caller.builder.name_tensor(value, self.subgraph.tensors[index].name)
            if index in self._variables:
                self.caller.assign(self._variables[index], value)
        self._values[index] = value
        self.producers.pop(index, None)


def _stored(builder: GraphBuilder, value: Tensor, declared: DeclaredTensor) -> Tensor:
    """Gives a value its tensor's encoding.

    Real numbers are quantised, and integers are copied whatever their scale was.
    """
    encoding = declared.tensor.encoding
    require(not declared.is_complex or value.shape[-1:] == (2,), f"{value} is not a tensor of complex numbers")
    if value.dtype is encoding.dtype:
        return builder.reinterpret(value, encoding)
    require(value.dtype.is_float and encoding.quantization, f"it gives {value} for a tensor of {encoding}")
    return builder.convert(value, encoding)
