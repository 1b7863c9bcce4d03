"""Turns each method of a program, with its delegates and the ATen calls between them, into one graph."""

from collections.abc import Iterator

from inferd.files import ModelFiles
from inferd.formats.pte import aten, metadata
from inferd.formats.pte.blocks import structure
from inferd.formats.pte.container import Container
from inferd.formats.pte.memory import Memory
from inferd.formats.pte.program import DeclaredTensor, KernelCall, Program
from inferd.formats.pte.tracer import MEMORY_OPERATORS, Tracer
from inferd.formats.pte.xnn_graph import Delegate
from inferd.formats.pte.xnn_values import Constants
from inferd.graph import Array, GraphBuilder, Tensor
from inferd.graph.builder import Evaluator
from inferd.graph.errors import UnsupportedError, refuse_all
from inferd.graph.model import Method, Model, Port, Signature

_XNNPACK = "XnnpackBackend"


def read(files: ModelFiles, evaluate: Evaluator) -> Model:
    container = Container(files)
    programs = [Program(table) for table in container.methods]
    constants = Constants(container.named)
    delegates = {
        program: [
            Delegate(container.delegate_payload(table), constants)
            for table in program.delegates
            if table.string(0) == _XNNPACK
        ]
        for program in programs
    }
    refuse_all(feature for program in programs for feature in _missing(program, delegates[program]))
    initial_state: dict[str, Array] = {}
    methods = {
        program.name: _trace(program, delegates[program], container, GraphBuilder(evaluate), initial_state)
        for program in programs
    }
    if "forward" in methods:
        methods["forward"] = metadata.described(methods["forward"], files)
    return Model("executorch", methods, initial_state)


def _missing(program: Program, delegates: list[Delegate]) -> Iterator[str]:
    for table in program.delegates:
        if (backend := table.string(0)) != _XNNPACK:
            yield f"delegate {backend}"
    for delegate in delegates:
        yield from delegate.missing()
    for instruction in program.instructions:
        if not isinstance(instruction, KernelCall):
            continue
        if instruction.operator not in aten.OPERATORS and instruction.operator not in MEMORY_OPERATORS:
            yield f"operator {instruction.operator}"


def _trace(
    program: Program,
    delegates: list[Delegate],
    container: Container,
    builder: GraphBuilder,
    initial_state: dict[str, Array],
) -> Method:
    memory = Memory(program, container, builder)
    tracer = Tracer(program, delegates, builder, memory)
    inputs: dict[Tensor, Port] = {}
    for position, index in enumerate(program.inputs):
        name = f"input_{position}"
        value = program.value(index)
        if isinstance(value, DeclaredTensor):
            if value.is_complex:
                raise UnsupportedError("complex numbers as an input")
            tensor = Tensor(value.dtype, value.shape, name=name)
            inputs[tensor] = Port(name, value.dtype, value.shape, value.sizes if value.is_bounded else None)
            memory.write(index, tensor)
        elif value is not None:
            traced = tracer.tensor(index)
            inputs[traced.with_shape(())] = Port(name, traced.dtype, (), only_value=traced.value.item())

    tracer.run(structure(program))

    outputs = {
        f"output_{position}": tracer.tensor(index)
        for position, index in enumerate(program.outputs)
        if program.value(index) is not None
    }
    memory.check_state()
    for state in memory.state:
        initial_state.setdefault(state.name, state.initial)
    signature = Signature(
        tuple(inputs.values()),
        tuple(Port.of(name, tensor) for name, tensor in outputs.items()),
        tuple(state.name for state in memory.state),
    )
    new_state = [memory.read(state.value) for state in memory.state]
    return Method(
        signature, builder.finish([*inputs, *(state.input for state in memory.state)], [*outputs.values(), *new_state])
    )
