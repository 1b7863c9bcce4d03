"""The repository's parts over a real directory, for a `simulated` test that takes the place of its two loops."""

import time
from unittest import mock

from inferd.config import load_config
from inferd.config.live import LiveConfig
from inferd.errors import ProcessError
from inferd.repository.budget import MemoryBudget
from inferd.repository.candidate import Attempt
from inferd.repository.catalog import Catalog
from inferd.repository.deployment import Deployer
from inferd.repository.index import entries_of
from inferd.repository.routing import VersionRouter
from inferd.repository.source.directory import ModelDirectory
from inferd.timers import Progress
from support.daemon import put
from support.plans import is_open, plan_of, version_of
from support.simulation import cleanup, settle


def config_of(*settings):
    return load_config(None, ["repository.memory_budget=1000", *settings])


class FakeHost:
    """A `PlanHost` with two workers. The test can hold up or fail what it does with any plan."""

    def __init__(self):
        self.loaded = set()
        #: This has each load and each eviction of a loaded plan, as it ends.
        self.history = []
        self.failing = set()
        self._held = set()
        self._progress = Progress()

    def hold(self, plan):
        self._held.add(plan)

    async def let_go(self, plan):
        self._held.remove(plan)
        self._progress.notify()
        await settle()

    def concurrency(self, plan):
        return 2

    async def load(self, version, plan):
        await self._progress.until(lambda: plan not in self._held)
        assert is_open(plan)
        if plan in self.failing:
            raise ProcessError("the warm-up failed")
        self.loaded.add(plan)
        self.history.append(("load", plan))

    async def evict(self, plan, cause):
        await self._progress.until(lambda: plan not in self._held)
        if plan in self.loaded:
            self.loaded.remove(plan)
            self.history.append(("evict", plan))

    def on_version_change(self, version):
        """It has no requests that could wait for a version."""


class Repository:
    """A catalog, a deployer and a router. Files count as settled at once."""

    def __init__(self, root, *settings, make_host=lambda config: FakeHost()):
        cleanup().enter_context(mock.patch("inferd.repository.source.file_snapshot.SETTLE_SECONDS", 0))
        cleanup().callback(self._close_plans)
        self.root = root
        self.config = LiveConfig(config_of(*settings))
        self.host = make_host(self.config)
        # The test says when to scan, and closing an inotify instance takes the kernel longer than a whole test.
        with mock.patch("inferd.repository.source.directory.Watcher", **{"return_value.unclosed.return_value": []}):
            self._directory = ModelDirectory(root, on_change=None)
        self.catalog = Catalog(self.config, self._directory.first_listing(self.config.given))
        self.budget = MemoryBudget(self.config, self.catalog, self.host)
        self.freed = []
        self.deployer = Deployer(self.catalog, self.budget, self.host, self.freed.append)
        self.router = VersionRouter(self.catalog)
        self._plans = []

    def reload(self, *settings):
        self.config.replace(config_of(*settings))
        for version in self.catalog.all_versions():
            version.reconfigure(self.config.current.settings_for(version.name))

    def path(self, number, name="m"):
        return self.root / f"{name}/{number}/model.onnx"

    async def survey(self):
        """Gives a scan that the catalog has yet to take in, and the revisions at its start."""
        candidates = self.catalog.candidates
        revisions = {candidate: candidate.revision for candidate in candidates.values()}
        known = {key: candidate.known_files for key, candidate in candidates.items()}
        return await self._directory.survey(self.config.given, known), revisions

    async def scan(self):
        return self.catalog.observe(*await self.survey(), time.monotonic())

    async def add(self, number, name="m", content=b"a model"):
        """Writes a version's file, and gives its candidate."""
        put(self.path(number, name), content)
        await self.scan()
        return self.catalog.candidates[name, number]

    async def record(self, candidate, **outcome):
        """Notes a try of the files as they are now."""
        survey, _ = await self.survey()
        candidate.record(Attempt(survey.files[candidate.key].stamps, candidate.side_files.content, **outcome))

    def plan(self, size=100, **traits):
        self._plans.append(plan := plan_of(size, **traits))
        return plan

    async def new_version(self, number, name="m", **traits):
        """Gives a version that is `LOADING`."""
        candidate = await self.add(number, name)
        settings = self.config.current.settings_for(name)
        return version_of(
            self.plan(**traits), self.deployer.on_version_change, candidate.key, candidate.found.path, settings
        )

    async def deploy(self, version, device_plan=None):
        """Does what a load does once it has compiled the files."""
        await self.deployer.deploy(version, device_plan)
        await self.record(self.catalog.candidates[version.key])
        self.deployer.retire_surplus(version.name)

    async def serve(self, number, name="m", **traits):
        version = await self.new_version(number, name, **traits)
        await self.deploy(version)
        await settle()
        return version

    def index(self, name="m"):
        return {entry.version: (entry.state, entry.reason) for entry in entries_of(self.catalog, name)}

    def _close_plans(self):
        for plan in filter(is_open, self._plans):
            plan.close()
