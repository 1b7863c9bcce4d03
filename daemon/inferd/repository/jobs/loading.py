"""Loading: from a candidate's files, or from the cache after a restart, to a version that serves."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

import msgspec

from inferd.config import ModelSettings
from inferd.config.live import LiveConfig
from inferd.errors import SetupError, reason_of
from inferd.graph.errors import ModelError
from inferd.ipc import messages
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.task_specs import Unusable, kind_of
from inferd.registry import installed_drivers
from inferd.repository import policy
from inferd.repository.budget import OverBudgetError
from inferd.repository.candidate import Attempt, Candidate
from inferd.repository.catalog import Catalog
from inferd.repository.deployment import Deployer
from inferd.repository.jobs.compiler_client import CompilerClient, Reading
from inferd.repository.jobs.placing import Placer
from inferd.repository.jobs.queue import Job, JobKind
from inferd.repository.jobs.update_guard import Decision, HeldBackError, PartialUpdateGuard
from inferd.repository.plan import ServedPlan
from inferd.repository.source.directory import ModelDirectory
from inferd.repository.source.snapshots import Key, Snapshot, SnapshotStore
from inferd.repository.source.updates import SECONDS_FOR_SIDE_FILES
from inferd.repository.version import Listener, Metadata, Version, VersionState
from inferd.tasks.requirements import check_installed, configured

_logger = logging.getLogger(__name__)

#: A model that fails slowly must not keep the others from loading.
_PAUSE_PER_SECOND_SPENT = 4


class _TooEarlyError(Exception):
    """The files may still be changing, so nothing follows from this try."""


@dataclass(frozen=True)
class Loader:
    """Says which loads are due, and has the steps that all loads share. It is the only maker of `Version`s."""

    config: LiveConfig
    catalog: Catalog
    directory: ModelDirectory
    snapshots: SnapshotStore
    guard: PartialUpdateGuard
    compiler: CompilerClient
    placer: Placer
    deployer: Deployer
    #: Each new version reports its changes to this.
    listener: Listener

    def job_for(self, name: str) -> Job | None:
        """Gives the model's next load, unless it has none or its files have to wait."""
        if number := max(self._to_restore(name), default=None):
            return RestoreJob(self, (name, number))
        untried = self.catalog.untried(name, self.snapshots.restorable(name))
        return next((LoadJob(self, candidate) for candidate in untried if not candidate.delay), None)

    def is_done_with(self, name: str) -> bool:
        """Whether the model has nothing left to load, but for files whose writer has stalled."""
        return not (self._to_restore(name) or self.catalog.untried(name, self.snapshots.restorable(name)))

    def conclude(self, name: str) -> None:
        """For a model with nothing left to load, gives up restoring its versions and replacing its damaged ones."""
        self.snapshots.give_up_restoring(name, self.snapshots.restorable(name))
        for version in list(self.catalog.versions(name).values()):
            if version.state is VersionState.DAMAGED:
                version.retire()

    def settings_for(self, key: Key, side_files: SideFiles) -> ModelSettings:
        return side_files.triton.completed(self.config.current.settings_for(key[0]))

    async def compile(
        self, key: Key, reading: Reading, settings: ModelSettings, order: messages.Build | messages.Restore
    ) -> ServedPlan | None:
        """A plan that does not fit is passed over for a compact one, since drivers trade memory for time."""
        plan = await self.compiler.build(reading, settings, order)
        if plan and plan.description.tuning != "none" and not self.deployer.fits(key, plan, settings):
            plan.close()
            return await self.compiler.build(reading, settings, msgspec.structs.replace(order, is_compact=True))
        return plan

    async def serve(self, key: Key, plan: ServedPlan, settings: ModelSettings, snapshot: Snapshot) -> Version:
        """Makes a version of the plan, and puts it into service. It owns the plan, also if it fails."""
        with ExitStack() as unused:
            unused.callback(plan.close)
            metadata = Metadata.of(plan.description, snapshot.side_files)
            version = Version(key, snapshot.model_path, plan, settings, metadata, self.listener)
            device_plan = await self.placer.before_service(version)
            unused.pop_all()
        _report_contradictions(version)
        await self.deployer.deploy(version, device_plan)
        self.snapshots.put(key, snapshot)
        version.reconfigure(self.config.current.settings_for(version.name))
        return version

    def renew(self, version: Version, snapshot: Snapshot) -> None:
        """Has a version follow files that have the same bytes as its own."""
        has_new_side_files = snapshot.side_files != version.metadata.side_files
        version.renew(snapshot.model_path, snapshot.side_files)
        self.snapshots.put(version.key, snapshot)
        if has_new_side_files:
            _report_contradictions(version)
            _logger.info("%s: version %d has taken its new side files", *version.key)

    def announce(self, version: Version, how: str, started: float) -> None:
        name = version.name
        self.catalog.count_load(name, "ready")
        _logger.info("%s: version %d is ready (%s, %.2f s)", *version.key, how, time.monotonic() - started)
        for driver, why in version.description.passed_over.items():
            level = logging.WARNING if driver in installed_drivers() else logging.DEBUG
            _logger.log(level, "%s: planned without the driver %s: %s", name, driver, why)
        for method in version.description.public_methods:
            obstacle = version.description.batching[method].obstacle
            if obstacle and version.settings.max_batch > 1:
                _logger.warning("%s: requests for %s are not batched: %s", name, method, obstacle)
        _report_task(version)

    def _to_restore(self, name: str) -> set[int]:
        catalog = self.catalog
        before = self.snapshots.restorable(name)
        return policy.to_restore(catalog.policy(name), catalog.statuses(name), catalog.versions(name), before)


class RestoreJob(Job):
    """Serves a version from the cache as it was before a restart, since its files cannot serve."""

    def __init__(self, loader: Loader, key: Key) -> None:
        super().__init__(JobKind.LOAD, key[0])
        self._loader = loader
        self._key = key

    async def apply(self) -> None:
        loader = self._loader
        name, number = key = self._key
        started = time.monotonic()
        snapshot = loader.snapshots.get(key)
        assert snapshot
        try:
            settings = loader.settings_for(key, snapshot.side_files)
            plan = await loader.compile(key, Reading(snapshot.model_path), settings, messages.Restore(snapshot.sources))
            assert plan
            version = await loader.serve(key, plan, settings, snapshot)
            loader.announce(version, "as it was before the restart", started)
        except Exception as error:
            _logger.warning("%s: version %d cannot be served as it was before the restart: %s", *key, error)
        loader.snapshots.give_up_restoring(name, [number])
        loader.deployer.retire_surplus(name)


class LoadJob(Job):
    """Tries one candidate: compiles its files, has them judged as a whole, serves them, and records the outcome."""

    def __init__(self, loader: Loader, candidate: Candidate) -> None:
        super().__init__(JobKind.LOAD, candidate.key[0])
        self._loader = loader
        self._candidate = candidate
        self._key = candidate.key
        self._side = candidate.side_files
        self._reading = Reading(candidate.found.path, dict(self._side.stamps))
        #: This shares the stamps of the reading, which grow as the files become known.
        self._attempt = Attempt(self._reading.stamps, self._side.content)
        self._started = time.monotonic()

    async def apply(self) -> None:
        config = self._loader.config.current
        is_final = True
        try:
            await self._load()
        except _TooEarlyError:
            is_final = False
        except Exception as error:
            self._refuse(error)
        self._candidate.record(self._attempt)
        if not is_final or config is not self._loader.config.current:
            self._candidate.retry()
        self._loader.deployer.retire_surplus(self._key[0])

    async def _load(self) -> None:
        """Raises `_TooEarlyError`, or what the files are refused for."""
        guard = self._loader.guard
        old = self._loader.catalog.versions(self._key[0]).get(self._key[1])
        settings = self._loader.settings_for(self._key, self._side.content)
        compiled = await self._compile(old, settings)
        with ExitStack() as unused:
            if compiled:
                unused.callback(compiled.close)
            plan = compiled or (old and old.plan)
            assert plan
            await self._check_settled()
            circumstances = guard.circumstances(self._key)
            decision = await guard.judge(self._key, plan, self._reading, self._side)
            if decision.may_be_early:
                self._wait_for_further_files()
            if decision.snapshot and not compiled:
                if not old or old.state is not VersionState.READY:
                    raise _TooEarlyError
                self._loader.renew(old, decision.snapshot)
            elif decision.snapshot and not self._has_refused_state(decision):
                unused.pop_all()
                version = await self._loader.serve(self._key, plan, settings, decision.snapshot)
                self._loader.announce(version, "from the cache" if plan.was_cached else "compiled", self._started)
        if decision.objection:
            self._attempt = replace(self._attempt, circumstances=circumstances)
            raise decision.objection

    async def _compile(self, old: Version | None, settings: ModelSettings) -> ServedPlan | None:
        """Gives None if the old version's plan will do."""
        loader = self._loader
        reading = self._reading
        is_reusable = old and old.state is VersionState.READY and old.settings == settings
        snapshot = loader.snapshots.get(self._key)
        order = messages.Build(
            serving=old.plan.sources if old and is_reusable else None,
            known_digests=frozenset(file.digest for file in snapshot.files.values()) if snapshot else frozenset(),
        )
        await loader.guard.before_reading(self._key, reading.path)
        reading.stamps |= (await loader.directory.snapshot([reading.path])).stamps
        try:
            return await loader.compile(self._key, reading, settings, order)
        except Exception:
            await self._check_settled()
            await loader.guard.after_failure(self._key, reading)
            raise

    async def _check_settled(self) -> None:
        """Every file must be closed, and still as it was read. Which files a model has is known only now."""
        stamps = self._reading.stamps
        current = await self._loader.directory.snapshot(list(stamps))
        has_changed = current.stamps != stamps
        has_same_side_files = self._side.stamps.items() <= stamps.items()
        if current.delay or has_changed or not has_same_side_files:
            raise _TooEarlyError

    def _wait_for_further_files(self) -> None:
        """Raises `_TooEarlyError` until the wait is over. It starts anew with each file that comes."""
        now = time.monotonic()
        last = self._candidate.attempt
        if last and last.not_before and last.stamps == self._attempt.stamps:
            not_before = last.not_before
        else:
            not_before = now + SECONDS_FOR_SIDE_FILES
        self._attempt = replace(self._attempt, not_before=not_before)
        if now < not_before:
            raise _TooEarlyError

    def _has_refused_state(self, decision: Decision) -> bool:
        """Whether the plan was made with the state of a `config.pbtxt` that does not take over."""
        kept = decision.snapshot and decision.snapshot.side_files.triton.state
        return bool(decision.objection) and kept != self._side.content.triton.state

    def _refuse(self, error: Exception) -> None:
        last = self._candidate.attempt
        if last and last.stamps != self._attempt.stamps:
            last = None
        attempt = replace(
            self._attempt,
            refusal=reason_of(error),
            lacks_memory=isinstance(error, OverBudgetError),
            pause=last.pause if last else 0,
        )
        if not isinstance(error, ModelError):
            now = time.monotonic()
            attempt = replace(attempt, refusal=f"{attempt.refusal}; it will be tried again")
            attempt = attempt.retried_later(now, max(1, (now - self._started) * _PAUSE_PER_SECOND_SPENT))
        self._attempt = attempt

        if last and (last.refusal == attempt.refusal or (last.lacks_memory and attempt.lacks_memory)):
            return  # It has been reported already.
        if isinstance(error, HeldBackError):
            _logger.warning("%s: the new files of version %d are held back: %s", *self._key, attempt.refusal)
        else:
            _logger.error("%s: version %d is refused: %s", *self._key, attempt.refusal)
            self._loader.catalog.count_load(self._key[0], "refused")


def _report_contradictions(version: Version) -> None:
    interface = version.metadata.interfaces[version.description.method(None)]
    for contradiction in interface.contradictions:
        _logger.warning("%s: version %d: %s", *version.key, contradiction)


def _report_task(version: Version) -> None:
    """A graph that was only ever meant for tensors may look as if it lacked its folder, so that is no warning."""
    spec = version.description.task
    if isinstance(spec, Unusable):
        _logger.info("%s: version %d takes only tensors: %s", *version.key, spec.problem)
    elif kind := kind_of(spec):
        try:
            check_installed(version.name, configured(version.name, spec, version.settings.text, kind))
        except SetupError as error:
            _logger.warning("%s", error)
