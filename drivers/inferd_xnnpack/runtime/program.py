"""A prepared graph. A request's sizes are one call in C, and its run is another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferd.driver import DeclinedError, Executable, Host, StateBuffer, Turns, UnfitError
from inferd.graph import Array, Node
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.library import check, is_readable, library
from inferd_xnnpack.runtime.linking import Linked, Port
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.views import Region

#: A smaller input is copied, which is quicker than finding out where it lies.
_MIN_BYTES_IN_PLACE = 2**15


class Program(Executable):
    """A model's programs run one at a time, so they share an arena. Each has its own ports."""

    def __init__(self, assembly: Assembly, arena: Arena, host: Host) -> None:
        self._linked = linked = Linked(assembly)
        self.stages = linked.stages
        self._c = linked.struct
        self._pool = assembly.resources.pool
        self._host = host
        self._arena = arena
        self._arena_pointer: Any = None
        self._ports = Arena()
        self._journal = Arena()
        self._kept = [(state.input, state.output, state.axis) for state in assembly.kept]
        kept_inputs = {at for at, _, _ in self._kept}
        self._read = [at for at, port in enumerate(linked.inputs) if port.buffer is not None and at not in kept_inputs]
        #: The values of the symbols for which it has been resized.
        self._sizes: list[int] | None = None
        #: By position: the room in the ports of each input that is read.
        self._staged: dict[int, Array] = {}
        self._outputs: list[Array] = []
        self._run_program = native().run_program
        self._null = library().ffi.NULL
        self._is_fixed = not (linked.sources or self._kept)
        if self._is_fixed:
            self._resize([])

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._run(inputs, self._null)

    def undo(self) -> None:
        native().undo_run(self._c)

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        """The seconds of each stage in one run."""
        seconds = library().ffi.new("double[]", len(self.stages))
        self._run(inputs, seconds)
        return list(seconds)

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> Sequence[Array] | None:
        finished = self._loop(inputs, turns, None)
        return finished and finished[1]

    def run_while(self, inputs: Sequence[Array], turns: Turns, condition: int) -> tuple[int, Sequence[Array]] | None:
        return self._loop(inputs, turns, condition)

    def _run(self, inputs: Sequence[Array], seconds: Any, has_spare_state: bool = False) -> Sequence[Array]:
        outputs = self._outputs
        if not self._is_fixed:
            inputs = [x.copy() if np.may_share_memory(x, self._ports.memory) else x for x in inputs]
            outputs = self._fit(inputs, has_spare_state)
        read = self._take(inputs)
        status = self._run_program(self._ready(), seconds)
        if not status:
            return outputs
        if status == native().DECLINED:
            raise DeclinedError([read.get(at, value) for at, value in enumerate(inputs)])
        if status == native().NOT_IN_PLACE:
            return self._run(inputs, seconds, has_spare_state=True)
        raise self._failure(status)

    def _take(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Tells the program where the inputs are. Returns the arrays that it will read, which it leaves as they are."""
        read = self._staged
        for at, room in self._staged.items():
            value = inputs[at]
            if room.nbytes < _MIN_BYTES_IN_PLACE:
                room[...] = value
            elif is_readable(value) and not np.may_share_memory(value, self._ports.memory):
                read = read | {at: value}
                self._linked.inputs[at].buffer.address = library().pointer(value)
            else:
                room[...] = value
                self._linked.inputs[at].buffer.address = self._null
        return read

    def _ready(self) -> Any:
        """Another program may have moved the arena."""
        if self._arena_pointer is not self._arena.pointer:
            self._c.regions[Region.ARENA] = self._arena_pointer = self._arena.pointer
        self._pool.use(self._host.threads)
        return self._c

    def _failure(self, status: int) -> Exception:
        if status != native().REJECTED:
            check("a run", status)
        stage = self.stages[self._c.failed_stage]
        shared = self._c.environment
        node: Node = stage.nodes[-1]
        problem = stage.rejection.replace("{value}", str(shared.rejected_value))
        return node.blamed(f"{node}: {problem.replace('{size}', str(shared.rejected_size))}")

    def _fit(self, inputs: Sequence[Array], has_spare_state: bool) -> list[Array]:
        """Resizes the program for the inputs if it has to. Returns the arrays that the outputs will be in."""
        sizes = [inputs[at].shape[axis] for at, axis in self._linked.sources]
        if not self._kept:
            if sizes != self._sizes:
                self._resize(sizes)
            return self._outputs
        self._compute(sizes)
        states = {}
        for at, target, axis in self._kept:
            port = self._linked.outputs[target]
            buffer, states[target] = StateBuffer.claim(inputs[at], self._shape_of(port), axis, has_spare_state)
            port.buffer.address = library().ffi.from_buffer(buffer)
            sizes += [] if axis is None else [buffer.shape[axis]]
        self._c.environment.has_spare_state = has_spare_state
        if sizes != self._sizes:
            self._resize(sizes)
        else:
            self._compute(sizes)
        return [states.get(at, output) for at, output in enumerate(self._outputs)]

    def _compute(self, sizes: list[int]) -> None:
        self._linked.registers[0 : len(sizes)] = sizes
        if native().compute_sizes(self._c):
            self._sizes = None
            raise UnfitError

    def _resize(self, sizes: list[int]) -> None:
        self._sizes = None
        self._compute(sizes)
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
        self._staged = {at: self._array_of(self._linked.inputs[at]) for at in self._read}
        for at in self._read:
            self._linked.inputs[at].buffer.address = self._null
        self._outputs = [*map(self._array_of, self._linked.outputs)]
        self._sizes = sizes

    def _shape_of(self, port: Port) -> list[int]:
        registers = self._linked.registers
        return [registers[number] for number in port.shape]

    def _array_of(self, port: Port) -> Array:
        """Kept state is not in the ports, and gets an array that only holds its place."""
        if port.buffer.region == Region.NO_REGION:
            return self._ports.memory
        shape = self._shape_of(port)
        offset = 0 if 0 in shape else port.buffer.offset + self._linked.registers[port.offset] * port.dtype.itemsize
        return np.ndarray(shape, port.dtype, self._ports.memory, offset)

    def _loop(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> tuple[int, list[Array]] | None:
        if self._kept or any(np.may_share_memory(x, self._ports.memory) for x in inputs):
            return None  # if a turn were declined, the caller could not start again from these
        first = [x[0, ...] if at in turns.scanned else x for at, x in enumerate(inputs)]
        outputs = self._fit(first, has_spare_state=False)
        if any(first[at].shape != outputs[source].shape for at, source in turns.fed.items()):
            return None
        for at, room in self._staged.items():
            room[...] = first[at]
            self._linked.inputs[at].buffer.address = self._null
        rows = {at: np.ascontiguousarray(inputs[at]) for at in turns.scanned if at in self._staged}
        stacks = [np.empty((turns.number, *outputs[at].shape), outputs[at].dtype) for at in turns.stacked]
        before = [_transfer(self._staged[at], each) for at, each in rows.items()]
        after = [_transfer(stack, outputs[at]) for stack, at in zip(stacks, turns.stacked, strict=True)]
        after += [
            _transfer(self._staged[at], outputs[source]) for at, source in turns.fed.items() if at in self._staged
        ]
        ffi = library().ffi
        transfers = ffi.new("transfer[]", before + after)
        loop = ffi.new("loop*", (transfers, len(before), len(transfers), turns.number))
        loop.condition = library().pointer(None if condition is None else outputs[condition])
        status = native().run_loop(self._ready(), loop)
        if status == native().DECLINED:
            return None
        if status:
            raise self._failure(status)
        return loop.turns, [*outputs, *(stack[: loop.turns] for stack in stacks)]


def _transfer(target: Array, source: Array) -> tuple[Any, ...]:
    """The one with an axis more moves on by a row at each turn."""
    size = (target if target.ndim < source.ndim else source).nbytes
    steps = size * (target.ndim > source.ndim), size * (source.ndim > target.ndim)
    return library().pointer(target), library().pointer(source), size, *steps
