"""Keeps what is served in step with what is in the model directory."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from inferd.config import Config
from inferd.errors import NotFoundError, UnavailableError
from inferd.graph import InferdError
from inferd.graph.errors import ModelError
from inferd.registry import installed_drivers
from inferd.repository.attempts import Attempt, Validity, had_settled
from inferd.repository.layout import Found, Scan, scan_directory
from inferd.repository.policy import Standing, wanted_version
from inferd.repository.watcher import Watcher
from inferd.runtime.pool import WorkerPool
from inferd.runtime.processes import Spawner
from inferd.runtime.served import ServedModel, compile_in_child

_logger = logging.getLogger(__name__)

#: Events come in bursts.
_SECONDS_BETWEEN_SCANS = 0.05


class IndexEntry(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    name: str
    version: str | None = None
    state: Literal["LOADING", "READY", "UNAVAILABLE"]
    reason: str | None = None


class ModelRepository:
    """A new version takes traffic only once it is warm, and the old one finishes its requests before it goes."""

    def __init__(self, root: Path, config: Config, spawner: Spawner, pool: WorkerPool) -> None:
        """Scans the directory, so that the index is complete from the start. Raises `OSError` if it cannot."""
        self._root, self._config, self._spawner, self._pool = root, config, spawner, pool
        self._scan = scan_directory(root)
        self._attempts: dict[tuple[str, int], Attempt] = {}
        self._reported: set[str] = set()
        self._changed, self._scanned = asyncio.Event(), asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self.serving: dict[str, ServedModel] = {}
        #: Whether each model that was there at the start has been loaded or refused.
        self.is_ready = False
        #: Called with a version that is no longer served, after its last request.
        self.on_retired: Callable[[ServedModel], None] = lambda model: None

    async def run(self) -> None:
        watcher = Watcher(self._changed.set)
        async with self._tasks:
            self._tasks.create_task(watcher.run())
            self._tasks.create_task(self._keep_scanning(watcher))
            self._tasks.create_task(self._keep_loading())

    def find(self, address: str, version: str | None) -> tuple[ServedModel, str]:
        """The model and the method that `NAME` or `NAME:METHOD` stands for."""
        name, method = address, None
        if name not in self._scan.models and name not in self.serving and ":" in address:
            name, method = address.rsplit(":", 1)
        model = self.serving.get(name)
        if model and version in (None, str(model.version)):
            return model, model.description.method(method)
        entries = [entry for entry in self._entries_of(name) if version in (None, entry.version)]
        if not entries:
            raise NotFoundError(f"unknown model '{address}'" + (f", version {version}" if version else ""))
        if any(entry.state == "LOADING" for entry in entries):
            raise UnavailableError(f"model '{name}' is still loading")
        is_superseded = model and version and not self._refusal(name, int(version))
        raise (NotFoundError if is_superseded else UnavailableError)(
            f"model '{name}' is unavailable: {entries[0].reason}"
        )

    def index(self) -> list[IndexEntry]:
        names = self._scan.models.keys() | self._scan.skipped.keys() | self.serving.keys()
        return [entry for name in sorted(names) for entry in self._entries_of(name)]

    def _entries_of(self, name: str) -> Iterator[IndexEntry]:
        """From the highest version down."""
        found, model, wanted = self._scan.models.get(name, {}), self.serving.get(name), self._wanted(name)
        versions = found.keys() | ({model.version} if model else set())
        if not versions and name in self._scan.skipped:
            yield IndexEntry(name=name, state="UNAVAILABLE", reason="; ".join(self._scan.skipped[name]))
        for version in sorted(versions, reverse=True):
            refusal = self._refusal(name, version) if version in found else None
            state: Literal["LOADING", "READY", "UNAVAILABLE"]
            if model and model.version == version:
                state, reason = "READY", refusal and f"still serving the files as they were; the new ones: {refusal}"
            elif version == wanted:
                state, reason = "LOADING", None
            else:
                state, reason = "UNAVAILABLE", refusal or f"superseded by version {wanted}"
            yield IndexEntry(name=name, version=str(version), state=state, reason=reason)

    def _holding(self, name: str, version: int) -> Attempt | None:
        attempt = self._attempts.get((name, version))
        return attempt if attempt and attempt.validity is Validity.HOLDS else None

    def _refusal(self, name: str, version: int) -> str | None:
        attempt = self._holding(name, version)
        return self._scan.models[name][version].conflict or (attempt.refusal if attempt else None)

    def _standing(self, name: str, version: int) -> Standing:
        if self._refusal(name, version):
            return Standing.REFUSED
        model = self.serving.get(name)
        is_loaded = model and model.version == version and self._holding(name, version)
        return Standing.LOADED if is_loaded else Standing.UNTRIED

    def _wanted(self, name: str) -> int | None:
        model = self.serving.get(name)
        standings = {version: self._standing(name, version) for version in self._scan.models.get(name, ())}
        return wanted_version(standings, model.version if model else None)

    async def _keep_scanning(self, watcher: Watcher) -> None:
        while True:
            self._changed.clear()
            attempts = dict(self._attempts)
            try:
                self._scan, validities = await asyncio.to_thread(_look, self._root, attempts.values())
            except OSError as error:
                # Perhaps a mount that will return, so what is loaded keeps serving.
                self._report([f"cannot read {self._root}: {error.strerror}"])
                watcher.watch([self._root.parent])
            else:
                watcher.watch(self._scan.folders)
                self._apply_scan(validities)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._config.repository.rescan_interval)
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)

    def _apply_scan(self, validities: dict[Attempt, Validity]) -> None:
        for attempt, validity in validities.items():
            attempt.validity = validity
        models = self._scan.models
        self._attempts = {
            (name, version): attempt
            for (name, version), attempt in self._attempts.items()
            if (found := models.get(name, {}).get(version)) and found.path == attempt.path
        }
        conflicts = [found.conflict for versions in models.values() for found in versions.values() if found.conflict]
        skipped = [text for texts in self._scan.skipped.values() for text in texts]
        # It may be a misspelling, or the model may come later.
        unused = [
            f"[models.{name}] is in the config, but there is no such model"
            for name in self._config.models.keys() - models.keys()
        ]
        self._report([*conflicts, *skipped, *unused])
        for name in [name for name in self.serving if self._wanted(name) is None]:
            _logger.info("%s: unloaded, since its files are gone", name)
            self._retire(self.serving.pop(name))
        self._scanned.set()

    def _report(self, problems: list[str]) -> None:
        """Each once, for as long as it lasts."""
        for problem in problems:
            if problem not in self._reported:
                _logger.warning("%s", problem)
        self._reported = set(problems)

    async def _keep_loading(self) -> None:
        """One model at a time, so that a board has to fit only one compiler."""
        while True:
            await self._scanned.wait()
            self._scanned.clear()
            is_idle = True
            for name in list(self._scan.models):
                if (version := self._wanted(name)) and self._standing(name, version) is Standing.UNTRIED:
                    is_idle = False
                    found, last = self._scan.models[name][version], self._attempts.get((name, version))
                    if found.has_settled and not (last and last.validity is Validity.CHANGING):
                        self._attempts[name, version] = await self._try(name, version, found, last)
                    self._changed.set()  # to see what changed meanwhile
            self.is_ready |= is_idle

    async def _try(self, name: str, version: int, found: Found, last: Attempt | None) -> Attempt:
        """No failure leaves this, since one model must not end the daemon."""
        attempt, start = Attempt(found.path, {found.path: found.stamp}), time.time()

        def was_premature() -> bool:
            """Which files lie behind a model is known only once it has been read."""
            return not all(had_settled(status, start) for status in attempt.stamps.values())

        try:
            model = await compile_in_child(self._spawner, self._config, name, version, found.path, attempt.stamps)
            old = self.serving.get(name)
            if was_premature() or (old and (old.version, old.sources) == (version, model.sources)):
                os.close(model.descriptor)
            else:
                await self._promote(model)
                _log_ready(model, time.time() - start)
        except ModelError as error:
            attempt.refusal = str(error)
        except Exception as error:
            attempt.pause = max(self._config.repository.rescan_interval, 2 * last.pause if last else 0)
            attempt.retry_at = time.monotonic() + attempt.pause
            attempt.refusal = (
                f"{error if isinstance(error, InferdError | OSError) else repr(error)}; it will be tried again"
            )
        if was_premature():
            attempt.validity = Validity.CHANGING
        elif attempt.refusal:
            _logger.error("%s: version %d is refused: %s", name, version, attempt.refusal)
        return attempt

    async def _promote(self, model: ServedModel) -> None:
        try:
            await self._pool.load(model)
        except BaseException:
            os.close(model.descriptor)
            raise
        old, self.serving[model.name] = self.serving.get(model.name), model
        if old:
            self._retire(old)

    def _retire(self, model: ServedModel) -> None:
        async def drain() -> None:
            await self._pool.unload(model)
            os.close(model.descriptor)
            current = self.serving.get(model.name)
            if not (current and current.version == model.version):
                self.on_retired(model)

        self._tasks.create_task(drain())


def _look(root: Path, attempts: Iterable[Attempt]) -> tuple[Scan, dict[Attempt, Validity]]:
    return scan_directory(root), {attempt: attempt.look_again() for attempt in attempts}


def _log_ready(model: ServedModel, seconds: float) -> None:
    how = "from the cache" if model.was_cached else "compiled"
    _logger.info("%s: version %d is ready (%s, %.2f s)", model.name, model.version, how, seconds)
    for driver, why in model.description.passed_over.items():
        level = logging.WARNING if driver in installed_drivers() else logging.DEBUG
        _logger.log(level, "%s: planned without the driver %s: %s", model.name, driver, why)
