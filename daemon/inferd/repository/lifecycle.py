"""Keeps what is served in step with what is in the model directory."""

import asyncio
import logging
import math
import time
from collections import Counter
from pathlib import Path

from inferd.config import Config
from inferd.errors import BadRequestError, NotFoundError
from inferd.files import real_path
from inferd.repository.attempts import Attempt, Look
from inferd.repository.catalog import Catalog, Key
from inferd.repository.last_good import LastGood
from inferd.repository.layout import Scan, first_scan, scan_directory
from inferd.repository.loader import Loader
from inferd.repository.placement import Placer
from inferd.repository.promotion import Promoter
from inferd.repository.side_files import SideFileReader, SideFiles
from inferd.repository.triton_config import TritonConfig
from inferd.repository.tuning import Tuner
from inferd.repository.watcher import Watcher
from inferd.repository.writers import Writers
from inferd.runtime.spawner import Spawner
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.timers import is_set_within

_logger = logging.getLogger(__name__)

#: Events come in bursts.
_SECONDS_BETWEEN_SCANS = 0.05


class ModelRepository:
    def __init__(self, root: Path, config: Config, spawner: Spawner, dispatcher: Dispatcher) -> None:
        """Scans the directory, so that the index is complete from the start. Raises `ConfigError` if it cannot."""
        self._root = root
        self._config, self._side_files = config, SideFileReader(root)
        #: By model name: what a client has given in the place of its `config.pbtxt`.
        self._overrides: dict[str, TritonConfig] = {}
        self._scans_begun = self._scans_ended = 0
        self.catalog = Catalog(config, scan := first_scan(root))
        self.catalog.side_files = self._side_files.read(scan, config, (), {})
        self.catalog.config = self._merged_config()
        self._changed, self._scanned = asyncio.Event(), asyncio.Event()
        self._tasks, self._watcher = asyncio.TaskGroup(), Watcher(self._changed.set)
        self.promoter = Promoter(self.catalog, dispatcher, self._tasks)
        self.promoter.on_retired.append(lambda model: self._retry_those_that_lacked_memory())
        last_good = LastGood(config.cache.dir, root)
        tuner = Tuner(self.catalog, self.promoter, spawner, self._scanned.set)
        self._placer = Placer(self.catalog, dispatcher, self.promoter, tuner, spawner)
        self._loader = Loader(
            self.catalog, self.promoter, self._placer, tuner, spawner, self._watcher, last_good, self._changed.set
        )
        dispatcher.on_set_aside, dispatcher.on_damaged = self._loader.set_aside, self._loader.repair
        self._reported: set[str] = set()
        self._missing_since: dict[Key, float] = {}
        self._gone: set[Key] = set()
        self._ready = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether each model that was there at the start has been loaded or refused."""
        return self._ready.is_set()

    async def wait_until_ready(self, seconds: float) -> bool:
        return await is_set_within(self._ready, seconds)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._watcher.run())
            self._tasks.create_task(self._keep_scanning())
            self._tasks.create_task(self._keep_loading())
            self._tasks.create_task(self._placer.run())

    def reconfigure(self, config: Config) -> None:
        """Versions that were refused or set aside are tried again, and so are those that would now load otherwise."""
        self._config = config
        self._placer.reconsider()
        for earlier in self.catalog.attempts.values():
            earlier.holds &= not earlier.refusal
        self._adopt(self._merged_config())

    async def load(self, name: str, override: TritonConfig | None) -> None:
        """Returns once it is served as its files are now. Raises `NotFoundError`, or `BadRequestError` if it is not."""
        catalog, deadline = self.catalog, time.monotonic() + self._config.repository.compile_timeout
        self._overrides.pop(name, None)
        if override:
            self._overrides[name] = override
        await self._rescan(deadline)
        catalog.unloaded.discard(name)
        for key, attempt in catalog.attempts.items():
            attempt.holds &= key[0] != name or not attempt.refusal
        self._scanned.set()
        while time.monotonic() < deadline and catalog.is_loading(name):  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)
        if not any(catalog.entries_of(name)):
            self._overrides.pop(name, None)
            raise NotFoundError(f"unknown model '{name}'")
        if why_not := catalog.why_not_loaded(name):
            raise BadRequestError(f"model '{name}' is not loaded: {why_not}")

    def unload(self, name: str) -> None:
        """Until it is loaded by name, leaves the directory, or the daemon restarts. Its requests are finished."""
        if name in self.catalog.scan.models or name in self.catalog.serving:
            self.catalog.unloaded.add(name)
            self._overrides.pop(name, None)
            self.promoter.retire_surplus(name)
            self._changed.set()

    async def _rescan(self, deadline: float) -> None:
        earlier = self._scans_begun
        self._changed.set()
        while time.monotonic() < deadline and self._scans_ended <= earlier:  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)

    def _merged_config(self) -> Config:
        return self._config.with_tables(
            {name: each.settings for name, each in self.catalog.side_files.triton.items() if each.settings}
        )

    def _adopt(self, config: Config) -> None:
        self.catalog.config = config
        for model in self.catalog.models():
            settings = config.settings_for(model.name)
            model.settings = settings.loaded_as(model.settings)
            if attempt := self.catalog.attempts.get((model.name, model.version)):
                attempt.holds &= model.settings == settings
        self._changed.set()

    async def _keep_loading(self) -> None:
        while True:
            await self._scanned.wait()
            self._scanned.clear()
            if await self._loader.make_round():
                self._ready.set()

    async def _keep_scanning(self) -> None:
        while True:
            self._changed.clear()
            attempts, pause = dict(self.catalog.attempts), self.catalog.config.repository.rescan_interval
            self._scans_begun, unclosed = self._scans_begun + 1, self._watcher.unclosed()
            try:
                scan, looks = await asyncio.to_thread(_survey, self._root, attempts, unclosed)
                side_files = await asyncio.to_thread(
                    self._side_files.read, scan, self._config, unclosed, {**self._overrides}
                )
            except OSError as error:
                # Perhaps a mount that will return, so what is loaded keeps serving.
                self._report([f"cannot read {self._root}: {error.strerror}"])
                self._watcher.watch([self._root.parent, self._root])
                self._scanned.set()
            else:
                self._watcher.watch(scan.folders)
                self._take_side_files(side_files)
                self._apply(scan, looks, attempts)
                pause = min(pause, self._seconds_until_due())
            self._scans_ended = self._scans_begun
            await is_set_within(self._changed, pause)
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)

    def _take_side_files(self, found: SideFiles) -> None:
        catalog = self.catalog
        for model in catalog.models():  # a version that outlives its files keeps its labels
            found.labels.setdefault((model.name, model.version), catalog.labels(model))
        catalog.side_files = found
        if (config := self._merged_config()).models != catalog.config.models:
            self._adopt(config)

    def _apply(self, scan: Scan, looks: dict[Key, Look], attempts_then: dict[Key, Attempt]) -> None:
        catalog, now, delays = self.catalog, time.monotonic(), {}
        catalog.scan = scan
        catalog.attempts = {key: attempt for key, attempt in catalog.attempts.items() if scan.has(*key, attempt.path)}
        for key, look in looks.items():
            if (attempt := catalog.attempts.get(key)) is None:
                delays[key] = look.delay
            else:  # one that ended during the scan knows better
                delays[key] = (
                    attempt.review(look, now) if attempt is attempts_then.get(key) else catalog.delays.get(key)
                )
        catalog.delays = {key: delay for key, delay in delays.items() if delay}

        self._follow_missing(now)
        for name in list(catalog.serving):
            self.promoter.retire_surplus(name)
        known = scan.models.keys() | catalog.serving.keys()
        catalog.loads = Counter({key: count for key, count in catalog.loads.items() if key[0] in known})
        catalog.unloaded &= known
        self._report(scan.problems() + catalog.side_files.problems() + _unused_tables(self._config, scan))
        self._scanned.set()

    def _follow_missing(self, now: float) -> None:
        """Another file that has come to stand for the version, such as a spare one in its folder, has to wait too."""
        catalog, scan = self.catalog, self.catalog.scan
        paths = {(model.name, model.version): model.path for model in catalog.models()}
        missing = {key for key, path in paths.items() if not scan.has(*key, path)}
        self._missing_since = {
            key: self._missing_since.get(key, now) for key in missing if key[0] not in scan.unreadable
        }
        gone = {
            key for key, since in self._missing_since.items() if now >= since + catalog.config.repository.removal_delay
        }
        if gone - self._gone:  # it may stay as a stand-in, but it now makes way
            self._retry_those_that_lacked_memory()
        self._gone, catalog.lingering = gone, missing - gone

    def _seconds_until_due(self) -> float:
        catalog, now = self.catalog, time.monotonic()
        retries = (attempt.retry_at - now for attempt in catalog.attempts.values() if attempt.holds)
        delay = catalog.config.repository.removal_delay
        ends = (since + delay - now for key, since in self._missing_since.items() if key not in self._gone)
        return min([*retries, *ends, *(delay.seconds for delay in catalog.delays.values())], default=math.inf)

    def _retry_those_that_lacked_memory(self) -> None:
        for attempt in self.catalog.attempts.values():
            attempt.holds &= not attempt.lacks_memory
        self._changed.set()

    def _report(self, problems: list[str]) -> None:
        """Each once, for as long as it lasts."""
        for problem in problems:
            if problem not in self._reported:
                _logger.warning("%s", problem)
        self._reported = set(problems)


def _survey(root: Path, attempts: dict[Key, Attempt], unclosed: list[Path]) -> tuple[Scan, dict[Key, Look]]:
    scan, writers, looks = scan_directory(root), Writers(unclosed), {}
    for name, versions in scan.models.items():
        for version, found in versions.items():
            if (attempt := attempts.get((name, version))) and attempt.path == found.path:
                looks[name, version] = Look.take(attempt.stamps, writers, attempt.stamps if attempt.holds else None)
            else:
                looks[name, version] = Look.take([found.path], writers)
    # External weights may lie in a folder of their own, or behind a link.
    scan.folders += {real_path(path).parent for look in looks.values() for path in look.stamps}
    return scan, looks


def _unused_tables(config: Config, scan: Scan) -> list[str]:
    """It may be a misspelling, or the model may come later."""
    names = config.models.keys() - scan.models.keys()
    return [f"[models.{name}] is in the config, but there is no such model" for name in names]
