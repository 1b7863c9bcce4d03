"""Tells the service manager how the daemon is."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from inferd.ipc.spawner import Spawner
from inferd.repository.index import index
from inferd.server.service import Service
from inferd.systemd import ServiceManager

_logger = logging.getLogger(__name__)

_TICK_SECONDS = 2
#: A start or a stop is given this long, beyond the time that it is known to need.
_SECONDS_OF_GRACE = 60


class Supervision:
    """Sends systemd's notifications: ready, reloading, stopping, the status line and the watchdog."""

    def __init__(self, manager: ServiceManager, service: Service, spawner: Spawner) -> None:
        self._manager = manager
        self._service = service
        self._spawner = spawner
        self._has_started = False

    async def run(self) -> None:
        """The watchdog is fed only while the event loop turns and the spawner answers.

        A hung worker and a hung model directory are not its business: the daemon outlives both.
        """
        manager = self._manager
        shown = None
        if not manager.is_listening:
            return
        tick = min(_TICK_SECONDS, manager.watchdog_seconds / 4 or math.inf)
        while not await self._service.repository.wait_until_ready(tick):  # `compile_timeout` bounds each load.
            manager.notify(STATUS=self._status(), EXTEND_TIMEOUT_USEC=_microseconds(_SECONDS_OF_GRACE))
            self._feed_watchdog()
        self._has_started = True
        if not self._service.is_draining:
            manager.notify(READY=1, STATUS=(shown := self._status()))
        while True:
            self._feed_watchdog()
            await asyncio.sleep(tick)
            if (status := self._status()) != shown:
                manager.notify(STATUS=(shown := status))

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """The READY that must end a reload would also end a start, or undo a stop."""
        is_told = self._has_started and not self._service.is_draining
        if is_told:
            self._manager.notify(RELOADING=1, MONOTONIC_USEC=_microseconds(time.monotonic()))
        try:
            yield
        finally:
            if is_told:
                self._manager.notify(READY=1, STATUS=self._status())

    def stopping(self, seconds: float) -> None:
        extension = _microseconds(seconds + _SECONDS_OF_GRACE)
        self._manager.notify(STOPPING=1, STATUS=self._status(), EXTEND_TIMEOUT_USEC=extension)

    def _feed_watchdog(self) -> None:
        if not self._manager.watchdog_seconds:
            return
        if self._spawner.has_answered():
            self._manager.notify(WATCHDOG=1)
        else:
            _logger.warning("the spawner does not answer, so no worker can start; the watchdog is not fed")

    def _status(self) -> str:
        if self._service.is_draining:
            return "Finishing its requests"
        states = Counter(entry.state for entry in index(self._service.catalog))
        ready_first = sorted(states, key=lambda state: state != "READY")
        counts = ", ".join(f"{states[state]} {state.lower()}" for state in ready_first)
        remark = "" if self._service.is_config_current else "; the config is bad, and the one before it is in force"
        return f"Model versions: {counts or 'none'}{remark}"


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
