"""Puts a compiled version into service within the memory budget, and takes others out."""

import asyncio
import logging
from collections.abc import Callable

from inferd.graph.errors import ModelError
from inferd.machine.memory import default_budget, format_size
from inferd.repository import policy
from inferd.repository.catalog import Catalog
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.served import Phase, ServedModel

_logger = logging.getLogger(__name__)


class OverBudgetError(ModelError):
    """It may fit once another model has gone."""


class Promoter:
    """A new version takes traffic only once it is warm, and the old one finishes its requests before it goes."""

    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, tasks: asyncio.TaskGroup) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._draining: set[asyncio.Task[None]] = set()
        #: Each is called with a model whose memory has been given back.
        self.on_retired: list[Callable[[ServedModel], None]] = []

    @property
    def budget(self) -> int:
        config = self._catalog.config
        return config.repository.memory_budget or default_budget(config.scheduler.sysfs)

    @property
    def room(self) -> int:
        """What the loaded models leave of the budget."""
        return self.budget - sum(map(self.memory_of, self._catalog.models()))

    def memory_of(self, model: ServedModel, twin: ServedModel | None = None) -> int:
        """With its second plan. Where the driver list puts it on a device, the two are never loaded together."""
        footprint = model.description.footprint
        twin = twin or model.offload.twin
        own = model.weight_bytes + footprint.device + footprint.activations * self._dispatcher.pool_of(model).capacity
        second = self.memory_of(twin) if twin else 0
        return max(own, second) if model.offload.is_ordered else own + second

    def shortage_for(self, twin: ServedModel) -> str | None:
        """Why the second plan of a model that is serving does not fit, if it does not."""
        need = self.memory_of(twin)
        room = self.room
        return None if need <= room else f"it needs {format_size(need)} more, and {self._holding(self.budget - room)}"

    def fits(self, model: ServedModel) -> bool:
        try:
            self._to_unload_first(model, self.memory_of(model), self._replaced_by(model))
        except OverBudgetError:
            return False
        return True

    async def promote(self, model: ServedModel, twin: ServedModel | None) -> None:
        """If it fails, the model is closed and everything serves as before."""
        leaving = self._replaced_by(model)
        paused = []
        try:
            if self._draining:  # so that updates which come fast cannot pile up in memory
                await asyncio.wait(self._draining)
            first = self._to_unload_first(model, self.memory_of(model, twin), leaving)
            paused = [old for old in first if old.phase is Phase.OPEN]
            for old in paused:
                await self._dispatcher.pause(old)
            if leaving:
                model.last_shapes |= leaving[-1].last_shapes
            await self._dispatcher.load(model, twin)
        except Exception:
            if twin and twin.phase is Phase.NEW and twin is not model.offload.twin:
                twin.close()
            await self._dispatcher.retire(model)
            for old in paused:
                if old.phase is Phase.PAUSED:
                    self._dispatcher.open(old)
            raise
        if old_self := self._catalog.versions(model.name).get(model.version):
            self.retire(old_self)
        self._catalog.add(model)
        self._dispatcher.open(model)
        for old in paused:
            self.retire(old)

    def retire_surplus(self, name: str) -> None:
        serving = self._catalog.versions(name)
        found = self._catalog.standings(name)
        for version in policy.surplus(self._catalog.policy(name), found, serving):
            why = "the version policy no longer wants it" if version in found else "its files are gone"
            _logger.info("%s: version %d is unloaded, since %s", name, version, why)
            self.retire(serving[version])

    def retire(self, model: ServedModel) -> None:
        """No request finds it from now on. One that has been retired already is left alone."""

        async def drain() -> None:
            try:
                await self._dispatcher.retire(model)
                for listener in self.on_retired:
                    listener(model)
            except Exception:  # It would otherwise end the daemon, with the task group.
                _logger.exception("%s: version %d could not be unloaded", model.name, model.version)

        if self._catalog.remove(model):
            self._draining.add(task := self._tasks.create_task(drain()))
            task.add_done_callback(self._draining.discard)

    def _replaced_by(self, model: ServedModel) -> list[ServedModel]:
        serving = self._catalog.versions(model.name)
        found = self._catalog.standings(model.name)
        gone = policy.surplus(self._catalog.policy(model.name), found, {*serving, model.version})
        return [serving[version] for version in sorted(gone | {model.version}) if version in serving]

    def _to_unload_first(self, model: ServedModel, need: int, leaving: list[ServedModel]) -> list[ServedModel]:
        """Raises `OverBudgetError`. A version whose files have been removed makes way if it has to."""

        def used_without(gone: list[ServedModel]) -> int:
            return sum(self.memory_of(each) for each in self._catalog.models() if each not in gone)

        budget = self.budget
        found = self._catalog.standings(model.name)
        first = [old for old in leaving if model.settings.unload_first or old.phase is Phase.PAUSED]
        for gone in (first, [old for old in leaving if old in first or old.version not in found]):
            if need + used_without(gone) <= budget:
                return gone
        raise OverBudgetError(
            f"it needs {format_size(need)} ({format_size(model.weight_bytes)} of weights and "
            f"{format_size(need - model.weight_bytes)} of activations), and {self._holding(used_without(first))}"
            + ("; it would fit with unload_first" if need + used_without(leaving) <= budget else "")
        )

    def _holding(self, used: int) -> str:
        return f"the loaded models hold {format_size(used)} of {format_size(self.budget)} (repository.memory_budget)"
