"""The config of a running daemon."""

from collections.abc import Mapping
from typing import Any

from inferd.config.memory_limits import MemoryLimits
from inferd.config.schema import Config


class LiveConfig:
    """The one source of the config in force. Each part holds this object, and reads `current` when it needs a key.

    `Service.reload` replaces what the operator gave, and the repository sets the keys that come from `config.pbtxt`.
    """

    def __init__(self, given: Config) -> None:
        #: This has only the config file and the flags.
        self.given = given
        #: This also has the keys that each model's `config.pbtxt` adds.
        self.current = given
        self.memory = MemoryLimits.of(given)
        self._model_tables: Mapping[str, Mapping[str, Any]] = {}

    def replace(self, given: Config) -> None:
        self.given = given
        self.current = given.with_tables(self._model_tables)
        self.renew_memory_limits()

    def renew_memory_limits(self) -> None:
        """Reads the cgroup's limit again, which can change while the daemon runs."""
        self.memory = MemoryLimits.of(self.given)

    def set_model_tables(self, tables: Mapping[str, Mapping[str, Any]]) -> bool:
        """Returns whether they differ from those before."""
        if tables == self._model_tables:
            return False
        self._model_tables = tables
        self.replace(self.given)
        return True
