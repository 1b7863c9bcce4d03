"""Keeps what is served in step with what is in the model directory."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from inferd.config.live import LiveConfig
from inferd.errors import BadRequestError, NotFoundError
from inferd.modelfiles.triton_config import TritonConfig
from inferd.planning.verdict import Cause
from inferd.repository.budget import MemoryBudget
from inferd.repository.candidate import Candidate
from inferd.repository.catalog import Catalog
from inferd.repository.deployment import Deployer
from inferd.repository.host import PlanHost
from inferd.repository.index import entries_of, why_not_loaded
from inferd.repository.jobs.compiler_client import CompilerClient
from inferd.repository.jobs.loading import Loader
from inferd.repository.jobs.placing import Placer
from inferd.repository.jobs.queue import Job, JobKind, JobQueue
from inferd.repository.jobs.tuning import Tuner
from inferd.repository.jobs.update_guard import PartialUpdateGuard
from inferd.repository.plan import ServedPlan
from inferd.repository.source.directory import ModelDirectory, Survey
from inferd.repository.source.file_snapshot import FileSnapshot
from inferd.repository.source.side_files import Listing
from inferd.repository.source.snapshots import Key, SnapshotStore
from inferd.repository.version import Event, Version, VersionState
from inferd.restarting import keep_running
from inferd.timers import Progress, is_set_within

_logger = logging.getLogger(__name__)

#: Events come in bursts.
_SECONDS_BETWEEN_SCANS = 0.05


class ModelRepository:
    """Runs two loops: one scans the directory into the catalog, and one runs the jobs that follow from that."""

    def __init__(
        self,
        root: Path,
        config: LiveConfig,
        compiler: CompilerClient,
        host: PlanHost,
        on_unloaded: Callable[[Version], None],
    ) -> None:
        """Lists the directory, so that the index is complete from the start. Raises `ConfigError` if it cannot."""
        self._config = config
        self._on_unloaded = on_unloaded
        self._scan_is_due = asyncio.Event()
        self._directory = ModelDirectory(root, self._scan_is_due.set)
        listing = self._directory.first_listing(config.given)
        config.set_model_tables(_model_tables(listing))

        self.catalog = Catalog(config, listing)
        self.budget = MemoryBudget(config, self.catalog, host)
        self._snapshots = SnapshotStore(config.current.cache.dir, root)
        self._guard = PartialUpdateGuard(config, self.catalog, self._snapshots, self._directory.watcher)
        self._deployer = Deployer(self.catalog, self.budget, host, self._on_freed)
        self._tuner = Tuner(compiler, self.budget, self._deployer)
        self._placer = Placer(config, compiler, self.budget, self._deployer, host)
        self._loader = Loader(
            config=config,
            catalog=self.catalog,
            directory=self._directory,
            snapshots=self._snapshots,
            guard=self._guard,
            compiler=compiler,
            placer=self._placer,
            deployer=self._deployer,
            listener=self._on_version_change,
        )
        self._jobs = JobQueue(self._due_jobs, self._on_job_done)

        self._scans_begun = 0
        self._scans_ended = 0
        #: The last scan took these.
        self._files: Mapping[Key, FileSnapshot] = {}
        self._reported: set[str] = set()
        #: This is true if there has been a scan or a load since the queue last looked for loads.
        self._has_news = False
        self._is_loading = True
        self._progress = Progress()
        self._ready = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether each model that was there at the start has been loaded or refused."""
        return self._ready.is_set()

    async def wait_until_ready(self, seconds: float) -> bool:
        return await is_set_within(self._ready, seconds)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._directory.watcher.run())
            tasks.create_task(keep_running("scanning the model directory", self._keep_scanning))
            tasks.create_task(keep_running("loading models", self._jobs.run))

    # What operators and clients ask for.

    def reconsider(self) -> None:
        """Follows a reload of the config. What was refused is tried again, and so is what would now load otherwise."""
        self._placer.reconsider(self.catalog.all_versions())
        for candidate in self.catalog.candidates.values():
            candidate.retry_if_refused()
        self._apply_settings()

    async def load(self, name: str, override: TritonConfig | None) -> None:
        """Returns once the model is served as its files are now, which this confirms as meant.

        Raises `NotFoundError`, or `BadRequestError` if it is not served. Its configuration is then as it was before.
        """
        with self._directory.asked_for(name, override):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._config.current.repository.compile_timeout):
                    await self._scan_now()
                    self._confirm(name)
                    await self._scan_now()
                    # A load that was under way may have read older files, which only the next scan can tell.
                    while self.catalog.is_loading(name):
                        await self._progress.until(lambda: not self.catalog.is_loading(name))
                        await self._scan_now()
            if not any(entries_of(self.catalog, name)):
                raise NotFoundError(f"unknown model '{name}'")
            if why_not := why_not_loaded(self.catalog, name):
                raise BadRequestError(f"model '{name}' is not loaded: {why_not}")

    def unload(self, name: str) -> None:
        """The model finishes its requests, and stays out until it is loaded by name or leaves the directory."""
        if name in self.catalog.names():
            self.catalog.set_unloaded(name, True)
            self._directory.set_override(name, None)
            self._deployer.retire_surplus(name)

    def _confirm(self, name: str) -> None:
        self.catalog.set_unloaded(name, False)
        for key, files in self._files.items():
            if key[0] == name and (not files.delay or files.delay.is_brief):
                self._guard.confirm(key, files.stamps)
        for key, candidate in self.catalog.candidates.items():
            if key[0] == name:
                candidate.retry_if_refused()
                candidate.stop_waiting()

    async def _scan_now(self) -> None:
        """Returns after a scan that has begun since this call."""
        earlier = self._scans_begun
        self._scan_is_due.set()
        await self._progress.until(lambda: self._scans_ended > earlier)

    # The first loop: from the directory to the catalog.

    async def _keep_scanning(self) -> None:
        while True:
            self._scan_is_due.clear()
            self._scans_begun += 1
            pause = self._config.current.repository.rescan_interval
            candidates = self.catalog.candidates
            known = {key: candidate.known_files for key, candidate in candidates.items()}
            revisions = {candidate: candidate.revision for candidate in candidates.values()}
            try:
                survey = await self._directory.survey(self._config.given, known)
            except OSError as error:
                self._report([f"cannot read {self._directory.root}: {error.strerror}"])
                self.catalog.observe_nothing()
            else:
                self._take_in(survey, revisions)
                pause = min(pause, self.catalog.seconds_until_due(time.monotonic()))
            self._scans_ended = self._scans_begun
            self._has_news = True
            self._jobs.wake()
            self._progress.notify()
            await is_set_within(self._scan_is_due, pause)
            await asyncio.sleep(_SECONDS_BETWEEN_SCANS)

    def _take_in(self, survey: Survey, revisions: Mapping[Candidate, int]) -> None:
        self._files = survey.files
        has_lost_files = self.catalog.observe(survey, revisions, time.monotonic())
        if self._config.set_model_tables(_model_tables(survey.listing)):
            self._apply_settings()
        self._guard.observe(survey)
        if has_lost_files:  # Such a version may stay as a stand-in, but it now makes way.
            self._retry_those_that_lacked_memory()
        for name in self.catalog.names():
            self._deployer.retire_surplus(name)
        self._report([*survey.listing.problems(), *self._config_problems()])

    def _apply_settings(self) -> None:
        for version in self.catalog.all_versions():
            has_taken_all = version.reconfigure(self._config.current.settings_for(version.name))
            if not has_taken_all and (candidate := self.catalog.candidates.get(version.key)):
                candidate.retry()
        self._scan_is_due.set()

    def _config_problems(self) -> list[str]:
        """Each may be a misspelling, or the model may come later."""
        config = self._config.given
        found = self.catalog.scan.models
        problems = []
        for name in config.models:
            if name not in found:
                problems.append(f"[models.{name}] is in the config, but there is no such model")
                continue
            missing = sorted(config.settings_for(name).traffic_weights.keys() - found[name].keys())
            problems += [f"models.{name}.traffic names version {number}, which is not there" for number in missing]
        return problems

    def _report(self, problems: list[str]) -> None:
        """Logs each problem once, for as long as it lasts."""
        for problem in problems:
            if problem not in self._reported:
                _logger.warning("%s", problem)
        self._reported = set(problems)

    # The second loop: from the catalog to jobs.

    async def _due_jobs(self) -> list[Job]:
        """Nothing is tuned or tried on a device while a model is still to be loaded."""
        if self._has_news:
            await self._take_stock()
        if self._is_loading:
            jobs = [self._loader.job_for(name) for name in self.catalog.names()] if self._scans_ended else []
        else:
            jobs = [self._background_job_for(version) for version in self.catalog.all_versions()]
        return [job for job in jobs if job]

    def _background_job_for(self, version: Version) -> Job | None:
        return self._tuner.job_for(version) if self._tuner.is_pending(version) else self._placer.job_for(version)

    async def _take_stock(self) -> None:
        self._has_news = False
        await self._guard.tidy()
        names = self.catalog.names()
        done = [name for name in names if self._loader.is_done_with(name)]
        for name in done:
            self._loader.conclude(name)
        self._is_loading = done != names
        if (record := self._snapshots.changed_record(self.catalog.serving_keys())) is not None:
            await asyncio.to_thread(self._snapshots.save, record)
        if not self._is_loading:
            self._ready.set()

    def _on_job_done(self, job: Job) -> None:
        if job.kind is JobKind.LOAD:
            self._has_news = True
            self._scan_is_due.set()  # The load may have found further files to watch.
            self._progress.notify()

    # What versions report.

    def _on_version_change(self, version: Version, event: Event | None, dropped: Sequence[ServedPlan]) -> None:
        was_listed = self.catalog.lists(version)
        candidate = self.catalog.candidates.get(version.key) if was_listed else None
        self._deployer.on_version_change(version, event, dropped)
        verdict = version.placement.verdict
        if event is Event.SET_ASIDE and was_listed:
            _logger.error("%s: version %d is %s", *version.key, version.failure)
            self.catalog.count_load(version.name, "set_aside")
            if candidate:
                candidate.set_aside(str(version.failure), time.monotonic())
        elif event is Event.DAMAGE and version.state is VersionState.DAMAGED:
            _logger.warning("%s: its file in the cache has been written to; loading it again", version.name)
            if candidate:
                candidate.retry()
        elif verdict and verdict.cause is Cause.WRONG and any(map(version.can_do_without, dropped)):
            self._placer.remember_wrong_answer(verdict)
        if event in (Event.SET_ASIDE, Event.DAMAGE):
            self._scan_is_due.set()

    def _on_freed(self, version: Version) -> None:
        self._on_unloaded(version)
        self._retry_those_that_lacked_memory()

    def _retry_those_that_lacked_memory(self) -> None:
        for candidate in self.catalog.candidates.values():
            if candidate.attempt and candidate.attempt.lacks_memory:
                candidate.retry()
        self._scan_is_due.set()


def _model_tables(listing: Listing) -> dict[str, Mapping[str, object]]:
    return {name: triton.settings for name, triton in listing.triton.items() if triton.settings}
