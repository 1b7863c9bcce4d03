"""Turns each signature of a model, or else its first subgraph, into a graph."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from inferd.files import ModelFiles
from inferd.formats.flatbuffer import Table
from inferd.formats.tflite.metadata import Metadata
from inferd.formats.tflite.operators import OPERATORS, lower
from inferd.formats.tflite.program import Program, Subgraph
from inferd.formats.tflite.scope import Caller, ModelContext, Value
from inferd.formats.tflite.variables import State
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.builder import Evaluator
from inferd.graph.errors import ModelError, UnsupportedError, refuse_all
from inferd.graph.model import Method, Model, Port, Signature, Vision
from inferd.graph.shapes import common_shape

_UNSUPPORTED_PORT_TYPES = ("complex64", "complex128", "resource", "int4", "uint4", "int2")


def read(files: ModelFiles, evaluate: Evaluator) -> Model:
    program = Program(files.model())
    signatures = {table.string(2): table for table in program.root.tables(7)}
    entries = {name: table.integer(4) for name, table in signatures.items()} or {"forward": 0}
    program.load(entries.values())
    used = {operator.name for subgraph in program.subgraphs.values() for operator in subgraph.operators}
    refuse_all(f"operator {name}" for name in used - OPERATORS.keys())

    context = ModelContext(program, lower)
    _initialize(context, evaluate)
    written_variables = set[str]().union(*(context.variables.written[at] for at in entries.values()))
    reader = _MethodReader(context, evaluate, written_variables)
    while True:
        shapes = reader.state_shapes.copy()
        methods = {name: reader.read(program.subgraphs[at], signatures.get(name)) for name, at in entries.items()}
        if reader.state_shapes == shapes:
            break
    metadata = Metadata(program)
    for name, method in methods.items():
        methods[name] = Method(metadata.described(method, entries[name]), method.graph)
    state = {name for method in methods.values() for name in method.signature.state}
    return Model("tflite", methods, {name: context.variables.initial[name].value for name in sorted(state)})


def _initialize(context: ModelContext, evaluate: Evaluator) -> None:
    """Runs now what CALL_ONCE would run in the first call. The values that it assigns are the initial state."""
    variables = context.variables
    subgraphs = context.program.subgraphs.values()
    calls = (operator for subgraph in subgraphs for operator in subgraph.operators if operator.name == "CALL_ONCE")
    for index in dict.fromkeys(operator.callees[0] for operator in calls):
        state = State(variables.start_of)
        Caller(context, GraphBuilder(evaluate, fold_limit=sys.maxsize), state).invoke(index, [])
        if not all(value.is_constant for value in state.written.values()):
            raise UnsupportedError("CALL_ONCE with a loop or random numbers")
        variables.initial.update(state.written)


class _MethodReader:
    """Makes a `Method` of each signature.

    A variable that no method writes is a constant. The others are state, which all methods share.
    """

    def __init__(self, context: ModelContext, evaluate: Evaluator, mutable: set[str]) -> None:
        self._context = context
        self._evaluate = evaluate
        #: A method that gives a variable another shape frees those dimensions here, and all must be read again.
        self.state_shapes = {name: start.shape for name, start in context.variables.initial.items() if name in mutable}

    def read(self, subgraph: Subgraph, signature: Table | None) -> Method:
        before: dict[str, Tensor] = {}

        def variable(name: str) -> Tensor:
            start = self._context.variables.start_of(name)
            if name in self.state_shapes and name not in before:
                before[name] = Tensor(
                    start.dtype, self.state_shapes[name], start.quantization, is_state=True, name=name
                )
            return before.get(name, start)

        for index in (*subgraph.inputs, *subgraph.outputs):
            if (type_name := subgraph.tensors[index].type_name) in _UNSUPPORTED_PORT_TYPES:
                raise UnsupportedError(f"input or output of type {type_name}")
        builder = GraphBuilder(self._evaluate)
        state = State(variable)
        taken = _names(subgraph, subgraph.inputs, signature.tables(0) if signature else [], "input")
        declared = (subgraph.tensors[index].tensor for index in subgraph.inputs)
        inputs = [Tensor(x.dtype, x.shape, x.quantization, name=name) for x, name in zip(declared, taken, strict=True)]
        outputs = [*map(_tensor, Caller(self._context, builder, state).invoke(subgraph.index, inputs))]
        for name, value in state.written.items():
            self.state_shapes[name] = common_shape(variable(name).shape, value.shape)
        given = _names(subgraph, subgraph.outputs, signature.tables(1) if signature else [], "output")
        ports = tuple(map(Port.of, taken, inputs)), tuple(map(Port.of, given, outputs))
        graph = builder.finish([*inputs, *before.values()], [*outputs, *(state[name] for name in before)])
        return Method(Signature(*ports, state=tuple(before), vision=Vision.of(graph)), graph)


def _tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise ModelError("corrupt file: an output is a resource")
    return value


def _names(subgraph: Subgraph, indices: Sequence[int], entries: list[Table], role: str) -> list[str]:
    """Names a method's ports by its signature, else by their tensors, else by position.

    A file may be stripped of names, or repeat one.
    """
    public = defaultdict(list)
    for entry in reversed(entries):
        public[entry.integer(1)].append(entry.string(0))
    names = [public[index].pop() if public[index] else subgraph.tensors[index].name for index in indices]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{role}_{position}" for position in range(len(names))]
