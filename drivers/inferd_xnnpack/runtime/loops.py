"""Runs all turns of a scan or a loop in one call to C."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferd.driver import Turns
from inferd.graph import Array
from inferd_xnnpack.runtime.library import library
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.program import Program


class _Transfer(NamedTuple):
    """A copy that is made at each turn. An end that has one more axis than the other moves on by a row each time."""

    target: Array
    source: Array

    def as_struct(self) -> tuple[Any, ...]:
        target, source = self
        size = target.nbytes if target.ndim < source.ndim else source.nbytes
        target_stride = size if target.ndim > source.ndim else 0
        source_stride = size if source.ndim > target.ndim else 0
        return library().pointer(target), library().pointer(source), size, target_stride, source_stride


class LoopingProgram(Program):
    """A program that can be the body of a loop. Where it returns None, the caller runs the turns one by one."""

    def run_turns(self, inputs: Sequence[Array], turns: Turns) -> Sequence[Array] | None:
        finished = self._run_loop(inputs, turns, None)
        return None if finished is None else finished[1]

    def run_while(self, inputs: Sequence[Array], turns: Turns, condition: int) -> tuple[int, Sequence[Array]] | None:
        return self._run_loop(inputs, turns, condition)

    def _run_loop(self, inputs: Sequence[Array], turns: Turns, condition: int | None) -> tuple[int, list[Array]] | None:
        outputs = self._stage_first_turn(inputs, turns)
        if outputs is None:
            return None
        stacks = [np.empty((turns.number, *outputs[at].shape), outputs[at].dtype) for at in turns.stacked]
        staged = self._staged
        before = [_Transfer(staged[at], np.ascontiguousarray(inputs[at])) for at in turns.scanned if at in staged]
        after = [_Transfer(stack, outputs[at]) for stack, at in zip(stacks, turns.stacked, strict=True)]
        after += [_Transfer(staged[at], outputs[source]) for at, source in turns.fed.items() if at in staged]

        ffi = library().ffi
        transfers = ffi.new("transfer[]", [transfer.as_struct() for transfer in before + after])
        loop = ffi.new("loop*", (transfers, len(before), len(transfers), turns.number))
        loop.condition = library().pointer(None if condition is None else outputs[condition])
        status = native().run_loop(self._prepared_struct(), loop)
        if status == native().DECLINED:
            return None
        if status:
            raise self._failure(status)
        return loop.turns, [*outputs, *(stack[: loop.turns] for stack in stacks)]

    def _stage_first_turn(self, inputs: Sequence[Array], turns: Turns) -> list[Array] | None:
        """Copies the first turn's inputs in. Returns the outputs' arrays, or None if C cannot run this loop."""
        if self._in_place_states or any(np.may_share_memory(x, self._ports.memory) for x in inputs):
            return None  # If a turn were declined, the caller could not start again from these inputs.
        first = [x[0, ...] if at in turns.scanned else x for at, x in enumerate(inputs)]
        outputs = self._fit(first, has_spare_state=False)
        if any(first[at].shape != outputs[source].shape for at, source in turns.fed.items()):
            return None
        for at, staged in self._staged.items():
            staged[...] = first[at]
            self._linked.inputs[at].buffer.address = self._null
        return outputs
