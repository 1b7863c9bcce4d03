"""Turns a builder's stages into the `program` struct of `interface.h`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferd.graph import Tensor
from inferd.graph.lifetimes import lifetimes
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.library import library
from inferd_xnnpack.runtime.registers import Registers
from inferd_xnnpack.runtime.views import Buffer, View


class Port(NamedTuple):
    """An input or an output of a program. Its shape and its offset are register numbers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    #: This is its `buffer` struct, or None for an input of which only the shape is read.
    buffer: Any


class LinkedProgram:
    """The C structs of a finished program, and the arrays that they point into. Only its `Program` changes them.

    Linking raises `UnboundSizeError` if some size does not follow from those of the inputs.
    """

    def __init__(self, builder: ProgramBuilder) -> None:
        graph = builder.graph
        origins = builder.shapes.origins
        outputs = builder.outputs()
        positions = {x: at for at, x in enumerate(graph.inputs)}
        bound = {
            symbol: origin for symbol, origin in origins.items() if origin.tensor in positions and not origin.is_element
        }
        #: Each of the first registers takes the size of this input along this axis. The states' capacities follow them.
        self.symbol_sources = [(positions[origin.tensor], origin.position) for origin in bound.values()]
        capacities = [state.capacity for state in builder.states if state.capacity]
        self._registers = Registers([*bound, *capacities])
        self._retained: list[object] = []
        self.stages = builder.stages
        self.struct = library().ffi.new("program*")

        numbers = self._link_buffers(outputs)
        self.inputs = [self._port(*pair, numbers) for pair in zip(graph.inputs, builder.inputs, strict=True)]
        self.outputs = [self._port(*pair, numbers) for pair in zip(graph.outputs, outputs, strict=True)]
        self._link_stages(numbers)
        conditions = [self._registers.register_of(condition) for condition in builder.conditions]
        self._attach("conditions", "int32_t", conditions, "condition_count")
        self._attach("instructions", "size_instruction", self._registers.instructions, "instruction_count")
        self.registers = self.struct.registers = library().ffi.new("int64_t[]", self._registers.initial)
        self.struct.environment.pool = builder.resources.pool.handle
        self.struct.environment.threads = builder.resources.pool.size

    def _link_buffers(self, outputs: Sequence[View]) -> dict[Buffer, int]:
        """Returns the number of each buffer. The outputs are alive past the last stage."""
        uses = [[view.buffer for _, view in stage.pointers] for stage in self.stages]
        uses.append([view.buffer for view in outputs])
        lifetime_of = lifetimes(uses)
        records = []
        for buffer, (first, last) in lifetime_of.items():
            count = self._registers.register_of(buffer.count)
            address = library().pointer(buffer.constant)
            records.append((buffer.region, count, buffer.element_bytes, first, last, address))
            self._retained.append(buffer.constant)
        self._attach("buffers", "buffer", records, "buffer_count")
        return {buffer: number for number, buffer in enumerate(lifetime_of)}

    def _link_stages(self, numbers: dict[Buffer, int]) -> None:
        register_of = self._registers.register_of
        sizes = [(field, register_of(value)) for stage in self.stages for field, value in stage.sizes]
        views = (pair for stage in self.stages for pair in stage.pointers)
        pointers = [(field, register_of(view.offset), numbers[view.buffer]) for field, view in views]
        self._attach("sizes", "relocation", sizes, "size_count")
        self._attach("pointers", "relocation", pointers, "pointer_count")
        self._attach("stages", "stage", [(x.resize, x.run, x.context) for x in self.stages], "stage_count")
        for stage in self.stages:
            stage.sizes.clear()
            stage.pointers.clear()

    def _port(self, x: Tensor, view: View, numbers: dict[Buffer, int]) -> Port:
        buffer = self.struct.buffers[numbers[view.buffer]] if view.buffer in numbers else None
        register_of = self._registers.register_of
        return Port(x.dtype.numpy, tuple(map(register_of, view.shape)), register_of(view.offset), buffer)

    def _attach(self, field: str, element: str, values: Sequence[object], count_field: str) -> None:
        array = library().ffi.new(f"{element}[]", values)
        self._retained.append(array)
        setattr(self.struct, field, array)
        setattr(self.struct, count_field, len(values))
