"""Finds out whether a device should run a version: before it serves if the driver list is obeyed, or else behind it."""

import asyncio
import logging
import time

from inferd.config.live import LiveConfig
from inferd.errors import NoRoomError, reason_of
from inferd.planning.cache import PlanCache
from inferd.planning.verdict import Cause, Verdict, remember
from inferd.repository.budget import MemoryBudget
from inferd.repository.deployment import Deployer
from inferd.repository.host import PlanHost
from inferd.repository.jobs.compiler_client import CompilerClient
from inferd.repository.jobs.queue import Job, JobKind
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionState

_logger = logging.getLogger(__name__)

#: There is a plan if the verdict is in the device's favour.
_Outcome = tuple[Verdict, ServedPlan | None]


class Placer:
    """Says which versions are to be tried on a device, and remembers the devices that this machine lacks."""

    def __init__(
        self, config: LiveConfig, compiler: CompilerClient, budget: MemoryBudget, deployer: Deployer, host: PlanHost
    ) -> None:
        self._config = config
        self._compiler = compiler
        self._budget = budget
        self._deployer = deployer
        self._host = host
        #: It is keyed by the drivers and their options.
        self._unavailable: dict[str, Verdict] = {}
        self._reported: set[str] = set()

    def job_for(self, version: Version) -> Job | None:
        placement = version.placement
        if version.state is not VersionState.READY or version.device_plan or not placement.verdict:
            return None
        is_first_try = placement.verdict.cause is Cause.PENDING
        if version.description.has_state and not is_first_try:  # Its sequences are on the CPU now.
            return None
        is_due = time.monotonic() >= placement.retry_at or (is_first_try and version.has_known_shapes)
        return PlaceJob(self, version) if is_due else None

    async def before_service(self, version: Version) -> ServedPlan | None:
        """Gives a new version its first verdict. Returns a plan if the driver list puts it on a device."""
        drivers = version.description.untried_devices
        if not drivers:
            return None
        if version.settings.placement == "auto" and _devices_of(version) not in self._unavailable:
            version.place(Verdict(drivers, Cause.PENDING, "it has not been tried yet"), time.monotonic())
            version.reconsider_devices()
            return None
        verdict, plan = await self.ask(version)
        self._settle(version, verdict)
        return plan

    def reconsider(self, versions: list[Version]) -> None:
        """After a reload of the config, a device that was missing or had failed is tried again."""
        self._unavailable.clear()
        for version in versions:
            verdict = version.placement.verdict
            if verdict and (verdict.cause.is_transient or verdict.cause is Cause.UNAVAILABLE):
                version.reconsider_devices()

    def remember_wrong_answer(self, verdict: Verdict) -> None:
        """Stores the verdict in the background, so that the device gets no second chance after a restart."""
        cache = self._config.current.cache
        asyncio.get_running_loop().run_in_executor(None, remember, PlanCache(cache.dir, cache.max_size), verdict)

    async def ask(self, version: Version) -> _Outcome:
        """A failure becomes a verdict, since the version can do without a device. A job may also give way."""
        if known := self._unavailable.get(_devices_of(version)):
            return known, None
        may_measure = version.settings.placement == "ordered" or version.has_known_shapes
        try:
            verdict, plan = await self._compiler.place(version, self._host.topology, may_measure)
        except Exception as error:
            if isinstance(error, NoRoomError) and version.state is VersionState.READY:
                raise
            return Verdict(version.description.untried_devices, Cause.FAILED, reason_of(error)), None
        if verdict.cause is Cause.UNAVAILABLE:
            self._unavailable[_devices_of(version)] = verdict
        return verdict, plan

    async def apply(self, version: Version, verdict: Verdict, plan: ServedPlan | None) -> None:
        """Gives a serving version its verdict, and the plan if that fits and loads."""
        if not plan:
            self._settle(version, verdict)
        elif version.state is not VersionState.READY:
            plan.close()
        elif shortage := self._budget.shortage_for(version, plan):
            plan.close()
            self._settle(version, verdict.changed(Cause.FAILED, shortage))
        elif await self._deployer.add_device_plan(version, verdict, plan):
            self._report(version, verdict)

    def _settle(self, version: Version, verdict: Verdict) -> None:
        version.place(verdict, time.monotonic())
        self._report(version, verdict)

    def _report(self, version: Version, verdict: Verdict) -> None:
        if verdict.cause is Cause.UNAVAILABLE:
            if str(verdict) not in self._reported:
                self._reported.add(str(verdict))
                _logger.info("models run without %s: %s", verdict.driver, verdict.reason)
        elif verdict.cause is not Cause.PENDING:
            level = logging.WARNING if verdict.cause.is_transient or verdict.cause is Cause.WRONG else logging.INFO
            _logger.log(level, "%s: version %d is %s", *version.key, version.placement.shown)


class PlaceJob(Job):
    """Races one serving version's CPU plan against its devices."""

    def __init__(self, placer: Placer, version: Version) -> None:
        super().__init__(JobKind.PLACE, version)
        self._placer = placer
        self._version = version

    async def measure(self) -> None:
        self._outcome = await self._placer.ask(self._version)

    async def apply(self) -> None:
        await self._placer.apply(self._version, *self._outcome)


def _devices_of(version: Version) -> str:
    return repr([(name, version.settings.options.get(name)) for name in version.description.untried_devices])
