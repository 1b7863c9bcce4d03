"""A prepared graph: its stages, bound to their memory once, so that a run is one call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inferd.driver import DeclinedError, Executable, Host, Turns
from inferd.graph import Array, Graph, Tensor
from inferd_xnnpack.arena import Arena, lay_out
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import allocate, check, is_readable, library
from inferd_xnnpack.stage import Stage
from inferd_xnnpack.threads import ThreadPool

#: A smaller input is copied, which is quicker than finding out where it lies.
_LEAST_BYTES_IN_PLACE = 2**15


def _bytes_of(x: Tensor | Stage) -> int:
    return x.scratch_bytes if isinstance(x, Stage) else math.prod(x.fixed_shape) * x.dtype.size


def _transfer(target: Array, source: Array) -> tuple[Any, ...]:
    """The one with an axis more moves on by a row at each turn."""
    size = (target if target.ndim < source.ndim else source).nbytes
    steps = size * (target.ndim > source.ndim), size * (source.ndim > target.ndim)
    return library().pointer(target), library().pointer(source), size, *steps


class Program(Executable):
    """It declines a run in which one of its range checks fails."""

    def __init__(self, graph: Graph, stages: Sequence[Stage], arena: Arena, pool: ThreadPool, host: Host) -> None:
        self.stages, self._pool, self._host = stages, pool, host
        # Pages that are never written, such as those of an input that is read in place, take no memory.
        buffers = {x: allocate(x.fixed_shape, x.dtype.numpy) for x in graph.inputs + graph.outputs}
        self._inputs, self._outputs = [(x, buffers[x]) for x in graph.inputs], [buffers[y] for y in graph.outputs]
        uses: list[list[Tensor | Stage]] = [
            [*(x for x in stage.tensors if x not in buffers), stage] for stage in stages
        ]
        offsets, size = lay_out(uses, {x: _bytes_of(x) for used in uses for x in used})
        self._memory = arena.memory(size)
        self._pointers: dict[Tensor | Stage, Any] = {x: library().pointer(buffer) for x, buffer in buffers.items()}
        self._pointers.update({x: library().pointer(self._memory) + offset for x, offset in offsets.items()})
        for stage in stages:
            stage.bind(self._pointers)
        self._table = library().ffi.new("stage[]", [(stage.function, stage.context) for stage in stages])
        self._run_stages, self._null = glue().run_stages, library().ffi.NULL

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        self._run(inputs, self._null)
        return self._outputs

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> Sequence[Array] | None:
        buffers, outputs = [buffer for _, buffer in self._inputs], self._outputs
        if any(map(self._is_own_output, inputs)):
            return None  # if a turn were declined, the caller could not start again from these
        for at, ((tensor, buffer), value) in enumerate(zip(self._inputs, inputs, strict=True)):
            self._move(tensor, buffer)
            if at not in turns.scanned:
                buffer[...] = value
        rows = {at: np.ascontiguousarray(inputs[at]) for at in turns.scanned}
        stacks = [np.empty((turns.number, *outputs[at].shape), outputs[at].dtype) for at in turns.stacked]
        before = [_transfer(buffers[at], each) for at, each in rows.items()]
        after = [_transfer(stack, outputs[at]) for stack, at in zip(stacks, turns.stacked, strict=True)]
        after += [_transfer(buffers[at], outputs[source]) for at, source in turns.fed.items()]
        self._pool.use(self._host.threads)
        stages, transfers = (self._table, len(self.stages), self._pool.handle), before + after
        status = glue().run_turns(*stages, turns.number, transfers, len(before), len(transfers))
        if status == glue().OUT_OF_RANGE:
            return None
        check("a loop", status)
        return [*outputs, *stacks]

    def timed(self, inputs: Sequence[Array]) -> list[float]:
        """The seconds of each stage in one run."""
        seconds = library().ffi.new("double[]", len(self.stages))
        self._run(inputs, seconds)
        return list(seconds)

    def _run(self, inputs: Sequence[Array], seconds: Any) -> None:
        in_place: dict[Tensor, Array] = {}
        for (tensor, buffer), value in zip(self._inputs, inputs, strict=True):
            if buffer.nbytes < _LEAST_BYTES_IN_PLACE:
                buffer[...] = value
            elif is_readable(value) and not self._is_own_output(value):
                in_place[tensor] = value
                self._move(tensor, value)
            else:
                buffer[...] = value
                self._move(tensor, buffer)
        self._pool.use(self._host.threads)
        if status := self._run_stages(self._table, len(self.stages), self._pool.handle, seconds):
            if status == glue().OUT_OF_RANGE:
                raise DeclinedError([in_place.get(tensor, buffer) for tensor, buffer in self._inputs])
            check("a run", status)

    def _is_own_output(self, value: Array) -> bool:
        return any(np.may_share_memory(value, output) for output in self._outputs)

    def _move(self, tensor: Tensor, place: Array) -> None:
        if (pointer := library().pointer(place)) != self._pointers[tensor]:
            self._pointers[tensor] = pointer
            for stage in self.stages:
                if tensor in stage.tensors:
                    stage.bind(self._pointers)
