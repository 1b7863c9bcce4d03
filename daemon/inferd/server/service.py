"""The parts of a running daemon that routes and metrics look at, and how a new config reaches them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from inferd.config import Config
from inferd.errors import ConfigError
from inferd.ipc.spawner import Spawner
from inferd.log import LogSettings, configure_logging
from inferd.machine.cpus import read_topology
from inferd.repository import ModelRepository
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.limits import HeldBytes
from inferd.scheduling.served import ServedModel
from inferd.scheduling.upkeep import follow_cores
from inferd.server.protocol import Protocol
from inferd.server.series import Series

_logger = logging.getLogger(__name__)

#: A running daemon cannot change these.
_FIXED_KEYS = (("server", "listen"), ("repository", "path"), ("cache", "dir"))


class Service:
    def __init__(self, root: Path, config: Config, spawner: Spawner) -> None:
        self._spawner = spawner
        self.dispatcher = Dispatcher(spawner, config, read_topology(config.scheduler.sysfs))
        self.repository = ModelRepository(root, config, spawner, self.dispatcher)
        self.catalog = self.repository.catalog
        self.held = HeldBytes(config.server.max_held_size)
        #: By name and version.
        self.series: dict[tuple[str, int], Series] = defaultdict(Series)
        self.repository.promoter.on_retired.append(self._forget)
        self.log_settings = LogSettings.of(config.log.level)
        self.is_draining = False
        #: False if the last reload found a bad config.
        self.is_config_current = True

    @property
    def config(self) -> Config:
        return self.catalog.config

    @property
    def is_ready(self) -> bool:
        return self.repository.is_ready and not self.is_draining

    def series_of(self, model: ServedModel) -> Series:
        """What is added for a version that has been forgotten is lost."""
        key = model.name, model.version
        return self.series[key] if model.descriptor >= 0 else self.series.get(key) or Series()

    def reload(self, read_config: Callable[[], Config], protocols: Sequence[Protocol]) -> None:
        """All of the new config applies, or none of it."""
        try:
            config = self._with_fixed_keys(read_config())
            changes = [protocol.prepare_reload(config) for protocol in protocols]
        except ConfigError as error:
            _logger.error("the config is not reloaded, and the old one stays in force: %s", error)
            self.is_config_current = False
            return
        self.set_logging(LogSettings.of(config.log.level))
        for apply in changes:
            apply()
        self.held.limit = config.server.max_held_size
        self.dispatcher.pool.config = self.dispatcher.lanes.config = config
        self.repository.reconfigure(config)
        follow_cores(self.dispatcher, read_topology(config.scheduler.sysfs), config)
        self.is_config_current = True
        _logger.info("the config is reloaded")

    def set_logging(self, settings: LogSettings) -> None:
        """Processes that are running keep their level."""
        self.log_settings = settings
        self._spawner.log_level = settings.level
        configure_logging(settings.level, settings)

    def _forget(self, model: ServedModel) -> None:
        """Or months of new versions would leave months of series."""
        if model.version not in self.catalog.versions(model.name):
            self.series.pop((model.name, model.version), None)

    def _with_fixed_keys(self, config: Config) -> Config:
        for table, key in _FIXED_KEYS:
            old = getattr(getattr(self.config, table), key)
            section = getattr(config, table)
            if str(getattr(section, key)) != str(old):
                _logger.warning("%s.%s stays %s until the daemon is restarted", table, key, old)
                config = replace(config, **{table: replace(section, **{key: old})})
        return config
