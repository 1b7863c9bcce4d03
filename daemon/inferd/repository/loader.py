"""Loads what the version policy wants, one version at a time, so that a board has to fit only one compiler."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferd.errors import reason_of
from inferd.files import Sources
from inferd.graph.errors import ModelError
from inferd.registry import installed_drivers
from inferd.repository import policy
from inferd.repository.attempts import Attempt, Look, Stamps, seconds_unchanged
from inferd.repository.catalog import Catalog, Key
from inferd.repository.compilation import compile_in_child
from inferd.repository.last_good import LastGood
from inferd.repository.mixtures import Mixtures
from inferd.repository.placement import Placer
from inferd.repository.policy import Standing
from inferd.repository.promotion import OverBudgetError, Promoter
from inferd.repository.tuning import Tuner
from inferd.repository.watcher import Watcher
from inferd.repository.writers import Writers
from inferd.runtime.spawner import Spawner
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
        last_good: LastGood,
        rescan: Callable[[], None],
    ) -> None:
        self._catalog, self._promoter, self._placer, self._spawner = catalog, promoter, placer, spawner
        self._watcher, self._last_good, self._rescan = watcher, last_good, rescan
        self._tuner, self._mixtures = tuner, Mixtures()

    async def make_round(self) -> bool:
        """At most one load for each model. True if none has any left, but for files whose writer has stalled."""
        for name in self._last_good.earlier.keys() - self._catalog.scan.models.keys():
            del self._last_good.earlier[name]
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
        key, is_serving = (model.name, model.version), model in self._catalog.versions(model.name).values()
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
            await self._promoter.promote(tuned, None)
        except Exception as error:
            self._tuner.give_up(model, error)
        else:
            tuned.carry_on_from(model)
            _logger.info("%s: version %d is tuned", model.name, model.version)
        self._rescan()

    async def _compile(
        self, key: Key, path: Path, stamps: Stamps, serving: Sources | None = None, earlier: Sources | None = None
    ) -> ServedModel | None:
        """A tuned plan from the cache is passed over if it does not fit, since the plain one may."""
        config = self._catalog.config
        ask = partial(compile_in_child, self._spawner, config, key, path, stamps, serving=serving, earlier=earlier)
        model = await ask()
        if model and model.description.tuning == "done" and not self._promoter.fits(model):
            model.close()
            return await ask(may_be_tuned=False)
        return model

    async def _remember(self) -> None:
        if (record := self._last_good.changed_record(self._catalog.models())) is not None:
            await asyncio.to_thread(self._last_good.save, record)

    async def _advance(self, name: str) -> bool:
        """False if the model has nothing left to load."""
        catalog, earlier = self._catalog, self._last_good.earlier.get(name, {})
        rule, found, serving = catalog.policy(name), catalog.standings(name), catalog.versions(name)
        if version := max(policy.to_restore(rule, found, serving, earlier), default=None):
            self._placer.hold_back()
            await self._restore((name, version))
            return True
        wanted = policy.wanted(rule, found, {*serving, *earlier})
        untried = [version for version in sorted(wanted, reverse=True) if found[version] is Standing.UNTRIED]
        if version := next((version for version in untried if (name, version) not in catalog.delays), None):
            self._placer.hold_back()
            await self._try((name, version), catalog.scan.models[name][version].path)
        elif not untried:
            earlier.clear()
            for damaged in [model for model in serving.values() if model.phase is Phase.PAUSED]:
                self._promoter.retire(damaged)
        return bool(untried)

    async def _restore(self, key: Key) -> None:
        served, started = self._last_good.earlier[key[0]].pop(key[1]), time.monotonic()
        path = Path(os.fsdecode(served.path))
        try:
            model = await self._compile(key, path, {}, earlier=served.sources)
            assert model
            await self._promote(model, started, "as it was before the restart")
        except Exception as error:
            _logger.warning("%s: version %d cannot be served as it was before the restart: %s", *key, error)
        self._rescan()

    async def _try(self, key: Key, path: Path) -> None:
        """No failure leaves this, since one model must not end the daemon."""
        catalog, config, started = self._catalog, self._catalog.config, time.monotonic()
        last, old = catalog.attempts.get(key) or Attempt(path), catalog.versions(key[0]).get(key[1])
        reusable = old if old and old.phase is Phase.OPEN and old.settings == config.settings_for(key[0]) else None
        attempt, model, failure = Attempt(path, (await self._look([path])).stamps), None, None
        try:
            sources = reusable.sources if reusable else None
            model = await self._compile(key, path, attempt.stamps, serving=sources)
        except Exception as error:
            failure = error
        # Which files lie behind a model is known only now.
        look = await self._look(list(attempt.stamps))
        is_premature = bool(look.delay) or look.stamps != attempt.stamps or self._may_be_mixed(attempt, model)
        attempt.pause = last.pause if last.stamps == attempt.stamps else 0
        if is_premature:
            if model:
                model.close()
        elif model:
            try:
                await self._promote(model, started, "from the cache" if model.was_cached else "compiled")
            except Exception as error:
                self._refuse(key, attempt, last, error, started)
        elif failure:
            self._refuse(key, attempt, last, failure, started)
        elif reusable:  # the same bytes, though perhaps in another place
            reusable.path, is_premature = path, reusable.phase is not Phase.OPEN
        attempt.holds = not is_premature and config is catalog.config
        catalog.attempts[key] = attempt
        if delay := attempt.review(look, time.monotonic()):
            catalog.delays[key] = delay
        self._rescan()

    def _may_be_mixed(self, attempt: Attempt, model: ServedModel | None) -> bool:
        if not model:
            return False
        serving, earlier = self._catalog.versions(model.name), self._last_good.earlier.get(model.name, {})
        if not (old := serving.get(model.version) or earlier.get(model.version)):
            return False
        now, age = time.monotonic(), seconds_unchanged(attempt.stamps)
        attempt.not_before = now + self._mixtures.seconds_to_wait(model.name, old.sources, model.sources, age, now)
        return attempt.not_before > now

    async def _look(self, files: list[Path]) -> Look:
        unclosed = self._watcher.unclosed()
        return await asyncio.to_thread(lambda: Look.take(files, Writers(unclosed)))

    async def _promote(self, model: ServedModel, started: float, how: str) -> None:
        await self._promoter.promote(model, await self._placer.before_service(model))
        model.settings = self._catalog.config.settings_for(model.name).loaded_as(model.settings)
        self._catalog.loads[model.name, "ready"] += 1
        _logger.info("%s: version %d is ready (%s, %.2f s)", model.name, model.version, how, time.monotonic() - started)
        for driver, why in model.description.passed_over.items():
            level = logging.WARNING if driver in installed_drivers() else logging.DEBUG
            _logger.log(level, "%s: planned without the driver %s: %s", model.name, driver, why)
        for method, why_not in model.batching.items():
            if why_not:
                _logger.warning("%s: requests for %s are not batched: %s", model.name, method, why_not)

    def _refuse(self, key: Key, attempt: Attempt, last: Attempt, error: Exception, started: float) -> None:
        attempt.refusal = reason_of(error)
        attempt.lacks_memory = isinstance(error, OverBudgetError)
        if not isinstance(error, ModelError):
            attempt.refusal += "; it will be tried again"
            attempt.retry_later(now := time.monotonic(), max(1, (now - started) * _PAUSE_PER_SECOND_SPENT))
        is_same = last.refusal == attempt.refusal or (last.lacks_memory and attempt.lacks_memory)
        if not (is_same and last.stamps == attempt.stamps):
            _logger.error("%s: version %d is refused: %s", *key, attempt.refusal)
            self._catalog.loads[key[0], "refused"] += 1
