"""The one queue of jobs. It runs one at a time, so that a board has to fit only one compiler."""

import asyncio
import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence

from inferd.errors import NoRoomError
from inferd.timers import is_set_within

#: A job can also fall due by the clock, or because a request has shown the shapes of the inputs.
_SECONDS_BETWEEN_LOOKS = 1
#: After a job has left its memory to requests, all measuring waits this long.
_PAUSE_SECONDS = 30


class JobKind(enum.IntEnum):
    """Lower kinds run first. A device is tried last, since it has to beat the CPU at its best."""

    LOAD = 0
    TUNE = 1
    PLACE = 2


class Job(ABC):
    """One piece of work for one subject. It deals with its own failures, so that one model cannot hold up others."""

    def __init__(self, kind: JobKind, subject: Hashable) -> None:
        #: Jobs with the same key are the same job.
        self.key = (kind, subject)
        self.kind = kind

    async def measure(self) -> None:  # noqa: B027 (a load has nothing to measure)
        """Does the long part that nobody waits for. It may be cancelled, and must then leave nothing behind.

        It raises `NoRoomError` if requests need the memory, and is then begun again later.
        """

    @abstractmethod
    async def apply(self) -> None:
        """Changes what is served. It is never cut short. Clients wait for a load, so all of that is done here."""


class JobQueue:
    """Holds the jobs that are due, by kind and then in the order in which they fell due.

    `find_due` states all of them anew each time, so a job that has lost its point leaves the queue by itself.
    """

    def __init__(self, find_due: Callable[[], Awaitable[Sequence[Job]]], on_done: Callable[[Job], None]) -> None:
        self._find_due = find_due
        self._on_done = on_done
        self._due: dict[tuple[JobKind, Hashable], Job] = {}
        self._changed = asyncio.Event()
        #: Until then, only loads run.
        self._paused_until = 0.0

    def wake(self) -> None:
        """Says that other jobs may be due now."""
        self._changed.set()

    async def run(self) -> None:
        while True:
            job = await self._first()
            if not job:
                await is_set_within(self._changed, _SECONDS_BETWEEN_LOOKS)
            elif job.kind is JobKind.LOAD or await self._measure(job):
                self._due.pop(job.key, None)  # If it falls due again, it waits behind the others.
                await job.apply()
                self._on_done(job)

    async def _first(self) -> Job | None:
        self._changed.clear()
        is_paused = time.monotonic() < self._paused_until
        due = {job.key: job for job in await self._find_due() if job.kind is JobKind.LOAD or not is_paused}
        waiting_already = {key: due[key] for key in self._due if key in due}
        self._due = waiting_already | due
        return min(self._due.values(), key=lambda job: job.kind, default=None)

    async def _measure(self, job: Job) -> bool:
        """Returns false if the job had to give way, or is no longer due. A later turn begins anew."""
        task = asyncio.create_task(job.measure())
        task.add_done_callback(lambda _: self.wake())
        try:
            while not task.done():
                await self._changed.wait()
                first = await self._first()
                if job.key not in self._due or (first and first.kind is JobKind.LOAD):
                    break
        finally:
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            return False
        if isinstance(task.exception(), NoRoomError):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return False
        task.result()
        return True
