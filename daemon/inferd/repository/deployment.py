"""Puts compiled plans into service within the memory budget, and gives back the memory of those that leave."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain

from inferd.config import ModelSettings
from inferd.errors import ProcessError
from inferd.modelfiles.task_specs import kind_of
from inferd.planning.verdict import Cause, Verdict
from inferd.repository import policy
from inferd.repository.budget import MemoryBudget, OverBudgetError
from inferd.repository.catalog import Catalog
from inferd.repository.faults import leave_device
from inferd.repository.host import PlanHost
from inferd.repository.plan import ServedPlan
from inferd.repository.source.snapshots import Key
from inferd.repository.version import Event, Version, VersionState, is_on_demand
from inferd.timers import Progress

_logger = logging.getLogger(__name__)

_REPLACED = "the model was replaced"


class Deployer:
    """Carries out swaps: a new version takes traffic only once it is warm, and the old one finishes its requests.

    Only the job that is running calls its coroutines. It owns each plan that it is given, also if it fails.
    """

    def __init__(
        self, catalog: Catalog, budget: MemoryBudget, host: PlanHost, on_freed: Callable[[Version], None]
    ) -> None:
        """`on_freed` is called with a version that has served, once its last plans are out of the workers."""
        self._catalog = catalog
        self._budget = budget
        self._host = host
        self._on_freed = on_freed
        self._draining: set[Version] = set()
        self._releases: dict[asyncio.Task[None], Sequence[ServedPlan]] = {}
        self._progress = Progress()

    def on_version_change(self, version: Version, event: Event | None, dropped: Sequence[ServedPlan]) -> None:
        """Carries out what a version has decided."""
        self._catalog.on_version_change(version)
        self._host.on_version_change(version)
        if version.state is VersionState.DRAINING:
            self._draining.add(version)
        else:
            self._draining.discard(version)
        if dropped:
            task = asyncio.create_task(self._release(version, event, dropped))
            self._releases[task] = dropped
            task.add_done_callback(self._end_release)
        self._progress.notify()

    def fits(self, key: Key, plan: ServedPlan, settings: ModelSettings) -> bool:
        """Whether a new version with this plan could be deployed."""
        try:
            self._to_unload_first(key, plan, self._budget.size_of_plan(plan), settings)
        except OverBudgetError:
            return False
        return True

    async def deploy(self, version: Version, device_plan: ServedPlan | None) -> None:
        """Takes a version from `LOADING` to `READY`. If that fails, everything serves as before."""
        with ExitStack() as undo:
            undo.callback(version.abandon)
            with ExitStack() as unused:
                if device_plan:
                    unused.callback(device_plan.close)
                paused = await self._make_room(version, device_plan, undo)
                unused.pop_all()
            if replaced := self._replaced_by(version.key):
                version.recent.expect_shapes_of(replaced[-1].recent)
            verdict = version.placement.verdict
            if not (device_plan and verdict and await self.add_device_plan(version, verdict, device_plan)):
                await self._host.load(version, version.plan)
            undo.pop_all()
        same_number = self._catalog.versions(version.name).get(version.number)
        version.open()
        for old in filter(None, (same_number, *paused)):
            old.retire()

    async def replace_plan(self, version: Version, plan: ServedPlan) -> None:
        """Warms a tuned plan, and has the version take it. Raises if the version keeps its old one."""
        try:
            await self._until_memory_is_back(self._budget.room_beside(version) - self._budget.size_of_plan(plan))
            if shortage := self._budget.shortage_for(version, plan):
                raise OverBudgetError(shortage)
            await self._host.load(version, plan)
            if version.state is not VersionState.READY:
                raise ProcessError("it stopped serving while its new plan was being loaded")
        except Exception:
            await self._discard(plan, _REPLACED)
            raise
        version.replace_plan(plan)

    async def add_device_plan(self, version: Version, verdict: Verdict, plan: ServedPlan) -> bool:
        """Warms the plan on its device, and has the version take it. Returns false if the version goes without."""
        state = version.state
        version.place(verdict.changed(Cause.PENDING, "it is being loaded"), time.monotonic())
        try:
            await self._host.load(version, plan)
        except ProcessError as error:
            leave_device(version, error)
        else:
            if version.state is state:
                version.place(verdict, time.monotonic(), plan)
                return True
        await self._discard(plan, _REPLACED)
        return False

    def retire_surplus(self, name: str) -> None:
        """Retires the versions of a model that the policy no longer wants, and that stand in for no other."""
        serving = dict(self._catalog.versions(name))
        statuses = self._catalog.statuses(name)
        for number in policy.surplus(self._catalog.policy(name), statuses, serving):
            why = "the version policy no longer wants it" if number in statuses else "its files are gone"
            _logger.info("%s: version %d is unloaded, since %s", name, number, why)
            serving[number].retire()

    async def _make_room(self, version: Version, device_plan: ServedPlan | None, undo: ExitStack) -> list[Version]:
        """Takes versions out of memory if it has to, and returns those that it has paused. Raises `OverBudgetError`."""
        need = self._budget.size_of(version, device_plan)
        await self._until_memory_is_back(self._budget.room(version.is_on_demand) - need)
        first = self._to_unload_first(version.key, version.plan, need, version.settings)
        paused = [old for old in first if old.state is VersionState.READY]
        for old in paused:
            old.pause()
            undo.callback(_resume, old)
        await self._progress.until(lambda: not any(old.is_in_use for old in paused))
        for old in first:
            for plan in old.plans:
                await self._host.evict(plan, _REPLACED)
        return paused

    async def _until_memory_is_back(self, spare: int) -> None:
        """Updates that come fast must not pile up in memory.

        An answer with text or speech may go on for minutes, so its plan is waited for only past the `spare` bytes.
        """

        def is_back() -> bool:
            leaving = [*chain(*(version.plans for version in self._draining), *self._releases.values())]
            may_linger = all(kind_of(plan.description.task) for plan in leaving)
            return not leaving or (may_linger and sum(map(self._budget.size_of_plan, leaving)) <= spare)

        await self._progress.until(is_back)

    def _replaced_by(self, key: Key) -> list[Version]:
        """Gives the serving versions that would go once this one serves, lowest first."""
        name, number = key
        serving = self._catalog.versions(name)
        gone = policy.surplus(self._catalog.policy(name), self._catalog.statuses(name), {*serving, number})
        return [serving[each] for each in sorted(gone | {number}) if each in serving]

    def _to_unload_first(self, key: Key, plan: ServedPlan, need: int, settings: ModelSettings) -> list[Version]:
        """Raises `OverBudgetError`. A version whose files have been removed makes way only if it has to."""
        replaced = self._replaced_by(key)
        statuses = self._catalog.statuses(key[0])
        first = [old for old in replaced if settings.unload_first or old.state is VersionState.DAMAGED]
        with_removed = [old for old in replaced if old in first or old.number not in statuses]
        on_demand = is_on_demand(plan, settings)
        for gone in (first, with_removed):
            if need <= self._budget.room(on_demand, gone):
                return gone
        raise self._budget.refusal(plan, need, on_demand, first, replaced)

    async def _release(self, version: Version, event: Event | None, plans: Sequence[ServedPlan]) -> None:
        try:
            for plan in plans:
                has_left_device = not event and version.can_do_without(plan)
                await self._discard(plan, "the model left its device" if has_left_device else _REPLACED)
            if event is Event.IDLE:
                self._on_freed(version)
        except Exception:
            _logger.exception("%s: version %d could not be unloaded", *version.key)

    def _end_release(self, task: "asyncio.Task[None]") -> None:
        del self._releases[task]
        self._progress.notify()

    async def _discard(self, plan: ServedPlan, cause: str) -> None:
        await self._host.evict(plan, cause)
        plan.close()


def _resume(version: Version) -> None:
    if version.state is VersionState.PAUSED:  # It may have been retired or damaged meanwhile.
        version.open()
