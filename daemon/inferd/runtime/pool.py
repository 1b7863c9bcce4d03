"""Takes requests to a worker process, each in its turn."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from inferd.errors import BadRequestError, ProcessError, UnavailableError
from inferd.graph import Array
from inferd.planning.plan import StepReport
from inferd.runtime import messages
from inferd.runtime.processes import Spawner
from inferd.runtime.scheduler import Scheduler
from inferd.runtime.sequences import SequenceRequest, Sequences
from inferd.runtime.served import ServedModel
from inferd.runtime.shared_memory import TensorBuffer

_logger = logging.getLogger(__name__)
_Reply = TypeVar("_Reply", bound=messages.Message)


@dataclass(frozen=True)
class Inference:
    outputs: list[Array]
    queue_seconds: float
    #: By driver.
    compute_seconds: dict[str, float]


class _Worker:
    """The front's side of one worker process."""

    def __init__(self, spawner: Spawner) -> None:
        self.child = spawner.spawn("worker")
        self.inputs, self.outputs = TensorBuffer(), TensorBuffer()
        self.models: set[int] = set()

    async def call(self, request: messages.AnyMessage, kind: type[_Reply], descriptors: Sequence[int] = ()) -> _Reply:
        reply, _ = await self.child.call(request, descriptors)
        if isinstance(reply, messages.Failed):
            raise (BadRequestError if reply.fault == "request" else ProcessError)(reply.reason)
        assert isinstance(reply, kind)
        return reply

    def close(self) -> None:
        self.child.close()
        self.inputs.close()
        self.outputs.close()


class WorkerPool:
    """Has one worker, which gives each request all the threads that it may use.

    A worker that has died is replaced for the next request, and loads each model again when that is first asked for.
    """

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._scheduler: Scheduler[asyncio.Future[None]] = Scheduler()
        self._is_busy = False
        self._worker: _Worker | None = None
        self._workers_started = 0
        self._sequences: dict[str, Sequences] = {}

    def waiting(self, model: ServedModel) -> int:
        return self._scheduler.waiting(model)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    async def load(self, model: ServedModel) -> None:
        """Returns once the model is prepared and warm."""
        async with self._turn(model):
            await self._worker_with(model)

    async def unload(self, model: ServedModel) -> None:
        """Returns once the requests that were queued for the model have finished. No new ones may follow."""
        async with self._turn(model):
            if self._worker and model.id in self._worker.models:
                self._worker.models.remove(model.id)
                with suppress(ProcessError):  # then it has died, and holds nothing
                    await self._worker.call(messages.Unload(model.id), messages.Done)

    async def explain(self, model: ServedModel, method: str) -> list[StepReport]:
        self._admit(model)
        async with self._turn(model):
            request = messages.Explain(model.id, method, model.last_shapes.get(method))
            return (await (await self._worker_with(model)).call(request, messages.Explained)).steps

    async def infer(
        self, model: ServedModel, method: str, inputs: Sequence[Array], sequence: SequenceRequest | None
    ) -> Inference:
        self._admit(model)
        queued = time.perf_counter()
        async with self._turn(model):
            worker = await self._worker_with(model)
            queue_seconds = time.perf_counter() - queued
            turn = None
            if sequence and model.description.has_state:
                turn = self._sequences_of(model).begin(sequence, (self._workers_started, model.id), time.monotonic())
            request = messages.Infer(model.id, method, worker.inputs.write(inputs), turn)
            reply = await worker.call(request, messages.Inferred)
            if turn:
                self._sequences_of(model).commit(turn, time.monotonic())
            model.last_shapes[method] = [value.shape for value in inputs]
            return Inference([view.copy() for view in worker.outputs.read(reply.outputs)], queue_seconds, reply.seconds)

    def _admit(self, model: ServedModel) -> None:
        if self.waiting(model) >= model.settings.max_queue:
            raise UnavailableError(f"{model.settings.max_queue} requests are waiting for '{model.name}' (max_queue)")

    def _sequences_of(self, model: ServedModel) -> Sequences:
        if model.name not in self._sequences:
            self._sequences[model.name] = Sequences(model.settings.max_sequences, model.settings.sequence_timeout)
        return self._sequences[model.name]

    @asynccontextmanager
    async def _turn(self, model: ServedModel) -> AsyncIterator[None]:
        """Takes its place in the queue before it first yields to the loop, so that an unload cannot overtake it."""
        if self._is_busy:
            ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._scheduler.push(model, ticket)
            try:
                await ticket
            except asyncio.CancelledError:
                if not ticket.cancelled():  # its turn had come already
                    self._pass_turn()
                raise
        self._is_busy = True
        try:
            yield
        finally:
            self._pass_turn()

    def _pass_turn(self) -> None:
        while ticket := self._scheduler.pop():
            if not ticket.cancelled():
                ticket.set_result(None)
                return
        self._is_busy = False

    async def _worker_with(self, model: ServedModel) -> _Worker:
        if self._worker and not self._worker.child.is_alive:
            _logger.warning("the worker has died; starting another")
            self.close()
        if (worker := self._worker) is None:
            worker = self._worker = _Worker(self._spawner)
            self._workers_started += 1
            await worker.call(messages.Attach(), messages.Done, [worker.inputs.descriptor, worker.outputs.descriptor])
        if model.id not in worker.models:
            await worker.call(messages.Load(model.id, model.settings), messages.Done, [model.descriptor])
            worker.models.add(model.id)
        return worker
