"""Loads what the version policy wants, one version at a time, so that a board has to fit only one compiler."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from inferd.config import ModelSettings
from inferd.errors import reason_of
from inferd.files import Sources
from inferd.graph.errors import ModelError
from inferd.ipc.spawner import Spawner
from inferd.modelfiles.side_files import SideFiles
from inferd.registry import installed_drivers
from inferd.repository import policy
from inferd.repository.attempts import Attempt, Delay, Look, Reading
from inferd.repository.catalog import Catalog
from inferd.repository.compilation import compile_in_child
from inferd.repository.placement import Placer
from inferd.repository.policy import Standing
from inferd.repository.promotion import OverBudgetError, Promoter
from inferd.repository.source.side_files import FoundSideFiles
from inferd.repository.source.snapshots import Key, Snapshot, Snapshots
from inferd.repository.source.updates import SECONDS_FOR_SIDE_FILES
from inferd.repository.source.watcher import Watcher
from inferd.repository.source.writers import Writers
from inferd.repository.tuning import Tuner
from inferd.repository.update_guard import HeldBackError, UpdateGuard
from inferd.scheduling.served import Phase, ServedModel

_logger = logging.getLogger(__name__)

_SET_ASIDE_SECONDS = 600
#: So that a model which fails slowly does not keep the others from loading.
_PAUSE_PER_SECOND_SPENT = 4


class Loader:
    def __init__(
        self,
        catalog: Catalog,
        promoter: Promoter,
        placer: Placer,
        tuner: Tuner,
        spawner: Spawner,
        watcher: Watcher,
        snapshots: Snapshots,
        guard: UpdateGuard,
        rescan: Callable[[], None],
    ) -> None:
        self._catalog = catalog
        self._promoter = promoter
        self._placer = placer
        self._spawner = spawner
        self._watcher = watcher
        self._tuner = tuner
        self._rescan = rescan
        self._snapshots = snapshots
        self._guard = guard

    async def make_round(self) -> bool:
        """At most one load for each model. True if none has any left, but for files whose writer has stalled."""
        await self._guard.tidy()
        is_done = True
        for name in list(self._catalog.scan.models | self._catalog.serving):
            if await self._advance(name):
                is_done = False
                self._promoter.retire_surplus(name)
                await self._remember()
        await self._remember()
        if is_done:
            await self._swap_in_tuned()
            self._placer.resume()
        return is_done

    def set_aside(self, model: ServedModel, reason: str) -> None:
        key = (model.name, model.version)
        is_serving = model in self._catalog.versions(model.name).values()
        self._promoter.retire(model)
        if is_serving:
            _logger.error("%s: version %d is %s", *key, reason)
            self._catalog.loads[model.name, "set_aside"] += 1
        # If the attempt has a refusal, that is about newer files, which were never served.
        if is_serving and (attempt := self._catalog.attempts.get(key)) and not attempt.refusal:
            attempt.refusal = reason
            attempt.retry_later(time.monotonic(), _SET_ASIDE_SECONDS)
        self._rescan()

    def repair(self, model: ServedModel) -> None:
        """Its plan file is damaged. Its requests wait until it has been loaded again, or until that has failed."""
        if attempt := self._catalog.attempts.get((model.name, model.version)):
            attempt.holds = False
        self._rescan()

    async def _swap_in_tuned(self) -> None:
        if not (ready := self._tuner.take()):
            return
        self._placer.hold_back()
        model, tuned = ready
        try:
            tuned.set_side_files(model.side_files)
            await self._promoter.promote(tuned, None)
        except Exception as error:
            self._tuner.give_up(model, error)
        else:
            tuned.carry_on_from(model)
            _logger.info("%s: version %d is tuned", model.name, model.version)
        self._rescan()

    async def _compile(
        self,
        key: Key,
        reading: Reading,
        settings: ModelSettings,
        serving: Sources | None = None,
        earlier: Sources | None = None,
    ) -> ServedModel | None:
        """A tuned plan from the cache is passed over if it does not fit, since the plain one may."""
        snapshot = self._snapshots.get(key)
        known = frozenset(file.digest for file in snapshot.files.values()) if snapshot else frozenset[str]()
        ask = partial(
            compile_in_child,
            *(self._spawner, self._catalog.config, key, reading, settings),
            serving=serving,
            earlier=earlier,
            known_digests=None if earlier else known,
        )
        model = await ask()
        if model and model.description.tuning == "done" and not self._promoter.fits(model):
            model.close()
            return await ask(may_be_tuned=False)
        return model

    def _settings(self, key: Key, side_files: SideFiles) -> ModelSettings:
        return side_files.triton.completed(self._catalog.config.settings_for(key[0]))

    async def _remember(self) -> None:
        if (record := self._snapshots.changed_record(self._catalog.serving_keys())) is not None:
            await asyncio.to_thread(self._snapshots.save, record)

    async def _advance(self, name: str) -> bool:
        """False if the model has nothing left to load."""
        catalog = self._catalog
        earlier = self._snapshots.restorable(name)
        rule = catalog.policy(name)
        found = catalog.standings(name)
        serving = catalog.versions(name)
        if version := max(policy.to_restore(rule, found, serving, earlier), default=None):
            self._placer.hold_back()
            await self._restore((name, version))
            return True
        wanted = policy.wanted(rule, found, {*serving, *earlier})
        untried = [version for version in sorted(wanted, reverse=True) if found[version] is Standing.UNTRIED]
        if version := next((version for version in untried if (name, version) not in catalog.delays), None):
            self._placer.hold_back()
            await self._try((name, version))
        elif not untried:
            self._snapshots.give_up_restoring(name, earlier)
            for damaged in [model for model in serving.values() if model.phase is Phase.PAUSED]:
                self._promoter.retire(damaged)
        return bool(untried)

    async def _restore(self, key: Key) -> None:
        snapshot = self._snapshots.get(key)
        started = time.monotonic()
        try:
            assert snapshot
            settings = self._settings(key, snapshot.side_files)
            model = await self._compile(key, Reading(snapshot.model_path), settings, earlier=snapshot.sources)
            assert model
            await self._promote(model, snapshot, started, "as it was before the restart")
        except Exception as error:
            _logger.warning("%s: version %d cannot be served as it was before the restart: %s", *key, error)
        self._snapshots.give_up_restoring(key[0], [key[1]])
        self._rescan()

    async def _try(self, key: Key) -> None:
        """No failure leaves this, since one model must not keep the others from loading."""
        catalog = self._catalog
        config = self._catalog.config
        started = time.monotonic()
        path = catalog.scan.models[key[0]][key[1]].path
        side = catalog.listing.side_files[key]
        last = catalog.attempts.get(key) or Attempt(path)
        attempt = Attempt(path, dict(side.stamps), side.content)
        try:
            is_done = await self._load(key, attempt, last, side, started)
        except Exception as error:
            self._refuse(key, attempt, last, error, started)
            is_done = True
        attempt.holds = is_done and config is catalog.config
        catalog.attempts[key] = attempt
        if not is_done:
            # The next scan tells how long the files have to wait.
            catalog.delays[key] = Delay("its files have only just changed", 0)
        self._rescan()

    async def _load(self, key: Key, attempt: Attempt, last: Attempt, side: FoundSideFiles, started: float) -> bool:
        """False if it came too early. Raises what the files are refused for."""
        old = self._catalog.versions(key[0]).get(key[1])
        settings = self._settings(key, side.content)
        is_reusable = old and old.phase is Phase.OPEN and old.settings == settings
        await self._guard.before_reading(key, attempt.path)
        attempt.stamps |= (await self._look([attempt.path])).stamps
        reading = Reading(attempt.path, attempt.stamps)
        try:
            compiled = await self._compile(key, reading, settings, serving=old.sources if old and is_reusable else None)
        except Exception:
            if not await self._has_settled(attempt, side):
                return False
            await self._guard.after_failure(key, reading)
            raise
        with ExitStack() as unused:
            if compiled:
                unused.callback(compiled.close)
            model = compiled or old
            assert model
            if not await self._has_settled(attempt, side):
                return False
            circumstances = self._guard.circumstances(key)
            decision = await self._guard.judge(key, model, reading, side)
            if decision.may_be_early and self._is_waiting(attempt, last):
                return False
            held_back = decision.snapshot and decision.snapshot.side_files.triton.state != side.content.triton.state
            if held_back and compiled and decision.objection:
                pass  # The plan has the state of a config.pbtxt that does not take over.
            elif decision.snapshot and compiled:
                unused.pop_all()
                how = "from the cache" if compiled.was_cached else "compiled"
                await self._promote(compiled, decision.snapshot, started, how)
            elif decision.snapshot:
                if model.phase is not Phase.OPEN:
                    return False
                self._renew(model, decision.snapshot)
        if decision.objection:
            attempt.circumstances = circumstances
            raise decision.objection
        return True

    async def _has_settled(self, attempt: Attempt, side: FoundSideFiles) -> bool:
        """Whether every file is closed, and still as it was read. Which files a model has is known only now."""
        look = await self._look(list(attempt.stamps))
        return not look.delay and look.stamps == attempt.stamps and side.stamps.items() <= look.stamps.items()

    @staticmethod
    def _is_waiting(attempt: Attempt, last: Attempt) -> bool:
        """The wait for further files starts anew with each one that comes."""
        now = time.monotonic()
        has_begun = last.not_before and last.stamps == attempt.stamps
        attempt.not_before = last.not_before if has_begun else now + SECONDS_FOR_SIDE_FILES
        return now < attempt.not_before

    def _renew(self, model: ServedModel, snapshot: Snapshot) -> None:
        """Its files have the same bytes, though perhaps another place or other side files."""
        model.path = snapshot.model_path
        if model.side_files != snapshot.side_files:
            self._set_side_files(model, snapshot)
            self._catalog.changes += 1
            _logger.info("%s: version %d has taken its new side files", model.name, model.version)
        self._snapshots.put((model.name, model.version), snapshot)

    @staticmethod
    def _set_side_files(model: ServedModel, snapshot: Snapshot) -> None:
        model.set_side_files(snapshot.side_files)
        for contradiction in model.interfaces[model.description.method(None)].contradictions:
            _logger.warning("%s: version %d: %s", model.name, model.version, contradiction)

    async def _look(self, files: list[Path]) -> Look:
        unclosed = self._watcher.unclosed()
        return await asyncio.to_thread(lambda: Look.take(files, Writers(unclosed)))

    async def _promote(self, model: ServedModel, snapshot: Snapshot, started: float, how: str) -> None:
        self._set_side_files(model, snapshot)
        await self._promoter.promote(model, await self._placer.before_service(model))
        self._snapshots.put((model.name, model.version), snapshot)
        model.settings = self._catalog.config.settings_for(model.name).loaded_as(model.settings)
        self._catalog.loads[model.name, "ready"] += 1
        _logger.info("%s: version %d is ready (%s, %.2f s)", model.name, model.version, how, time.monotonic() - started)
        for driver, why in model.description.passed_over.items():
            level = logging.WARNING if driver in installed_drivers() else logging.DEBUG
            _logger.log(level, "%s: planned without the driver %s: %s", model.name, driver, why)
        for method, batching in model.description.batching.items():
            if batching.obstacle and model.settings.max_batch > 1:
                _logger.warning("%s: requests for %s are not batched: %s", model.name, method, batching.obstacle)

    def _refuse(self, key: Key, attempt: Attempt, last: Attempt, error: Exception, started: float) -> None:
        attempt.refusal = reason_of(error)
        attempt.pause = last.pause if last.stamps == attempt.stamps else 0
        attempt.lacks_memory = isinstance(error, OverBudgetError)
        if not isinstance(error, ModelError):
            attempt.refusal += "; it will be tried again"
            attempt.retry_later(now := time.monotonic(), max(1, (now - started) * _PAUSE_PER_SECOND_SPENT))
        is_same = last.refusal == attempt.refusal or (last.lacks_memory and attempt.lacks_memory)
        if is_same and last.stamps == attempt.stamps:
            return
        if isinstance(error, HeldBackError):
            _logger.warning("%s: the new files of version %d are held back: %s", *key, attempt.refusal)
        else:
            _logger.error("%s: version %d is refused: %s", *key, attempt.refusal)
            self._catalog.loads[key[0], "refused"] += 1
