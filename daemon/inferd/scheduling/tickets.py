"""A request's place in a queue, and which requests may travel to a worker together."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from inferd.config.schema import NORMAL_PRIORITY
from inferd.repository.version import Version
from inferd.scheduling.queues import Batchable, Ticket
from inferd.scheduling.requests import Request

#: A message to a worker costs more than a tiny run. So waiting requests that take this long together share one.
_BUNDLE_SECONDS = 0.001
_MAX_BUNDLED = 32


@dataclass(eq=False, kw_only=True, slots=True)
class QueuedRequest(Ticket):
    """A request from the moment it is queued until it has its outcome. Only the scheduler changes it."""

    version: Version
    request: Request
    #: This gets the `Inference`. It is cancelled if the client has gone.
    outcome: "asyncio.Future[Any]"
    #: It may wait this long for its run. 0 is for ever.
    timeout: float
    has_survived_crash: bool = False
    #: If this is true, the others in its batch only travel with it, and each has a run of its own.
    is_bundled: bool = False

    @classmethod
    def of(cls, version: Version, request: Request) -> "QueuedRequest":
        settings = version.settings
        options = request.options
        queued = cls(
            version=version,
            request=request,
            priority=options.priority or settings.priority,
            outcome=asyncio.get_running_loop().create_future(),
            timeout=options.timeout or settings.timeout,
        )
        sequence = options.sequence
        if sequence and version.description.has_state:
            queued.sequence = (version, sequence.id)
            queued.priority = settings.priority  # With its own, a request could overtake the one before it.
        elif settings.queue == "newest":
            queued.stream = (request.method, sequence and sequence.id)
        return queued

    @property
    def is_urgent(self) -> bool:
        return self.priority < NORMAL_PRIORITY

    def allow_joining(self) -> None:
        """Lets it join a batch if the model takes those, or else a bundle if its runs are quick."""
        if self.sequence:
            return
        version = self.version
        request = self.request
        if version.settings.max_batch > 1 and (batchable := _as_part_of_batch(version, request)):
            self.batchable = batchable
        elif not (request.picture or version.device_plan):
            count = _BUNDLE_SECONDS // version.recent.seconds.get(request.method, math.inf)
            if count > 1 and version.recent.shapes[request.method] == request.shapes:
                self.batchable = Batchable(request.method, 1, min(int(count), _MAX_BUNDLED), 0)
                self.is_bundled = True

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def drop_error(self) -> None:
        """Drops its error, whose traceback leads back here. That cycle would keep the request's body in memory."""
        self.outcome = self.outcome.get_loop().create_future()
        self.outcome.cancel()


def _as_part_of_batch(version: Version, request: Request) -> Batchable | None:
    """Gives None for a request that the proof does not cover: its inputs differ in their rows, or one is empty."""
    max_rows = version.max_rows(request.method)
    if max_rows == 1:
        return None
    rows, *other_rows = {shape[0] for shape in request.shapes}
    if other_rows or any(0 in shape for shape in request.shapes):
        return None
    setup = id(request.picture.setup) if request.picture else None
    kind = (request.method, setup, *(shape[1:] for shape in request.shapes))
    return Batchable(kind, rows, max_rows, request.arrived + version.settings.batch_delay)
