"""The worker processes, and which plans each has loaded.

A serving plan is always loaded in one worker, and spreads to others when requests find that one busy. Loads go to a
worker that is not serving, so there may be one more worker than there are requests running.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from inferd.config.live import LiveConfig
from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import NoRoomError, ProcessError, UnavailableError
from inferd.ipc import messages
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.planning.plan import StepReport
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version
from inferd.scheduling.memory.broker import MemoryBroker
from inferd.scheduling.preemption import Preemptor
from inferd.scheduling.residents import Residents
from inferd.scheduling.restarts import RestartDelay
from inferd.scheduling.worker import LoadFailure, Worker
from inferd.timers import Progress, call_at

_logger = logging.getLogger(__name__)

#: A worker that has run no request for this long is taken to be free for a load.
_QUIET_SECONDS = 5


class PoolListener(Protocol):
    """Hears what happens in a pool."""

    def on_room(self) -> None:
        """A worker may have become free, or can now be started."""

    def on_death(self, worker: Worker, error: ChildEndedError) -> None: ...

    def on_failed_load(self, version: Version, plan: ServedPlan, error: ProcessError) -> None:
        """A serving plan has killed the worker that loaded it, or is now in no worker at all."""


class WorkerPool:
    """Starts, replaces and retires workers, and loads plans in them. Only the scheduler uses it."""

    _keeps_levels_apart = True

    def __init__(
        self, spawner: Spawner, config: LiveConfig, preemptor: Preemptor, broker: MemoryBroker, listener: PoolListener
    ) -> None:
        self.broker = broker
        self._spawner = spawner
        self._config = config
        self._preemptor = preemptor
        self._cores = preemptor.cores
        self._listener = listener
        #: The oldest comes first. Requests go to the first that fits, so that the others fall idle and retire.
        self.workers: list[Worker] = []
        #: This counts the workers that were lost, by how they ended.
        self.deaths = Counter[str]()
        self._last_death: ChildEndedError | None = None
        self.residents = Residents(self.workers, broker, self._keeps_levels_apart)
        self._delay = RestartDelay()
        self._room = Progress()
        self._may_lack_plans = False
        self._is_stopped = False

    @property
    def capacity(self) -> int:
        """The number of requests that can run at once."""
        return self._cores.capacity

    def idle_with(self, plan: ServedPlan) -> Iterator[Worker]:
        return (worker for worker in self.workers if worker.is_idle and plan in worker.loaded)

    async def add(self, version: Version, plan: ServedPlan) -> None:
        """Returns once one worker has a new plan warm. Raises `ProcessError`, after a second try if the worker died."""
        resident = self.residents.add(version, plan)
        try:
            await self.broker.until_room(resident.claim, self.residents.bytes_to_load(plan))
            try:
                await self._load_in_spare(plan)
            except ChildEndedError:
                await self._load_in_spare(plan)
        except NoRoomError as error:
            raise ProcessError(str(error)) from None

    def keep_loaded(self, version: Version, plan: ServedPlan) -> None:
        self.residents.add(version, plan).is_kept = True
        self._restore()

    def spread(self, version: Version, plan: ServedPlan) -> bool:
        """Begins to load the plan in one more worker, unless that is under way. Returns false if none is to spare."""
        self.residents.add(version, plan)
        if any(plan in each.loading or (each.has_only_upkeep and plan in each.loaded) for each in self.workers):
            return True
        if worker := self._spare_for(plan, is_new=False):
            self._load_behind(worker, plan)
        return worker is not None

    async def evict(self, plan: ServedPlan) -> None:
        """Has each worker drop the plan, after what it is doing. No request may be started on the plan meanwhile."""
        resident = self.residents.remove(plan)
        holders = [worker for worker in self.workers if worker.holds(plan)]
        try:
            await asyncio.shield(asyncio.gather(*(worker.start(partial(worker.unload, plan)) for worker in holders)))
        finally:
            if resident:
                resident.charge.resize(0)

    async def explain(self, version: Version, plan: ServedPlan, method: str) -> list[StepReport]:
        holders = [worker for worker in self.workers if worker.holds(plan)]
        if not holders or plan not in self.residents:
            raise UnavailableError(f"model '{version.name}' is being loaded again")
        worker = max(holders, key=lambda each: each.served_at)  # It knows the sizes that depend on data.
        request = messages.Explain(plan.id, method, version.recent.shapes.get(method))
        seconds = self._config.current.repository.compile_timeout
        reply = await asyncio.shield(worker.start(partial(worker.call, request, messages.Explained, seconds)))
        return reply.steps

    def retire_idle(self, now: float, with_state: Collection[Worker]) -> None:
        """Ends workers that have been idle for long. Plans that only such a one has move to the oldest worker first."""
        timeout = self._config.current.scheduler.worker_idle_timeout
        for worker in reversed(self.workers[1:]):
            if not worker.is_idle or now - worker.active_at <= timeout or worker in with_state:
                continue
            only_here = self.residents.only_in(worker)
            if not only_here:
                self._retire(worker)
            quiet = [other for other in self.workers if other.is_idle and now - other.served_at > _QUIET_SECONDS]
            for plan in filter(self.residents.is_kept, only_here):
                oldest = next((other for other in self.workers if self.residents.suits(other, plan)), worker)
                is_due = oldest is not worker and oldest in quiet and now >= self.residents[plan].delay.not_before
                if is_due and self.residents.has_room_for(plan):
                    self._load_behind(oldest, plan)

    def retire_one(self, spared: Collection[object], level: int) -> bool:
        """Ends an idle worker that is no more urgent than the level, and that no plan needs, if there is one."""
        for worker in reversed(self.workers):
            may_go = worker.is_idle and worker not in spared and self.residents.level_of(worker) >= level
            if may_go and not self.residents.only_in(worker):
                self._retire(worker)
                return True
        return False

    def wake(self) -> None:
        """Lets all go on that waits for a worker, or for the memory to load a plan."""
        if not self._is_stopped:
            self._room.notify()
            self._listener.on_room()
            if self._may_lack_plans:
                self._restore()

    def giving_way(self, worker: Worker) -> AbstractContextManager[None]:
        """The process of the devices is never suspended, since its other worker may have a request."""
        may_wait = self._keeps_levels_apart and self.residents.level_of(worker) == NORMAL_PRIORITY
        return self._preemptor.in_background(worker.child) if may_wait else nullcontext()

    async def stop(self) -> None:
        self._is_stopped = True
        for worker in list(self.workers):
            await worker.stop()

    def _retire(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.close()

    async def _load_in_spare(self, plan: ServedPlan) -> None:
        def raise_failure(error: LoadFailure | None) -> None:
            if error:
                raise error

        worker = await self._room.until(lambda: self._spare_for(plan, is_new=True))
        await asyncio.shield(self._start_load(worker, plan, raise_failure))

    def _load_behind(self, worker: Worker, plan: ServedPlan) -> None:
        resident = self.residents[plan]

        def on_end(error: LoadFailure | None) -> None:
            if not error:
                resident.delay = RestartDelay()
                return
            self._pause(resident.delay)
            if isinstance(error, NoRoomError):
                return
            has_died = isinstance(error, ChildEndedError)
            if not has_died:
                _logger.warning("%s: one more worker cannot load it: %s", resident.version.name, error)
            if has_died or not any(plan in other.loaded for other in self.workers):
                self._listener.on_failed_load(resident.version, plan, error)

        self._start_load(worker, plan, on_end)

    def _start_load(
        self, worker: Worker, plan: ServedPlan, on_end: Callable[[LoadFailure | None], None]
    ) -> "asyncio.Task[None]":
        config = self._config.current
        version = self.residents[plan].version
        self.residents[plan].charge.resize(plan.shared_bytes)
        worker.memory.reserve(0, plan.description.footprint.activations)
        limits = plan.description.cpu_limits
        request = messages.Load(
            plan=plan.id,
            settings=version.settings,
            cache=messages.CacheFolder.of(config),
            max_threads=limits.max_threads(self._cores.topology),
            cpus=self._cores.topology.within(limits.cpus)[0],
            likely_shapes=None if version.is_on_demand else version.recent.shapes_of_short_runs,
        )
        return worker.start_loading(plan, request, config.repository.compile_timeout, on_end)

    def _spare_for(self, plan: ServedPlan, is_new: bool) -> Worker | None:
        """Finds or starts the worker in which a load delays the fewest requests."""
        now = time.monotonic()
        if now < self.residents[plan].delay.not_before or self._is_stopped or not self.residents.has_room_for(plan):
            return None
        suitable = [worker for worker in self.workers if self.residents.suits(worker, plan)]
        idle = [worker for worker in suitable if worker.is_idle and plan not in worker.loaded]
        if quiet := [worker for worker in idle if now - worker.served_at > _QUIET_SECONDS]:
            return quiet[0]
        if self._may_grow(self.residents.level_of_plan(plan)):
            if now >= self._delay.not_before and (worker := self._start_worker()):
                return worker
            if is_new:  # No request waits for a new plan, and it may be what kills the workers.
                return None
        return min(idle, key=lambda worker: worker.served_at, default=None)

    def _may_grow(self, level: int) -> bool:
        """Suspended runs hold workers too."""
        peers = [worker for worker in self.workers if self.residents.level_of(worker) == level]
        return len(peers) <= max(self.capacity, sum(worker.is_running for worker in peers))

    def _new_workers(self) -> list[Worker]:
        return Worker.in_one_process(self._spawner, "worker", 1, self)

    def _start_worker(self) -> Worker | None:
        try:
            started = self._new_workers()
        except OSError as error:
            _logger.warning("cannot start a worker: %s", error.strerror)
            self._pause(self._delay)
            return None
        self.workers += started
        return started[0]

    def _restore(self) -> None:
        """Loads the kept plans that no worker has, one at a time, so that they gather in one worker."""
        loaded = {plan for worker in self.workers for plan in worker.loaded}
        lacking = [plan for plan in self.residents if plan not in loaded and self.residents.is_kept(plan)]
        self._may_lack_plans = bool(lacking)
        is_loading = any(worker.loading for worker in self.workers)
        if lacking and not is_loading:
            # One that keeps failing must not hold up the others.
            plan = min(lacking, key=lambda each: self.residents[each].delay.not_before)
            self.spread(self.residents[plan].version, plan)

    def on_death(self, worker: Worker, error: ChildEndedError) -> None:
        if error is not self._last_death:  # The workers of one process die as one.
            _logger.warning("%s", error)
            self.deaths[error.cause] += 1
            self._last_death = error
        self._retire(worker)
        self._may_lack_plans = True
        self._listener.on_death(worker, error)
        self._pause(self._delay, time.monotonic() - worker.started_at)
        # Others may have died with it, and a request must not spend its one retry on them.
        for other in self.workers:
            other.ping()

    def _pause(self, delay: RestartDelay, lifetime: float = 0) -> None:
        delay.fail(time.monotonic(), lifetime)
        call_at(delay.not_before, self.wake)
