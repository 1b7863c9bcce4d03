"""The parts of a running daemon, and how a new config reaches them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from inferd.config import Config
from inferd.config.live import LiveConfig
from inferd.errors import ConfigError
from inferd.ipc.spawner import Spawner
from inferd.log import LogSettings, configure_logging
from inferd.machine.cpus import read_topology
from inferd.repository.jobs.compiler_client import CompilerClient
from inferd.repository.repository import ModelRepository
from inferd.repository.routing import VersionRouter
from inferd.repository.source.snapshots import Key
from inferd.repository.version import Version, VersionState
from inferd.scheduling.scheduler import Scheduler
from inferd.scheduling.upkeep import follow_cores, keep_up
from inferd.server.pictures import PictureMethods
from inferd.server.protocol import Protocol
from inferd.server.series import Series

_logger = logging.getLogger(__name__)

#: A running daemon cannot change these.
_FIXED_KEYS = (
    ("server", "listen"),
    ("frigate", "listen"),
    ("wyoming", "listen"),
    ("repository", "path"),
    ("cache", "dir"),
)


class Service:
    """Makes the daemon's parts, and holds them for the protocols. Only `daemon.serve` reloads and stops it."""

    def __init__(self, root: Path, config: Config, spawner: Spawner) -> None:
        self.root = root
        self._spawner = spawner
        self._config = LiveConfig(config)
        self.scheduler = Scheduler(spawner, self._config, read_topology(config.scheduler.sysfs))
        compiler = CompilerClient(spawner, self._config, self.scheduler.compilers)
        self.repository = ModelRepository(root, self._config, compiler, self.scheduler, self._forget)
        self.catalog = self.repository.catalog
        self.router = VersionRouter(self.catalog)
        self.held = self.scheduler.front_memory.held
        self.pictures = PictureMethods(self._config)
        self.series: dict[Key, Series] = defaultdict(Series)
        self.log_settings = LogSettings.of(config.log.level)
        self.is_draining = False
        #: This is false if the last reload found a bad config.
        self.is_config_current = True

    @property
    def config(self) -> Config:
        """The config in force. Read it anew for each request, since a reload replaces it."""
        return self._config.current

    @property
    def is_ready(self) -> bool:
        return self.repository.is_ready and not self.is_draining

    def series_of(self, version: Version) -> Series:
        """Gives the version's counts. One that is unloaded and has none gets a series that nobody keeps."""
        if version.state is VersionState.UNLOADED:
            return self.series.get(version.key) or Series()
        return self.series[version.key]

    async def keep_up(self) -> None:
        await keep_up(self.scheduler, self._config)

    def begin_draining(self) -> None:
        self.is_draining = True

    def reload(self, read_config: Callable[[], Config], protocols: Sequence[Protocol]) -> None:
        """All of the new config applies, or none of it."""
        try:
            config = self._with_fixed_keys(read_config())
            changes = [protocol.prepare_reload(config) for protocol in protocols]
        except ConfigError as error:
            _logger.error("the config is not reloaded, and the old one stays in force: %s", error)
            self.is_config_current = False
            return
        self._config.replace(config)
        self.set_logging(LogSettings.of(config.log.level))
        for apply in changes:
            apply()
        self.repository.reconsider()
        follow_cores(self.scheduler, read_topology(config.scheduler.sysfs))
        self.is_config_current = True
        _logger.info("the config is reloaded")

    def set_logging(self, settings: LogSettings) -> None:
        """Child processes that are running keep their level."""
        self.log_settings = settings
        self._spawner.log_level = settings.level
        configure_logging(settings.level, settings)

    def _forget(self, version: Version) -> None:
        """Drops an unloaded version's metrics, unless its number still serves. They would otherwise pile up."""
        if version.number not in self.catalog.versions(version.name):
            self.series.pop(version.key, None)

    def _with_fixed_keys(self, config: Config) -> Config:
        for table, key in _FIXED_KEYS:
            old = getattr(getattr(self.config, table), key)
            section = getattr(config, table)
            if str(getattr(section, key)) != str(old):
                _logger.warning("%s.%s stays %s until the daemon is restarted", table, key, old)
                config = replace(config, **{table: replace(section, **{key: old})})
        return config
