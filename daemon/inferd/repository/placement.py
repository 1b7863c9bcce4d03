"""Finds out for each version whether a device should run it: before it serves if the list is obeyed, or else behind."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import TypeVar

from inferd.errors import reason_of
from inferd.ipc.spawner import Spawner
from inferd.planning.cache import PlanCache
from inferd.planning.verdict import Cause, Verdict, remember
from inferd.repository.catalog import Catalog
from inferd.repository.compilation import place_in_child
from inferd.repository.promotion import Promoter
from inferd.repository.tuning import Tuner
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.served import Phase, ServedModel
from inferd.scheduling.timers import is_set_within

_logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 1

_Outcome = tuple[Verdict, ServedModel | None]
_Result = TypeVar("_Result")


class Placer:
    """It also gives the tuner its turns, since a device has to beat the CPU at its best."""

    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, promoter: Promoter, tuner: Tuner, spawner: Spawner
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._promoter = promoter
        self._spawner = spawner
        self._tuner = tuner
        #: By the drivers and their options.
        self._unavailable: dict[str, Verdict] = {}
        self._reported: set[str] = set()
        self._asking: asyncio.Task[object] | None = None
        self._is_held_back = True
        self._wake = asyncio.Event()
        self._wrong: list[Verdict] = []
        dispatcher.offloader.on_wrong = self._note_wrong

    async def before_service(self, model: ServedModel) -> ServedModel | None:
        """Returns the second plan, if the driver list puts the model on a device."""
        if not (drivers := model.description.untried_devices):
            return None
        model.offload.verdict = Verdict(drivers, Cause.PENDING, "it has not been tried yet")
        if model.settings.placement == "auto" and self._key(model) not in self._unavailable:
            model.offload.retry_at = 0
            return None
        verdict, twin = await self._ask(model)
        self._settle(model, verdict)
        return twin

    def hold_back(self) -> None:
        """A load comes first, and a board has to fit only one compiler. The programs that were built stay cached."""
        self._is_held_back = True
        if self._asking:
            self._asking.cancel()

    def resume(self) -> None:
        self._is_held_back = False
        self._wake.set()

    def reconsider(self) -> None:
        """After a reload of the config: a device that was missing, or had failed, is tried again."""
        self._unavailable.clear()
        for offload in (model.offload for model in self._catalog.models()):
            if offload.verdict and (offload.verdict.cause.may_pass or offload.verdict.cause is Cause.UNAVAILABLE):
                offload.retry_at = 0

    async def run(self) -> None:
        while True:
            self._wake.clear()
            while self._wrong:
                cache = self._catalog.config.cache
                await asyncio.to_thread(remember, PlanCache(cache.dir, cache.max_size), self._wrong.pop())
            models = [] if self._is_held_back else self._catalog.models()
            if model := next(filter(self._tuner.is_due, models), None):
                await self._unless_held_back(self._tuner.tune(model))
            elif model := next((each for each in models if _is_due(each) and not self._tuner.is_pending(each)), None):
                await self._place(model)
            else:
                await is_set_within(self._wake, _SECONDS_BETWEEN_LOOKS)

    async def _unless_held_back(self, work: Coroutine[None, None, _Result]) -> _Result | None:
        asking = self._asking = asyncio.create_task(work)
        try:
            await asyncio.wait([asking])
        finally:
            asking.cancel()
            self._asking = None
        return None if asking.cancelled() else asking.result()

    async def _place(self, model: ServedModel) -> None:
        if not (outcome := await self._unless_held_back(self._ask(model))):
            return
        verdict, twin = outcome
        if twin and (model.phase is not Phase.OPEN or (shortage := self._promoter.shortage_for(twin))):
            twin.close()
            if model.phase is not Phase.OPEN:
                return
            verdict = verdict.changed(Cause.FAILED, shortage or "")
            twin = None
        if twin:
            model.offload.verdict = verdict.changed(Cause.PENDING, "it is being loaded")
            if not await self._dispatcher.offloader.adopt(model, twin):
                return
        self._settle(model, verdict)
        if twin:
            self._dispatcher.open(model)

    async def _ask(self, model: ServedModel) -> _Outcome:
        """No failure leaves this: the model can do without."""
        if known := self._unavailable.get(self._key(model)):
            return known, None
        may_measure = model.settings.placement == "ordered" or model.has_known_shapes
        topology = self._dispatcher.cores.topology
        try:
            verdict, twin = await place_in_child(self._spawner, self._catalog.config, model, topology, may_measure)
        except Exception as error:
            return Verdict(model.description.untried_devices, Cause.FAILED, reason_of(error)), None
        if verdict.cause is Cause.UNAVAILABLE:
            self._unavailable[self._key(model)] = verdict
        return verdict, twin

    def _settle(self, model: ServedModel, verdict: Verdict) -> None:
        model.offload.settle(verdict, time.monotonic())
        if verdict.cause is Cause.UNAVAILABLE:
            if str(verdict) not in self._reported:
                self._reported.add(str(verdict))
                _logger.info("models run without %s: %s", verdict.driver, verdict.reason)
        elif verdict.cause is not Cause.PENDING:
            level = logging.WARNING if verdict.cause.may_pass or verdict.cause is Cause.WRONG else logging.INFO
            _logger.log(level, "%s: version %d is %s", model.name, model.version, model.offload.shown)

    def _note_wrong(self, model: ServedModel) -> None:
        assert model.offload.verdict
        self._wrong.append(model.offload.verdict)
        self._wake.set()

    @staticmethod
    def _key(model: ServedModel) -> str:
        return repr([(name, model.settings.options.get(name)) for name in model.description.untried_devices])


def _is_due(model: ServedModel) -> bool:
    offload = model.offload
    if model.phase is not Phase.OPEN or offload.twin or not offload.verdict:
        return False
    if model.description.has_state and offload.verdict.cause is not Cause.PENDING:  # its sequences are on the CPU now
        return False
    return time.monotonic() >= offload.retry_at or (offload.verdict.cause is Cause.PENDING and model.has_known_shapes)
