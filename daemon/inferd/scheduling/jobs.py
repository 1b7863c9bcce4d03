"""A request on its way through the scheduler, and how several are joined into one run."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferd.config.schema import NORMAL_PRIORITY
from inferd.graph import Array
from inferd.planning.verdict import RequestKind
from inferd.scheduling.queues import Batchable, Ticket
from inferd.scheduling.sequences import SequenceRequest
from inferd.scheduling.served import ServedModel


@dataclass(frozen=True)
class Request:
    method: str
    inputs: Sequence[Array]
    #: On the monotonic clock.
    arrived: float
    sequence: SequenceRequest | None = None
    #: For both, 0 stands for the model's own.
    priority: int = 0
    timeout: float = 0


@dataclass(frozen=True)
class Inference:
    outputs: list[Array]
    queue_seconds: float
    #: By driver; of a batch, this request's share.
    compute_seconds: dict[str, float]
    threads: int
    #: False for all but the first request of a batch.
    leads_run: bool


@dataclass(eq=False, kw_only=True)
class Job(Ticket):
    model: ServedModel
    request: Request
    #: Cancelled if the client has gone.
    outcome: "asyncio.Future[Inference]"
    #: How long it may wait, or 0.
    timeout: float
    has_been_retried: bool = False

    @classmethod
    def of(cls, model: ServedModel, request: Request) -> "Job":
        settings, sequence = model.settings, request.sequence
        job = cls(
            model=model,
            priority=request.priority or settings.priority,
            request=request,
            outcome=asyncio.get_running_loop().create_future(),
            timeout=request.timeout or settings.timeout,
        )
        if sequence and model.description.has_state:
            # With a priority of its own, a request could overtake the one before it.
            job.sequence, job.priority = (model, sequence.id), settings.priority
            return job
        if settings.queue == "newest":
            job.stream = (request.method, sequence and sequence.id)
        if model.batching.get(request.method, "") is None and len(rows := {len(x) for x in request.inputs}) == 1:
            kind = (request.method, *(value.shape[1:] for value in request.inputs))
            job.batchable = Batchable(kind, rows.pop(), settings.max_batch, request.arrived + settings.batch_delay)
        return job

    @property
    def is_urgent(self) -> bool:
        return self.priority < NORMAL_PRIORITY

    def let_go(self) -> None:
        """Once it is answered. Its error's traceback leads back here, and the cycle would keep the request's body."""
        self.outcome = self.outcome.get_loop().create_future()
        self.outcome.cancel()

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


def joined_inputs(batch: Sequence[Job]) -> Sequence[Array]:
    if len(batch) == 1:
        return batch[0].request.inputs
    return [np.concatenate(parts) for parts in zip(*(job.request.inputs for job in batch), strict=True)]


def joined_kind(batch: Sequence[Job]) -> RequestKind:
    """Of `joined_inputs`."""
    first = batch[0].request
    if len(batch) == 1:
        return first.method, tuple(value.shape for value in first.inputs)
    rows = sum(len(job.request.inputs[0]) for job in batch)
    return first.method, tuple((rows, *value.shape[1:]) for value in first.inputs)


def split_outputs(batch: Sequence[Job], outputs: Sequence[Array]) -> list[list[Array]] | None:
    """Copies, for each job. None if the outputs do not have the rows that went in."""
    if len(batch) == 1:
        return [[output.copy() for output in outputs]]
    *starts, total = np.cumsum([0, *(len(job.request.inputs[0]) for job in batch)])
    if any(output.shape[:1] != (total,) for output in outputs):
        return None
    return [[x[start:end].copy() for x in outputs] for start, end in zip(starts, [*starts[1:], total], strict=True)]
