"""Turns an assembly into the `program` struct of `interface.h`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferd.graph import Tensor
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.library import library
from inferd_xnnpack.runtime.registers import Registers
from inferd_xnnpack.runtime.views import Buffer, View


class Port(NamedTuple):
    """An input or an output. Its sizes and its offset are numbers of registers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    #: A `buffer` struct. An input has none if only its shape is read.
    buffer: Any


class Linked:
    """Raises `UnboundSizeError` if some size does not follow from those of the inputs."""

    def __init__(self, assembly: Assembly) -> None:
        graph = assembly.graph
        origins = assembly.shapes.origins
        outputs = assembly.outputs()
        positions = {x: at for at, x in enumerate(graph.inputs)}
        bound = {symbol: at for symbol, at in origins.items() if at.tensor in positions and not at.is_element}
        #: For each of the first registers: the input and the axis whose size it takes. The capacities follow them.
        self.sources = [(positions[origin.tensor], origin.position) for origin in bound.values()]
        self._registers = Registers([*bound, *(state.capacity for state in assembly.kept if state.capacity)])
        self._retained: list[object] = []
        self.stages = assembly.stages
        self.struct = library().ffi.new("program*")

        numbers = self._link_buffers(outputs)
        self.inputs = [self._port(*pair, numbers) for pair in zip(graph.inputs, assembly.inputs, strict=True)]
        self.outputs = [self._port(*pair, numbers) for pair in zip(graph.outputs, outputs, strict=True)]
        self._link_stages(numbers)
        self._attach("conditions", "int32_t", [*map(self._registers.holding, assembly.conditions)], "condition_count")
        self._attach("instructions", "size_instruction", self._registers.instructions, "instruction_count")
        self.registers = self.struct.registers = library().ffi.new("int64_t[]", self._registers.initial)
        self.struct.environment.pool = assembly.resources.pool.handle
        self.struct.environment.threads = assembly.resources.pool.size

    def _link_buffers(self, outputs: Sequence[View]) -> dict[Buffer, int]:
        """Returns their numbers."""
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        used = [[view for _, view in stage.pointers] for stage in self.stages]
        for position, views in enumerate([*used, outputs]):
            for view in views:
                first.setdefault(view.buffer, position)
                last[view.buffer] = position
        records = [
            (x.region, self._registers.holding(x.count), x.element_bytes, start, last[x], library().pointer(x.constant))
            for x, start in first.items()
        ]
        self._attach("buffers", "buffer", records, "buffer_count")
        self._retained += [buffer.constant for buffer in first]
        return {buffer: number for number, buffer in enumerate(first)}

    def _link_stages(self, numbers: dict[Buffer, int]) -> None:
        holding = self._registers.holding
        sizes = [(field, holding(value)) for stage in self.stages for field, value in stage.sizes]
        views = (pair for stage in self.stages for pair in stage.pointers)
        pointers = [(field, holding(view.offset), numbers[view.buffer]) for field, view in views]
        self._attach("sizes", "patch", sizes, "size_count")
        self._attach("pointers", "patch", pointers, "pointer_count")
        self._attach("stages", "stage", [(x.resize, x.run, x.context) for x in self.stages], "stage_count")
        for stage in self.stages:
            stage.sizes.clear()
            stage.pointers.clear()

    def _port(self, x: Tensor, view: View, numbers: dict[Buffer, int]) -> Port:
        buffer = self.struct.buffers[numbers[view.buffer]] if view.buffer in numbers else None
        holding = self._registers.holding
        return Port(x.dtype.numpy, tuple(map(holding, view.shape)), holding(view.offset), buffer)

    def _attach(self, field: str, element: str, values: Sequence[object], count_field: str) -> None:
        self._retained.append(array := library().ffi.new(f"{element}[]", values))
        setattr(self.struct, field, array)
        setattr(self.struct, count_field, len(values))
