"""The worker processes, and which plans each has loaded.

A serving plan is always loaded in one worker, and spreads to others when requests find that one busy. Loads go to a
worker that is not serving, so there may be one more worker than there are requests running.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from inferd.config.live import LiveConfig
from inferd.errors import ProcessError, UnavailableError
from inferd.ipc import messages
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.planning.plan import StepReport
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionState
from inferd.scheduling.cores import Cores
from inferd.scheduling.restarts import RestartDelay
from inferd.scheduling.worker import Worker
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


@dataclass
class _Resident:
    """What the pool knows of a plan, from its first load until it is evicted."""

    version: Version
    #: If this is true, the plan is loaded again when the workers that have it die.
    is_kept: bool = False
    delay: RestartDelay = field(default_factory=RestartDelay)


class WorkerPool:
    """Starts, replaces and retires workers, and loads plans in them. Only the scheduler uses it."""

    def __init__(self, spawner: Spawner, config: LiveConfig, cores: Cores, listener: PoolListener) -> None:
        self._spawner = spawner
        self._config = config
        self._cores = cores
        self._listener = listener
        #: The oldest comes first. Requests go to the first that fits, so that the others fall idle and retire.
        self.workers: list[Worker] = []
        #: This counts the workers that were lost, by how they ended.
        self.deaths = Counter[str]()
        self._last_death: ChildEndedError | None = None
        self._residents: dict[ServedPlan, _Resident] = {}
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
        self._resident(version, plan)
        try:
            await self._load_in_spare(plan)
        except ChildEndedError:
            await self._load_in_spare(plan)

    def keep_loaded(self, version: Version, plan: ServedPlan) -> None:
        self._resident(version, plan).is_kept = True
        self._restore()

    def spread(self, version: Version, plan: ServedPlan) -> bool:
        """Begins to load the plan in one more worker, unless that is under way. Returns false if none is to spare."""
        self._resident(version, plan)
        if any(plan in worker.loading for worker in self.workers):
            return True
        if worker := self._spare_for(plan, is_new=False):
            self._load_behind(worker, plan)
        return worker is not None

    async def evict(self, plan: ServedPlan) -> None:
        """Has each worker drop the plan, after what it is doing. No request may be started on the plan meanwhile."""
        self._residents.pop(plan, None)
        holders = [worker for worker in self.workers if worker.holds(plan)]
        await asyncio.shield(asyncio.gather(*(worker.start(partial(worker.unload, plan)) for worker in holders)))

    async def explain(self, version: Version, plan: ServedPlan, method: str) -> list[StepReport]:
        holders = [worker for worker in self.workers if worker.holds(plan)]
        if not holders or plan not in self._residents:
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
            others = [other for other in self.workers if other is not worker]
            only_here = [plan for plan in worker.loaded if not any(plan in other.loaded for other in others)]
            oldest = others[0]
            if not only_here:
                self.workers.remove(worker)
                worker.close()
            elif oldest.is_idle and now - oldest.served_at > _QUIET_SECONDS:
                for plan in only_here:
                    if self._is_kept(plan) and now >= self._residents[plan].delay.not_before:
                        self._load_behind(oldest, plan)

    async def stop(self) -> None:
        self._is_stopped = True
        for worker in list(self.workers):
            await worker.stop()

    def _resident(self, version: Version, plan: ServedPlan) -> _Resident:
        if plan not in self._residents:
            self._residents[plan] = _Resident(version)
        return self._residents[plan]

    def _is_kept(self, plan: ServedPlan) -> bool:
        resident = self._residents.get(plan)
        return bool(resident and resident.is_kept and resident.version.state is VersionState.READY)

    async def _load_in_spare(self, plan: ServedPlan) -> None:
        def raise_failure(error: ProcessError | None) -> None:
            if error:
                raise error

        worker = await self._room.until(lambda: self._spare_for(plan, is_new=True))
        await asyncio.shield(self._start_load(worker, plan, raise_failure))

    def _load_behind(self, worker: Worker, plan: ServedPlan) -> None:
        resident = self._residents[plan]

        def on_end(error: ProcessError | None) -> None:
            if not error:
                resident.delay = RestartDelay()
                return
            self._pause(resident.delay)
            has_died = isinstance(error, ChildEndedError)
            if not has_died:
                _logger.warning("%s: one more worker cannot load it: %s", resident.version.name, error)
            if has_died or not any(plan in other.loaded for other in self.workers):
                self._listener.on_failed_load(resident.version, plan, error)

        self._start_load(worker, plan, on_end)

    def _start_load(
        self, worker: Worker, plan: ServedPlan, on_end: Callable[[ProcessError | None], None]
    ) -> "asyncio.Task[None]":
        config = self._config.current
        version = self._residents[plan].version
        limits = plan.description.cpu_limits
        request = messages.Load(
            plan=plan.id,
            settings=version.settings,
            cache=messages.CacheFolder.of(config),
            max_threads=limits.max_threads(self._cores.topology),
            cpus=self._cores.topology.within(limits.cpus)[0],
            likely_shapes=version.recent.shapes,
        )
        return worker.start_loading(plan, request, config.repository.compile_timeout, on_end)

    def _spare_for(self, plan: ServedPlan, is_new: bool) -> Worker | None:
        """Finds or starts the worker in which a load delays the fewest requests."""
        now = time.monotonic()
        if now < self._residents[plan].delay.not_before or self._is_stopped:
            return None
        idle = [worker for worker in self.workers if worker.is_idle and plan not in worker.loaded]
        if quiet := [worker for worker in idle if now - worker.served_at > _QUIET_SECONDS]:
            return quiet[0]
        if self._may_grow():
            if now >= self._delay.not_before and (worker := self._start_worker()):
                return worker
            if is_new:  # No request waits for a new plan, and it may be what kills the workers.
                return None
        return min(idle, key=lambda worker: worker.served_at, default=None)

    def _may_grow(self) -> bool:
        return len(self.workers) <= self.capacity

    def _new_workers(self) -> list[Worker]:
        return Worker.in_one_process(self._spawner, "worker", 1, self._on_room, self._on_death)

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
        lacking = [plan for plan in self._residents if plan not in loaded and self._is_kept(plan)]
        self._may_lack_plans = bool(lacking)
        is_loading = any(worker.loading for worker in self.workers)
        if lacking and not is_loading:
            # One that keeps failing must not hold up the others.
            plan = min(lacking, key=lambda each: self._residents[each].delay.not_before)
            self.spread(self._residents[plan].version, plan)

    def _on_room(self) -> None:
        if not self._is_stopped:
            self._room.notify()
            self._listener.on_room()
            if self._may_lack_plans:
                self._restore()

    def _on_death(self, worker: Worker, error: ChildEndedError) -> None:
        if error is not self._last_death:  # The workers of one process die as one.
            _logger.warning("%s", error)
            self.deaths[error.cause] += 1
            self._last_death = error
        self.workers.remove(worker)
        worker.close()
        self._may_lack_plans = True
        self._listener.on_death(worker, error)
        self._pause(self._delay, time.monotonic() - worker.started_at)
        # Others may have died with it, and a request must not spend its one retry on them.
        for other in self.workers:
            other.start(partial(other.tell, messages.Ping()))

    def _pause(self, delay: RestartDelay, lifetime: float = 0) -> None:
        delay.fail(time.monotonic(), lifetime)
        call_at(delay.not_before, self._on_room)
