"""Keeps what is served in step with what is in the model directory."""

import asyncio
import logging
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from inferd.config import Config
from inferd.errors import BadRequestError, NotFoundError
from inferd.files import real_path
from inferd.graph import InferdError
from inferd.ipc.spawner import Spawner
from inferd.modelfiles.triton_config import TritonConfig
from inferd.repository.attempts import Attempt, Look
from inferd.repository.catalog import Catalog
from inferd.repository.loader import Loader
from inferd.repository.placement import Placer
from inferd.repository.promotion import Promoter
from inferd.repository.source.layout import Scan
from inferd.repository.source.side_files import DirectoryReader, Listing
from inferd.repository.source.snapshots import Key, Snapshots
from inferd.repository.source.watcher import Watcher
from inferd.repository.source.writers import Writers
from inferd.repository.tuning import Tuner
from inferd.repository.update_guard import UpdateGuard
from inferd.restarting import keep_running
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.timers import is_set_within

_logger = logging.getLogger(__name__)

#: Events come in bursts.
_SECONDS_BETWEEN_SCANS = 0.05


class _Survey(NamedTuple):
    listing: Listing
    looks: dict[Key, Look]
    #: The models of which a graph or weights are being written.
    receiving: set[str]


class ModelRepository:
    def __init__(self, root: Path, config: Config, spawner: Spawner, dispatcher: Dispatcher) -> None:
        """Scans the directory, so that the index is complete from the start. Raises `ConfigError` if it cannot."""
        self._root = root
        self._config = config
        self._reader = DirectoryReader(root)
        #: By model name: what a client has given in the place of its `config.pbtxt`.
        self._overrides: dict[str, TritonConfig] = {}
        #: The models that clients are waiting for in `load`.
        self._asked_for: list[str] = []
        self._scans_begun = self._scans_ended = 0
        self.catalog = Catalog(config, self._reader.read_first(config))
        self.catalog.config = self._merged_config()
        self._changed = asyncio.Event()
        self._scanned = asyncio.Event()
        self._tasks, self._watcher = asyncio.TaskGroup(), Watcher(self._changed.set)
        self.promoter = Promoter(self.catalog, dispatcher, self._tasks)
        self.promoter.on_retired.append(lambda model: self._retry_those_that_lacked_memory())
        snapshots = Snapshots(config.cache.dir, root)
        self._guard = UpdateGuard(self.catalog, snapshots, self._watcher)
        tuner = Tuner(self.catalog, self.promoter, spawner, self._scanned.set)
        self._placer = Placer(self.catalog, dispatcher, self.promoter, tuner, spawner)
        self._loader = Loader(
            self.catalog,
            self.promoter,
            self._placer,
            tuner,
            spawner,
            self._watcher,
            snapshots,
            self._guard,
            self._changed.set,
        )
        dispatcher.on_set_aside = self._loader.set_aside
        dispatcher.on_damaged = self._loader.repair
        #: From the last scan.
        self._looks: dict[Key, Look] = {}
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
            self._tasks.create_task(keep_running("scanning the model directory", self._keep_scanning))
            self._tasks.create_task(keep_running("loading models", self._keep_loading))
            self._tasks.create_task(keep_running("tuning and placing models", self._placer.run))

    def reconfigure(self, config: Config) -> None:
        """Versions that were refused or set aside are tried again, and so are those that would now load otherwise."""
        self._config = config
        self._placer.reconsider()
        for earlier in self.catalog.attempts.values():
            earlier.holds &= not earlier.refusal
        self._adopt(self._merged_config())

    async def load(self, name: str, override: TritonConfig | None) -> None:
        """Returns once it is served as its files are now, which it confirms as meant.

        Raises `NotFoundError`, or `BadRequestError` if it is not served. The configuration is then as it was before.
        """
        before = self._overrides.get(name)
        self._set_override(name, override)
        self._asked_for.append(name)
        try:
            await self._load(name)
        except InferdError:
            self._set_override(name, before)
            raise
        finally:
            self._asked_for.remove(name)

    async def _load(self, name: str) -> None:
        catalog = self.catalog
        deadline = time.monotonic() + self._config.repository.compile_timeout
        await self._rescan(deadline)
        for key, look in self._looks.items():
            if key[0] == name and (not look.delay or look.delay.is_brief):
                self._guard.confirm(key, look.stamps)
        catalog.unloaded.discard(name)
        for key, attempt in catalog.attempts.items():
            if key[0] == name:
                attempt.holds &= not attempt.refusal
                attempt.not_before = 0
        await self._rescan(deadline)
        while time.monotonic() < deadline and catalog.is_loading(name):  # noqa: ASYNC110
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)
        if not any(catalog.entries_of(name)):
            raise NotFoundError(f"unknown model '{name}'")
        if why_not := catalog.why_not_loaded(name):
            raise BadRequestError(f"model '{name}' is not loaded: {why_not}")

    def _set_override(self, name: str, override: TritonConfig | None) -> None:
        self._overrides.pop(name, None)
        if override:
            self._overrides[name] = override
        self._changed.set()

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
            {name: each.settings for name, each in self.catalog.listing.triton.items() if each.settings}
        )

    def _adopt(self, config: Config) -> None:
        self.catalog.config = config
        for model in self.catalog.models():
            settings = model.side_files.triton.completed(config.settings_for(model.name))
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
            attempts = dict(self.catalog.attempts)
            pause = self.catalog.config.repository.rescan_interval
            self._scans_begun, unclosed = self._scans_begun + 1, self._watcher.unclosed()
            try:
                survey = await asyncio.to_thread(self._survey, self._config, {**self._overrides}, attempts, unclosed)
            except OSError as error:
                # Perhaps a mount that will return, so what is loaded keeps serving.
                self._report([f"cannot read {self._root}: {error.strerror}"])
                self._watcher.watch([self._root.parent, self._root])
                self._scanned.set()
            else:
                self._watcher.watch(survey.listing.scan.folders)
                self._apply(survey, attempts)
                pause = min(pause, self._seconds_until_due())
            self._scans_ended = self._scans_begun
            await is_set_within(self._changed, pause)
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)

    def _survey(
        self, config: Config, overrides: dict[str, TritonConfig], attempts: dict[Key, Attempt], unclosed: list[Path]
    ) -> _Survey:
        """Reads the disk, in a thread."""
        writers = Writers(unclosed)
        looks = {}
        listing = self._reader.read(config, writers, overrides, self._asked_for)
        scan = listing.scan
        for (name, version), side_files in listing.side_files.items():
            path = scan.models[name][version].path
            attempt = attempts.get((name, version))
            known = attempt.stamps if attempt and attempt.path == path else {}
            files = dict.fromkeys([path, *known, *side_files.stamps])
            looks[name, version] = Look.take(files, writers, known if attempt and attempt.holds else None)
        # External weights may lie in a folder of their own, or behind a link.
        scan.folders += {real_path(path).parent for look in looks.values() for path in look.stamps}
        return _Survey(listing, looks, {name for name in scan.models if writers.is_receiving(self._root, name)})

    def _apply(self, survey: _Survey, attempts_then: dict[Key, Attempt]) -> None:
        catalog = self.catalog
        now = time.monotonic()
        delays = {}
        listing, looks, catalog.receiving = survey
        catalog.listing = listing
        scan = listing.scan
        self._looks = looks
        for key, side_files in listing.side_files.items():
            if key[0] in catalog.receiving:
                self._guard.note_transfer(key, side_files)
        if (config := self._merged_config()).models != catalog.config.models:
            self._adopt(config)
        catalog.attempts = {key: attempt for key, attempt in catalog.attempts.items() if scan.has(*key, attempt.path)}
        for key, look in looks.items():
            if (attempt := catalog.attempts.get(key)) is None:
                delays[key] = look.delay
            else:  # one that ended during the scan knows better
                delays[key] = (
                    attempt.review(look, now) if attempt is attempts_then.get(key) else catalog.delays.get(key)
                )
        catalog.delays = {key: delay for key, delay in delays.items() if delay}
        for key, attempt in catalog.attempts.items():
            attempt.holds &= attempt.side_files == listing.side_files[key].content
        for key, attempt in catalog.attempts.items():
            attempt.holds &= not attempt.circumstances or attempt.circumstances == self._guard.circumstances(key)

        self._follow_missing(now)
        for name in list(catalog.serving):
            self.promoter.retire_surplus(name)
        known = scan.models.keys() | catalog.serving.keys()
        catalog.loads = Counter({key: count for key, count in catalog.loads.items() if key[0] in known})
        catalog.unloaded &= known
        self._report(listing.problems() + _unused_tables(self._config, scan))
        self._scanned.set()

    def _follow_missing(self, now: float) -> None:
        """Another file that has come to stand for the version, such as a spare one in its folder, has to wait too."""
        catalog = self.catalog
        scan = self.catalog.scan
        paths = {(model.name, model.version): model.path for model in catalog.models()}
        missing = {
            key for key, path in paths.items() if path not in scan.files or key not in catalog.listing.side_files
        }
        self._missing_since = {
            key: self._missing_since.get(key, now) for key in missing if key[0] not in scan.unreadable
        }
        gone = {
            key for key, since in self._missing_since.items() if now >= since + catalog.config.repository.removal_delay
        }
        if gone - self._gone:  # it may stay as a stand-in, but it now makes way
            self._retry_those_that_lacked_memory()
        self._gone = gone
        catalog.lingering = missing - gone

    def _seconds_until_due(self) -> float:
        catalog = self.catalog
        now = time.monotonic()
        retries = (attempt.retry_at - now for attempt in catalog.attempts.values() if attempt.holds)
        delay = catalog.config.repository.removal_delay
        ends = (since + delay - now for key, since in self._missing_since.items() if key not in self._gone)
        delays = (delay.seconds for delay in catalog.delays.values())
        return min([*retries, *ends, *delays, catalog.listing.expires_at - now])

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


def _unused_tables(config: Config, scan: Scan) -> list[str]:
    """It may be a misspelling, or the model may come later."""
    names = config.models.keys() - scan.models.keys()
    return [f"[models.{name}] is in the config, but there is no such model" for name in names]
