"""Has a version that serves compiled again, with its drivers measuring, and puts that plan in its place."""

import logging
from collections.abc import Callable
from weakref import WeakSet

from inferd.errors import reason_of
from inferd.ipc.spawner import Spawner
from inferd.repository.catalog import Catalog
from inferd.repository.compilation import tune_in_child
from inferd.repository.promotion import Promoter
from inferd.scheduling.served import Phase, ServedModel

_logger = logging.getLogger(__name__)


class Tuner:
    """A version is tried once. If that fails it serves as it is, until it is next loaded."""

    def __init__(self, catalog: Catalog, promoter: Promoter, spawner: Spawner, wake_loader: Callable[[], None]) -> None:
        self._catalog = catalog
        self._promoter = promoter
        self._spawner = spawner
        self._wake_loader = wake_loader
        self._tried = WeakSet[ServedModel]()
        #: By the version that each is to replace.
        self._ready: dict[ServedModel, ServedModel] = {}

    def is_pending(self, model: ServedModel) -> bool:
        is_wanted = model.description.tuning == "due" and not model.offload.is_ordered
        return model in self._ready or (is_wanted and model not in self._tried)

    def is_due(self, model: ServedModel) -> bool:
        return model.phase is Phase.OPEN and model.has_known_shapes and not self._ready and self.is_pending(model)

    async def tune(self, model: ServedModel) -> None:
        """It may be cancelled, and is then due again."""
        room = self._promoter.room - (self._promoter.memory_of(model) - model.weight_bytes)
        try:
            self._ready[model] = await tune_in_child(self._spawner, self._catalog.config, model, room)
            self._wake_loader()
        except Exception as error:
            self.give_up(model, error)
        self._tried.add(model)

    def take(self) -> tuple[ServedModel, ServedModel] | None:
        """A version and the plan that should replace it now. One that cannot is found in the cache by the next load."""
        while self._ready:
            model, tuned = self._ready.popitem()
            is_serving = model.phase is Phase.OPEN and model in self._catalog.models()
            if is_serving and not (model.description.has_state or model.settings.unload_first):
                return model, tuned
            tuned.close()
        return None

    @staticmethod
    def give_up(model: ServedModel, error: Exception) -> None:
        _logger.warning("%s: version %d serves without tuning: %s", model.name, model.version, reason_of(error))
