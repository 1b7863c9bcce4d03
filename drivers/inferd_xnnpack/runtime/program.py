"""A prepared graph. A request's sizes are one call in C, and its run is another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferd.driver import DeclinedError, Executable, Host, StateBuffer, StoppedError, UnfitError, reserve_memory
from inferd.graph import Array
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.library import check, is_readable, library
from inferd_xnnpack.runtime.linking import LinkedProgram, Port
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.views import Region

#: A smaller input is copied, which is quicker than finding out where it lies.
_MIN_BYTES_IN_PLACE = 2**15


class Program(Executable):
    """A list of stages that C runs in one call. Only the thread that runs the model may call it.

    A model's programs run one at a time, so they share an arena. Each has its own memory for inputs and outputs.
    """

    def __init__(self, builder: ProgramBuilder, arena: Arena, host: Host) -> None:
        self._linked = linked = LinkedProgram(builder)
        self.stages = linked.stages
        self._c = linked.struct
        self._pool = builder.resources.pool
        self._host = host
        self._arena = arena
        self._arena_pointer: Any = None
        self._stop_flag: memoryview | None = None
        self._ports = Arena()
        self._journal = Arena()
        self._in_place_states = [(state.input, state.output, state.axis) for state in builder.states]
        state_inputs = {state.input for state in builder.states}
        self._read_inputs = [
            at for at, port in enumerate(linked.inputs) if port.buffer is not None and at not in state_inputs
        ]
        #: These are the capacities that the buffers of growing states had in the last run.
        self._capacities = [0 for state in builder.states if state.capacity]
        #: The registers have been computed for these values of the symbols.
        self._computed_for: list[int] | None = None
        #: The stages and the memory have been resized for these values of the symbols.
        self._resized_for: list[int] | None = None
        #: Each input that is read has an array in the ports that it can be copied to. The keys are positions.
        self._staged: dict[int, Array] = {}
        self._outputs: list[Array] = []
        self._run_program = native().run_program
        self._null = library().ffi.NULL
        self._is_fixed = not (linked.symbol_sources or self._in_place_states)
        if self._is_fixed:
            self._resize([])
            arena.populate()  # The program may be a branch, which first runs long after its memory was reserved.

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, self._null)

    def undo(self) -> None:
        native().undo_run(self._c)

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        """Runs once, and returns the seconds that each stage took."""
        seconds = library().ffi.new("double[]", len(self.stages))
        self._run(inputs, seconds)
        return list(seconds)

    def _run(self, inputs: Sequence[Array], seconds: Any, has_spare_state: bool = False) -> Sequence[Array]:
        outputs = self._outputs
        if not self._is_fixed:
            inputs = [x.copy() if np.may_share_memory(x, self._ports.memory) else x for x in inputs]
            outputs = self._fit(inputs, has_spare_state)
        read = self._bind_inputs(inputs)
        status = self._run_program(self._prepared_struct(), seconds)
        if not status:
            return outputs
        if status == native().DECLINED:
            raise DeclinedError([read.get(at, value) for at, value in enumerate(inputs)])
        if status == native().NOT_IN_PLACE:
            return self._run(inputs, seconds, has_spare_state=True)
        raise self._failure(status)

    def _bind_inputs(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Tells the program where the inputs are. Returns the arrays that it will read, which it leaves as they are."""
        read = self._staged
        for at, staged in self._staged.items():
            value = inputs[at]
            if staged.nbytes < _MIN_BYTES_IN_PLACE:
                staged[...] = value
            elif is_readable(value) and not np.may_share_memory(value, self._ports.memory):
                read = read | {at: value}
                self._linked.inputs[at].buffer.address = library().pointer(value)
            else:
                staged[...] = value
                self._linked.inputs[at].buffer.address = self._null
        return read

    def _prepared_struct(self) -> Any:
        """Returns the struct to run. Another program may have moved the arena since the last run."""
        if self._arena_pointer is not self._arena.pointer:
            self._c.regions[Region.ARENA] = self._arena_pointer = self._arena.pointer
        if self._stop_flag is not self._host.stop_flag:
            self._stop_flag = self._host.stop_flag
            self._c.stop_flag = library().ffi.from_buffer(self._stop_flag)
        self._pool.use(self._host.threads)
        return self._c

    def _failure(self, status: int) -> Exception:
        if status == native().STOPPED:
            return StoppedError()
        if status != native().REJECTED:
            check("a run", status)
        stage = self.stages[int(self._c.failed_stage)]
        environment = self._c.environment
        node = stage.rejecting_node
        assert node
        problem = stage.rejection.replace("{value}", str(environment.rejected_value))
        problem = problem.replace("{size}", str(environment.rejected_size))
        return node.blamed(f"{node}: {problem}")

    def _fit(self, inputs: Sequence[Array], has_spare_state: bool) -> list[Array]:
        """Resizes the program for the inputs if it has to. Returns the arrays that the outputs will be in."""
        sizes = [inputs[at].shape[axis] for at, axis in self._linked.symbol_sources]
        if not self._in_place_states:
            if sizes != self._resized_for:
                self._resize(sizes)
            return self._outputs
        # The shapes of the next states do not depend on the capacities, which seldom change.
        self._compute_registers(sizes + self._capacities)
        states = self._claim_states(inputs, has_spare_state)
        symbols = sizes + self._capacities
        if symbols == self._resized_for:
            self._compute_registers(symbols)
        else:
            self._resize(symbols)
        reserve_memory(self._c.environment.journal_bytes)  # The rows that it overwrites may never have been touched.
        return [states.get(at, output) for at, output in enumerate(self._outputs)]

    def _claim_states(self, inputs: Sequence[Array], has_spare_state: bool) -> dict[int, Array]:
        """Points the program at each state's buffer. Returns the next states by their positions among the outputs."""
        states = {}
        capacities = []
        for at, target, axis in self._in_place_states:
            port = self._linked.outputs[target]
            buffer, states[target] = StateBuffer.claim(inputs[at], self._shape_of(port), axis, has_spare_state)
            port.buffer.address = library().ffi.from_buffer(buffer)
            if axis is not None:
                capacities.append(buffer.shape[axis])
        self._capacities = capacities
        self._c.environment.has_spare_state = has_spare_state
        return states

    def _compute_registers(self, symbols: list[int]) -> None:
        """Does nothing if the registers already follow from these values of the symbols."""
        if symbols == self._computed_for:
            return
        self._linked.registers[0 : len(symbols)] = symbols
        if native().compute_sizes(self._c):
            self._computed_for = self._resized_for = None
            raise UnfitError
        self._computed_for = symbols

    def _resize(self, symbols: list[int]) -> None:
        self._resized_for = None
        self._compute_registers(symbols)
        self._pool.use(self._pool.size)  # XNNPACK sizes tiles and scratch memory by this, so that runs can have fewer
        status = native().resize_program(self._c)
        if status == native().UNFIT:
            raise UnfitError
        check("resizing", status)
        self._arena.reserve(self._c.region_bytes[Region.ARENA])
        self._ports.reserve(self._c.region_bytes[Region.PORTS])
        self._journal.reserve(self._c.environment.journal_bytes)
        self._c.regions[Region.PORTS] = self._ports.pointer
        self._c.environment.journal = self._journal.pointer
        self._staged = {at: self._array_of(self._linked.inputs[at]) for at in self._read_inputs}
        for at in self._read_inputs:
            self._linked.inputs[at].buffer.address = self._null
        self._outputs = [*map(self._array_of, self._linked.outputs)]
        self._resized_for = symbols

    def _shape_of(self, port: Port) -> list[int]:
        registers = self._linked.registers
        return [registers[number] for number in port.shape]

    def _array_of(self, port: Port) -> Array:
        """In-place state is not in the ports, and gets an array that only holds its place."""
        if port.buffer.region == Region.NO_REGION:
            return self._ports.memory
        shape = self._shape_of(port)
        start = self._linked.registers[port.offset] * port.dtype.itemsize
        offset = 0 if 0 in shape else port.buffer.offset + start
        return np.ndarray(shape, port.dtype, self._ports.memory, offset)
