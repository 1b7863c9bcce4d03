"""A request's place in a queue, and which requests may travel to a worker together."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inferd.config.schema import NORMAL_PRIORITY
from inferd.repository.version import Version
from inferd.scheduling.memory.broker import Claim
from inferd.scheduling.queues import Batchable, Ticket
from inferd.scheduling.requests import Request

#: A message to a worker costs more than a tiny run. So waiting requests that take this long together share one.
_BUNDLE_SECONDS = 0.001
_MAX_BUNDLED = 32
_QUICK_SECONDS = 0.001


@dataclass(eq=False, kw_only=True, slots=True)
class QueuedRequest(Ticket):
    """A request from the moment it is queued until it has its outcome. Only the scheduler changes it."""

    version: Version
    request: Request
    #: This gets the `Inference`. It is cancelled if the client has gone.
    outcome: "asyncio.Future[Any]"
    #: It may wait this long for its run. 0 is for ever.
    timeout: float
    claim: Claim
    input_bytes: int
    #: An earlier run was refused so much memory in its worker, or for its reply.
    memory_needed: int = 0
    reply_needed: int = 0
    #: It only waits for its version's state to change.
    is_parked: bool = False
    #: While it runs, this is called if its client goes.
    on_abandoned: Callable[[], None] | None = None
    has_survived_crash: bool = False
    #: If this is true, the others in its batch only travel with it, and each has a run of its own.
    is_bundled: bool = False

    @classmethod
    def of(cls, version: Version, request: Request) -> "QueuedRequest":
        settings = version.settings
        options = request.options
        sequence = options.sequence
        has_state = bool(sequence) and version.description.has_state
        # With a priority of its own, a request of a sequence could overtake the one before it.
        priority = settings.priority if has_state else options.priority or settings.priority
        queued = cls(
            version=version,
            request=request,
            priority=priority,
            outcome=asyncio.get_running_loop().create_future(),
            timeout=options.timeout or settings.timeout,
            claim=Claim(priority, request.arrived),
            input_bytes=sum(tensor.nbytes for tensor in request.inputs),
        )
        if request.task:
            queued.sequence = request.task
            if request.task.is_under_way:
                queued.timeout = 0
        elif sequence and has_state:
            queued.sequence = (version, sequence.id)
        elif settings.queue == "newest" and not request.has_crops:  # Those belong to a frame that is half done.
            queued.stream = (request.method, sequence and sequence.id)
        return queued

    @property
    def is_urgent(self) -> bool:
        return self.priority < NORMAL_PRIORITY

    @property
    def needs_state(self) -> bool:
        """Whether it goes on from state in one worker, and so cannot run in another."""
        task = self.request.task
        return task.is_under_way if task else self.sequence is not None

    @property
    def is_quick(self) -> bool:
        """Whether the last request of its shapes took less time than it takes to suspend a process for it."""
        request = self.request
        recent = self.version.recent
        is_like_last = not (request.picture or request.task) and recent.shapes.get(request.method) == request.shapes
        return is_like_last and recent.seconds.get(request.method, math.inf) < _QUICK_SECONDS

    def hold_up(self) -> None:
        """Has it wait for memory by itself, while those behind it may pass."""
        self.is_held_up = True
        self.batchable = None

    def allow_joining(self) -> None:
        """Lets it join a batch if the model takes those, or else a bundle if its runs are quick."""
        version = self.version
        request = self.request
        if self.sequence or request.has_crops:
            return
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
