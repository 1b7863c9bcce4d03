"""Lets tiny requests gather while a message with others like them is under way, as Nagle's algorithm does."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from inferd.repository.version import Version
from inferd.scheduling.batches import Batch
from inferd.timers import call_at

#: A message to a worker costs the front about this much. Less work than that gains nothing from a second worker.
_MESSAGE_SECONDS = 0.0002
#: A bundle that has been under way for this long has stalled, and nothing waits for it any more.
_MAX_WAIT = 0.005


@dataclass
class _InFlight:
    """The bundle that a version started last."""

    batch: Batch
    overdue_at: float
    #: This is set once something waits for the bundle.
    timer: asyncio.TimerHandle | None = None


class Coalescer:
    """Knows each version's bundle that is under way. Only the `Dispatcher` uses it."""

    def __init__(self, on_overdue: Callable[[], None]) -> None:
        self._on_overdue = on_overdue
        self._in_flight: dict[Version, _InFlight] = {}

    def holds_back(self, bundle: Batch, now: float) -> bool:
        """Whether the bundle should wait for the one before it, and so be joined by more requests."""
        head = bundle[0]
        earlier = self._in_flight.get(head.version)
        if not earlier or now >= earlier.overdue_at or head.is_urgent:
            return False
        if len(bundle) * head.version.recent.seconds[head.request.method] > _MESSAGE_SECONDS:
            return False
        earlier.timer = earlier.timer or call_at(earlier.overdue_at, self._on_overdue)
        return True

    def note_start(self, bundle: Batch, now: float) -> None:
        self._forget(bundle[0].version)
        self._in_flight[bundle[0].version] = _InFlight(bundle, now + _MAX_WAIT)

    def note_end(self, bundle: Batch) -> None:
        last = self._in_flight.get(bundle[0].version)
        if last and last.batch is bundle:
            self._forget(bundle[0].version)

    def _forget(self, version: Version) -> None:
        last = self._in_flight.pop(version, None)
        if last and last.timer:
            last.timer.cancel()
