"""A task with text or speech, which goes on in steps. Other work has its turn between them.

A task's own code is a generator. It yields each run that it needs and gets the outputs back, so it holds no executor
and can be put aside after any run.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec
import numpy as np

from inferd import allowance
from inferd.graph import Array
from inferd.tasks.orders import Event, Summary

if TYPE_CHECKING:
    from inferd.runtime.executor import Executor

#: A step ends with the first run that passes this time.
_STEP_SECONDS = 0.05

_Result = TypeVar("_Result")


class Run(NamedTuple):
    """Asks for a run of a method. The inputs must be the task's own, and not views of a run's outputs."""

    method: str
    inputs: Sequence[Array]
    state: dict[str, Array] | None = None
    #: If this is true, the outputs are copies. Otherwise they are valid only until the task yields again.
    keeps_outputs: bool = False


#: It yields None where it has worked for a while with no run, so that the step may end there.
Steps = Generator[Run | Event | None, Sequence[Array], _Result]


class Progress(msgspec.Struct, frozen=True, array_like=True):
    """What one step has done. If the last event is a `Summary`, the task is over."""

    events: list[Event]
    #: This has the time that was spent in each driver.
    seconds: dict[str, float]
    #: This has the input shapes of each method's last run.
    shapes: dict[str, list[tuple[int, ...]]]

    @property
    def is_last(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], Summary)


class Task:
    """Drives one order's generator. It is for one thread."""

    def __init__(self, steps: Steps[Summary], is_streamed: bool, own_bytes: int) -> None:
        """`own_bytes` is the most that the generator takes between two runs, after its first yield."""
        self._steps = steps
        self._is_streamed = is_streamed
        self._own_bytes = own_bytes
        self._has_begun = False
        #: The first event is passed on at once, so that its time can be measured.
        self._is_awaited = True
        self._pending: Run | None = None
        #: A step that fails leaves its events here for the next.
        self._events: list[Event] = []
        self.state: dict[str, Array] = {}

    def advance(
        self, executor: "Executor", own_work: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Progress:
        """Makes one step. The generator runs inside `own_work`.

        If memory is refused to any step but the first, that step may be made again. Any other error ends the task.
        """
        deadline = time.monotonic() + _STEP_SECONDS
        seconds = defaultdict[str, float](float)
        shapes = {}
        allowance.reserve_memory(self._own_bytes)
        while True:
            executor.host.check_stop()
            outputs: Sequence[Array] = ()
            if run := self._pending:
                outputs = _outputs_of(run, executor)
                shapes[run.method] = [x.shape for x in run.inputs]
                for driver, spent in executor.seconds.items():
                    seconds[driver] += spent
            with own_work():
                is_over = self._resume(outputs)
            if is_over or (self._events and self._is_awaited) or time.monotonic() > deadline:
                if self._events:
                    self._is_awaited = self._is_streamed
                events = self._events
                self._events = []
                return Progress(events, dict(seconds), shapes)

    def close(self) -> None:
        self._steps.close()

    def _resume(self, outputs: Sequence[Array]) -> bool:
        """Goes on to the next run or pause, and returns whether the task has ended instead."""
        try:
            yielded = self._send(outputs)
            while not (yielded is None or isinstance(yielded, Run)):
                self._events.append(yielded)
                yielded = self._send(())
        except StopIteration as end:
            self._events.append(end.value)
            return True
        self._pending = yielded
        if yielded and yielded.state is not None:
            self.state = yielded.state
        return False

    def _send(self, outputs: Sequence[Array]) -> Run | Event | None:
        if not self._has_begun:
            self._has_begun = True
            return next(self._steps)
        # A generator cannot go on after an error, so what it takes has been reserved beforehand.
        with allowance.reserved_already():
            return self._steps.send(outputs)


def _outputs_of(run: Run, executor: "Executor") -> Sequence[Array]:
    if not run.keeps_outputs:
        return executor.run(run.method, run.inputs, run.state)
    copies = list[Array]()
    executor.run(run.method, run.inputs, run.state, lambda outputs: copies.extend(map(np.array, outputs)))
    return copies
