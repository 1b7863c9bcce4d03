"""The front's side of one worker process, or of one lane of the process that owns the devices."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from inferd.errors import BadRequestError, ProcessError, WrongAnswerError
from inferd.ipc import messages
from inferd.ipc.child import Child, ChildEndedError
from inferd.ipc.shared_memory import TensorBuffer
from inferd.ipc.spawner import Spawner
from inferd.scheduling.served import ServedModel

#: The first includes the start of the spawner.
_SECONDS_FOR_ERRANDS = 60

_ERRORS = {"request": BadRequestError, "ours": ProcessError, "wrong": WrongAnswerError}

_OnDeath = Callable[[ChildEndedError], None]
_OnOwnDeath = Callable[["Worker", ChildEndedError], None]
_Reply = TypeVar("_Reply", bound=messages.Message)
_Result = TypeVar("_Result")


class Worker:
    """It does one chore at a time, in the order in which they were started."""

    def __init__(
        self, connect: Callable[[_OnDeath], Child], on_idle: Callable[[], None], on_death: _OnOwnDeath
    ) -> None:
        with ExitStack() as stack:
            self.inputs, self.outputs = (stack.enter_context(closing(TensorBuffer())) for _ in range(2))
            self._child = connect(lambda error: on_death(self, error))
            self._buffers = stack.pop_all()
        self._on_idle = on_idle
        self._turn = asyncio.Lock()
        self._is_closed = False
        self._chores: set[asyncio.Task[object]] = set()
        #: False for one that is still to be loaded.
        self.models: dict[ServedModel, bool] = {}
        self.started_at = self.active_at = time.monotonic()
        #: When it last ran a request.
        self.served_at = -math.inf

    @classmethod
    def in_one_process(
        cls, spawner: Spawner, role: str, count: int, on_idle: Callable[[], None], on_death: _OnOwnDeath
    ) -> list["Worker"]:
        """Raises `OSError` if there are not enough descriptors."""
        workers = [cls(partial(spawner.spawn, role), on_idle, on_death)]
        far_ends = []
        with ExitStack() as undo:
            undo.callback(workers[0].close)
            for _ in range(count - 1):
                near, far = map(undo.enter_context, socket.socketpair())
                workers.append(cls(partial(workers[0]._child.add_lane, near), on_idle, on_death))
                far_ends.append(far)
            undo.pop_all()
        for worker, next_lane in zip_longest(workers, far_ends):
            worker.start(partial(worker._attach, next_lane))
        return workers

    async def _attach(self, next_lane: socket.socket | None) -> None:
        with next_lane or nullcontext():
            lanes = [next_lane.fileno()] if next_lane else []
            await self.tell(messages.Attach(), [self.inputs.descriptor, self.outputs.descriptor, *lanes])

    @property
    def is_idle(self) -> bool:
        return not self._chores and self._child.is_alive

    def start(self, chore: Callable[[], Awaitable[_Result]]) -> "asyncio.Task[_Result]":
        """Await the task only through a shield: a call that is cancelled ends the process."""

        async def in_turn() -> _Result:
            try:
                async with self._turn:
                    return await chore()
            finally:
                self._chores.remove(task)
                self.active_at = time.monotonic()
                if self._is_closed:
                    self.close()
                self._on_idle()

        self._chores.add(task := asyncio.create_task(in_turn()))
        return task

    async def call(
        self, request: messages.AnyMessage, kind: type[_Reply], seconds: float, descriptors: Sequence[int] = ()
    ) -> _Reply:
        """For chores. Raises `ChildEndedError` if the process dies, or is killed for taking longer."""
        reply, _ = await self._child.call(request, descriptors, seconds)
        if isinstance(reply, messages.Failed):
            raise _ERRORS[reply.fault](reply.reason)
        assert isinstance(reply, kind)
        return reply

    async def tell(self, request: messages.AnyMessage, descriptors: Sequence[int] = ()) -> None:
        """`call`, for what no longer matters if the process has died."""
        with suppress(ProcessError):
            await self.call(request, messages.Done, _SECONDS_FOR_ERRANDS, descriptors)

    def close(self) -> None:
        """Kills the process. Chores that are left fail, and the shared memory goes after the last of them."""
        self._child.close()
        self.models.clear()
        self._is_closed = True
        if not self._chores:
            self._buffers.close()

    async def stop(self) -> None:
        for task in self._chores:
            task.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        self.close()
