"""A request on its way through the scheduler, and how several are joined into one run."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import msgspec
import numpy as np

from inferd.config.schema import NORMAL_PRIORITY
from inferd.graph import Array
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.pacing import COPY_BYTES, Pace
from inferd.planning.verdict import RequestKind
from inferd.scheduling.queues import Batchable, Ticket
from inferd.scheduling.sequences import SequenceRequest
from inferd.scheduling.served import ServedModel

#: Waiting requests that take no longer together go to a worker in one message, which costs more than each of them.
_BUNDLE_SECONDS, _MAX_BUNDLED = 0.001, 32


class RequestOptions(msgspec.Struct, frozen=True):
    sequence: SequenceRequest | None = None
    #: For both, 0 stands for the model's own. The timeout is in seconds.
    priority: int = 0
    timeout: float = 0


class Request(msgspec.Struct, frozen=True):
    method: str
    inputs: Sequence[ChunkedTensor]
    #: On the monotonic clock.
    arrived: float
    wishes: RequestOptions


class Inference(msgspec.Struct, frozen=True):
    outputs: list[Array]
    queue_seconds: float
    #: By driver; of a batch or a bundle, this request's share.
    compute_seconds: dict[str, float]
    threads: int
    #: False for all but the first request of a batch.
    leads_run: bool


@dataclass(eq=False, kw_only=True, slots=True)
class Job(Ticket):
    model: ServedModel
    request: Request
    #: Cancelled if the client has gone.
    outcome: "asyncio.Future[Inference]"
    #: How long it may wait, or 0.
    timeout: float
    has_been_retried: bool = False
    #: Whether the others in its batch only travel with it, and each has a run of its own.
    is_bundled: bool = False

    @classmethod
    def of(cls, model: ServedModel, request: Request) -> "Job":
        settings = model.settings
        wishes = request.wishes
        sequence = request.wishes.sequence
        job = cls(
            model=model,
            priority=wishes.priority or settings.priority,
            request=request,
            outcome=asyncio.get_running_loop().create_future(),
            timeout=wishes.timeout or settings.timeout,
        )
        if sequence and model.description.has_state:
            # With a priority of its own, a request could overtake the one before it.
            job.sequence = (model, sequence.id)
            job.priority = settings.priority
            return job
        if settings.queue == "newest":
            job.stream = (request.method, sequence and sequence.id)
        if (max_rows := model.max_rows(request.method)) > 1 and (rows := _rows_to_join(request)):
            kind = (request.method, *(value.shape[1:] for value in request.inputs))
            job.batchable = Batchable(kind, rows, max_rows, request.arrived + settings.batch_delay)
        elif (
            (most := _BUNDLE_SECONDS // model.last_seconds.get(request.method, math.inf)) > 1
            and not model.offload.twin
            and model.last_shapes[request.method] == [value.shape for value in request.inputs]
        ):
            job.batchable = Batchable(request.method, 1, min(int(most), _MAX_BUNDLED), 0)
            job.is_bundled = True
        return job

    @property
    def is_urgent(self) -> bool:
        return self.priority < NORMAL_PRIORITY

    def let_go(self) -> None:
        """Once it has failed. Its error's traceback leads back here, and the cycle would keep the request's body."""
        self.outcome = self.outcome.get_loop().create_future()
        self.outcome.cancel()

    def fail(self, error: Exception) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


def _rows_to_join(request: Request) -> int | None:
    """None for a request that the proof does not cover: its inputs differ in their rows, or one is empty."""
    rows, *others = {value.shape[0] for value in request.inputs}
    return None if others or any(0 in value.shape for value in request.inputs) else rows


def joined_inputs(batch: Sequence[Job]) -> Sequence[ChunkedTensor]:
    if len(batch) == 1:
        return batch[0].request.inputs
    if batch[0].is_bundled:
        return [value for job in batch for value in job.request.inputs]
    return [ChunkedTensor.stacked(parts) for parts in zip(*(job.request.inputs for job in batch), strict=True)]


def joined_kind(batch: Sequence[Job]) -> RequestKind:
    inputs = joined_inputs(batch[:1] if batch[0].is_bundled else batch)
    return batch[0].request.method, tuple(value.shape for value in inputs)


async def split_outputs(batch: Sequence[Job], outputs: Sequence[Array]) -> list[list[Array]] | None:
    """Copies, for each job. None if the outputs do not have the rows that went in."""
    pace = Pace()
    if len(batch) == 1 or batch[0].is_bundled:
        copies = [x.copy() if x.nbytes <= COPY_BYTES else await _copied(x, pace) for x in outputs]
        each = len(copies) // len(batch)
        return [copies[number * each : (number + 1) * each] for number in range(len(batch))]
    bounds = [0, *accumulate(job.request.inputs[0].shape[0] for job in batch)]
    if any(output.shape[:1] != (bounds[-1],) for output in outputs):
        return None
    return [[await _copied(output[start:end], pace) for output in outputs] for start, end in pairwise(bounds)]


async def _copied(array: Array, pace: Pace) -> Array:
    source = array.reshape(-1)
    copy = np.empty(array.size, array.dtype)
    step = COPY_BYTES // array.itemsize
    for start in range(0, array.size, step):
        copy[start : start + step] = source[start : start + step]
        await pace.keep()
    return copy.reshape(array.shape)
