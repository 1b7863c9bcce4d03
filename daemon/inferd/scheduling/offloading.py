"""Second plans, which run on a device: they are checked on copies of requests, and given up at their first fault."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from inferd.errors import BadRequestError, ProcessError, WrongAnswerError
from inferd.ipc import messages
from inferd.ipc.child import ChildEndedError
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.planning.verdict import Cause, RequestKind
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.served import Phase, ServedModel
from inferd.scheduling.trust import CHECKS_BEFORE_USE
from inferd.scheduling.worker import Worker

_logger = logging.getLogger(__name__)


class Offloader:
    def __init__(self, lanes: WorkerPool, on_left: Callable[[ServedModel], None]) -> None:
        """`on_left` is called once no lane has the second plan of a model that goes on without it."""
        self._lanes = lanes
        self._on_left = on_left
        #: By second plan.
        self.owners: dict[ServedModel, ServedModel] = {}
        #: The requests on the device, by model.
        self.running = Counter[ServedModel]()
        self._leaving: dict[ServedModel, asyncio.Task[None]] = {}
        self._is_checking = False
        #: Called with a model that a device has given a wrong answer for.
        self.on_wrong: Callable[[ServedModel], None] = lambda model: None

    async def adopt(self, model: ServedModel, twin: ServedModel) -> bool:
        """Warms it in a lane. False, with the plan closed, if that fails or the model has stopped serving meanwhile."""
        phase = model.phase
        try:
            await self._lanes.add(twin)
        except ProcessError as error:
            self._fall_back(model, error)
        else:
            if model.phase is phase:
                self.owners[twin] = model
                model.offload.attach(twin)
                return True
        await self._lanes.evict(twin)
        twin.close()
        return False

    async def release(self, model: ServedModel) -> None:
        """Returns once no lane has its second plan."""
        if twin := model.offload.detach():
            self._leave(model, twin)
        if task := self._leaving.get(model):
            await asyncio.shield(task)

    def give_up(self, twin: ServedModel, error: Exception) -> None:
        """The model's requests go to the CPU from now on, unless this is the first kill of the device's process."""
        if not (model := self.owners.get(twin)) or model.offload.twin is not twin:
            return
        if not (isinstance(error, ChildEndedError) and error.was_from_outside and model.offload.forgives(error)):
            model.offload.detach()
            self._fall_back(model, error)
            self._leave(model, twin)

    def follow(
        self, model: ServedModel, kind: RequestKind, inputs: Sequence[ChunkedTensor], cpu_seconds: float | None
    ) -> None:
        """For a run that has succeeded. If a lane is free and a check is due, it gets a copy."""
        twin = model.offload.twin
        trust = model.offload.trust
        if not twin:
            return
        trust.note_request(kind, cpu_seconds)
        if self._is_checking or not trust.wants_check(kind, time.monotonic()):
            return
        if lane := next(self._lanes.idle_with(twin), None):
            self._is_checking = True
            lane.start(partial(self._check, lane, model, twin, kind, inputs))

    async def _check(
        self, lane: Worker, model: ServedModel, twin: ServedModel, kind: RequestKind, inputs: Sequence[ChunkedTensor]
    ) -> None:
        offload = model.offload
        trust = model.offload.trust
        try:
            request = messages.Check(twin.id, kind[0], await lane.inputs.gather(inputs))
            reply = await lane.call(request, messages.Inferred, model.settings.hang_timeout)
        except BadRequestError:  # such as a loop that is too long to be checked
            return
        except Exception as error:
            self.give_up(twin, error)
            return
        finally:
            self._is_checking = False
        was_earned = trust.has_been_earned
        trust.note_agreement(kind, sum(reply.seconds.values()), time.monotonic())
        if offload.twin is twin and not offload.is_ordered and trust.has_been_earned and not was_earned:
            why = f"{CHECKS_BEFORE_USE} real requests agreed with the CPU"
            _logger.info("%s: version %d is now %s; %s", model.name, model.version, offload.verdict, why)

    def _fall_back(self, model: ServedModel, error: Exception) -> None:
        cause = Cause.WRONG if isinstance(error, WrongAnswerError) else Cause.FAILED
        if isinstance(error, ChildEndedError):
            cause = Cause.HUNG if error.cause == "hung" else Cause.CRASHED
        assert model.offload.verdict
        model.offload.settle(model.offload.verdict.changed(cause, str(error)), time.monotonic())
        _logger.warning("%s: version %d is %s", model.name, model.version, model.offload.verdict)
        if cause is Cause.WRONG:
            self.on_wrong(model)

    def _leave(self, model: ServedModel, twin: ServedModel) -> None:
        async def leave() -> None:
            await self._lanes.evict(twin)
            twin.close()
            del self.owners[twin], self._leaving[model]
            self._on_left(model)

        twin.phase = Phase.CLOSED
        self._leaving[model] = asyncio.create_task(leave())
