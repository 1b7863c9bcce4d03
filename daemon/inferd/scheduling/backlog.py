"""The requests that have no answer yet: who gets into a queue, and who leaves one without a run."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from inferd.errors import DeadlineError, DroppedError, VersionFailedError
from inferd.repository.version import Version, VersionState
from inferd.scheduling.queues import Queues
from inferd.scheduling.tickets import QueuedRequest
from inferd.timers import call_at


class Backlog:
    """Applies `max_queue`, `queue`, `timeout` and the shedding for heat. The `Dispatcher` takes requests from it."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a request that could not start may be able to."""
        #: These hold a handle on their version, and wait for a worker.
        self.queues = Queues[QueuedRequest]()
        #: These wait for a version that gives no handles now. They never run, and are only told when to ask again.
        self._parked = Queues[QueuedRequest]()
        #: These are the waiting and the running ones, oldest first.
        self.unanswered: dict[QueuedRequest, None] = {}
        self._on_change = on_change
        self.lowest_priority_served = math.inf

    def waiting(self, version: Version) -> int:
        return self.queues.waiting(version) + self._parked.waiting(version)

    def check_room(self, version: Version) -> None:
        """Raises `DroppedError` if the version's queue is full."""
        limit = version.settings.max_queue
        if self.waiting(version) >= limit:
            raise DroppedError("queue_full", f"{limit} requests are waiting for '{version.name}' (max_queue)")

    def add(self, queued: QueuedRequest) -> None:
        """Queues it for a worker, or raises why not. `outcome_of` must follow."""
        if queued.version.failure:
            raise _failure_of(queued.version)
        self._enter(self.queues, queued)

    def park(self, queued: QueuedRequest) -> None:
        """Has it wait until its version's state changes, or raises why not. `outcome_of` must follow."""
        queued.is_parked = True
        self._enter(self._parked, queued)

    async def outcome_of(self, queued: QueuedRequest) -> Any:
        """If this is cancelled, a request that is waiting leaves its queue, and one that runs is stopped."""
        timers = []
        if queued.timeout:
            deadline = queued.request.arrived + queued.timeout
            timers.append(call_at(deadline, lambda: self._leave(queued, DeadlineError(queued.timeout))))
        if queued.batchable and not queued.is_bundled and queued.version.settings.batch_delay:
            timers.append(call_at(queued.batchable.due, self._on_change))
        try:
            return await queued.outcome
        except asyncio.CancelledError:
            self._leave(queued)
            if queued.on_abandoned:
                queued.on_abandoned()
            raise
        except Exception:
            queued.drop_error()
            raise
        finally:
            del self.unanswered[queued]
            for timer in timers:
                timer.cancel()

    def run_again(self, queued: QueuedRequest) -> bool:
        """Puts a request whose run has failed at the front of its queue. Returns false if it is too late for that."""
        if queued.version.failure:
            queued.fail(_failure_of(queued.version))
        elif queued.timeout and time.monotonic() > queued.request.arrived + queued.timeout:
            queued.fail(DeadlineError(queued.timeout))
        if queued.outcome.done():
            return False
        self.queues.push(queued, at_front=True)
        return True

    def dismiss(self, queued: QueuedRequest, error: Exception | None = None) -> bool:
        """Takes it out of its queue, and fails it if there is an error. Returns false if it is not waiting."""
        was_waiting = self.queues.remove(queued) or self._parked.remove(queued)
        if was_waiting and error:
            queued.fail(error)
        return was_waiting

    def on_version_change(self, version: Version) -> None:
        """Lets the requests go on that waited for this version's state, and fails those that it cannot run."""
        if version.failure:
            for queued in self.queues:
                if queued.version is version:
                    self.dismiss(queued, _failure_of(version))
        if version.state not in (VersionState.PAUSED, VersionState.DAMAGED):
            for queued in self._parked:
                if queued.version is version and self.dismiss(queued) and not queued.outcome.done():
                    queued.outcome.set_result(None)

    def shed(self, lowest_priority_served: float) -> None:
        """Refuses the priorities past this one from now on, also for requests that are waiting."""
        self.lowest_priority_served = lowest_priority_served
        for queued in [*self.queues, *self._parked]:
            if queued.priority > lowest_priority_served:
                self.dismiss(queued, self._too_hot())
        self._on_change()

    def give_up(self, reason: str) -> None:
        """Fails every request, also those that are running."""
        for queued in self.unanswered:
            self.dismiss(queued)
            queued.fail(DroppedError("stopping", reason))

    def _enter(self, queues: Queues[QueuedRequest], queued: QueuedRequest) -> None:
        if queued.priority > self.lowest_priority_served:
            raise self._too_hot()
        if queued.stream and (older := queues.supersede(queued)):
            older.fail(DroppedError("superseded", 'a newer frame has taken its place (queue = "newest")'))
        else:
            if not ((task := queued.request.task) and task.is_under_way):
                self.check_room(queued.version)
            queues.push(queued)
        self.unanswered[queued] = None

    def _leave(self, queued: QueuedRequest, error: Exception | None = None) -> None:
        if self.dismiss(queued, error):
            self._on_change()  # Those behind it may not have to wait for what it did.

    def _too_hot(self) -> DroppedError:
        limit = self.lowest_priority_served
        return DroppedError("heat", f"the board is too hot for priorities past {limit} (scheduler.max_temperature)")


def _failure_of(version: Version) -> VersionFailedError:
    return VersionFailedError(f"model '{version.name}' is unavailable: {version.failure}")
