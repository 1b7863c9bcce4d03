"""What persists between calls: resource variables, and the tensors that recurrent operators update in place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inferd.formats.tflite.program import ABSENT, Operator, Program, Subgraph
from inferd.graph import ElementType, Tensor
from inferd.graph.errors import UnsupportedError


@dataclass(frozen=True)
class Handle:
    """The value of a resource tensor. Which variable it names is always known while the model is read."""

    name: str

    @classmethod
    def of(cls, operator: Operator) -> "Handle":
        return cls(f"resource {operator.options.string('container')!r} {operator.options.string('shared_name')!r}")


class Variables:
    """What can be told of a program's variables without lowering it.

    After it is made, only the reader changes it, by adding the initial values that CALL_ONCE assigns.
    """

    def __init__(self, program: Program) -> None:
        #: Each variable starts as a constant, which is zeros unless a CALL_ONCE sets it.
        self.initial: dict[str, Tensor] = {}
        #: For each subgraph, this names the tensors that are state.
        self.tensors: dict[int, dict[int, str]] = {}
        #: For each subgraph, this names all the variables that a call of it may change.
        self.written: dict[int, set[str]] = {}
        #: These operators only give a tensor that is state its initial value. No call runs them.
        self.initializers: set[Operator] = set()
        subgraphs = program.subgraphs.values()
        self._resources = {
            Handle.of(op).name for graph in subgraphs for op in graph.operators if op.name == "VAR_HANDLE"
        }
        for subgraph in subgraphs:
            self.tensors[subgraph.index] = self._find_tensors(subgraph)
            self.written[subgraph.index] = {*self.tensors[subgraph.index].values(), *self._find_writes(subgraph)}

    def start_of(self, name: str) -> Tensor:
        if name not in self.initial:
            raise UnsupportedError("a variable that has no initial value and no declared type")
        return self.initial[name]

    def _find_tensors(self, subgraph: Subgraph) -> dict[int, str]:
        """Names the tensors that are state: those marked as variables, and read before anything writes them."""
        seen = {ABSENT, *subgraph.inputs}
        names = {}
        starts: dict[int, Tensor] = {}
        for operator in subgraph.operators:
            if start := _dequantized_start(subgraph, operator):
                self.initializers.add(operator)
                starts[operator.outputs[0]] = start
                continue
            for index in operator.inputs:
                if index not in seen and subgraph.tensors.is_variable(index):
                    if subgraph.tensors[index].tensor.is_constant:
                        raise UnsupportedError("TFLite variable tensor with stored contents")
                    names[index] = f"tensor {index} of subgraph {subgraph.index}"
                    self.initial[names[index]] = starts.get(index) or subgraph.tensors[index].cleared
                seen.add(index)
            seen.update(operator.outputs)
        return names

    def _find_writes(self, subgraph: Subgraph) -> set[str]:
        handles: dict[tuple[int, ...], str] = {}
        written: set[str] = set()
        callees: set[int] = set()
        writes_any = False  # through a handle that is an input or a result
        for operator in subgraph.operators:
            name = handles.get(operator.inputs[:1])
            if operator.name == "VAR_HANDLE":
                handles[operator.outputs] = Handle.of(operator).name
            elif operator.name in ("READ_VARIABLE", "ASSIGN_VARIABLE") and name:
                for index in (operator.inputs[1:] + operator.outputs)[:1]:
                    self.initial.setdefault(name, subgraph.tensors[index].cleared)
            if operator.name == "ASSIGN_VARIABLE":
                written.update([name] if name else [])
                writes_any |= not name
            elif operator.name != "CALL_ONCE":
                callees.update(operator.callees)
        return written.union(*(self.written[callee] for callee in callees), self._resources if writes_any else ())


def _dequantized_start(subgraph: Subgraph, operator: Operator) -> Tensor | None:
    """Returns the first state that a float16 model stores behind a DEQUANTIZE. LiteRT runs that only once."""
    if operator.name != "DEQUANTIZE" or not len(operator.inputs) == len(operator.outputs) == 1:
        return None
    if not subgraph.tensors.is_variable(operator.outputs[0]):
        return None
    source, target = (subgraph.tensors[index].tensor for index in (*operator.inputs, *operator.outputs))
    if not (source.is_constant and source.real_type.is_float and target.dtype is ElementType.FLOAT32):
        return None
    with np.errstate(all="ignore"):
        return Tensor.constant(source.real_value().astype(np.float32))


class State:
    """The values of the variables at one place in a method. The lowerings at that place assign to `written`."""

    def __init__(self, before: Callable[[str], Tensor]) -> None:
        self._before = before
        self.written: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.written.get(name) or self._before(name)

    def fork(self) -> "State":
        """Returns the state for a branch or a loop, whose writes stay its own."""
        return State(self.__getitem__)
