"""The scheduler as the rest of the daemon sees it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress

from msgspec.structs import replace

from inferd.config.live import LiveConfig
from inferd.errors import ProcessError, UnavailableError
from inferd.ipc.child import ChildEndedError
from inferd.ipc.messages import SequenceId
from inferd.ipc.spawner import Spawner
from inferd.machine.cpus import Topology
from inferd.planning.plan import StepReport
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionHandle, VersionState
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.compilers import CompilerHost
from inferd.scheduling.cores import Cores
from inferd.scheduling.device.pool import DevicePool
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.memory.account import MemoryAccount
from inferd.scheduling.memory.broker import PATIENCE_SECONDS, Claim, MemoryBroker
from inferd.scheduling.memory.front import FrontMemory
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.preemption import Preemptor
from inferd.scheduling.reclaiming import Reclaimer
from inferd.scheduling.recovery import Recovery
from inferd.scheduling.requests import Inference, Request
from inferd.scheduling.residency import Residency
from inferd.scheduling.residents import PlanMemory
from inferd.scheduling.run_memory import RunMemory
from inferd.scheduling.selector import WorkerSelector
from inferd.scheduling.state import SequenceState
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Worker

_SECONDS_BETWEEN_LOOKS = 0.01


class Scheduler:
    """Connects the parts of this package. It runs requests for the server, and is the repository's `PlanHost`."""

    def __init__(self, spawner: Spawner, config: LiveConfig, topology: Topology) -> None:
        self._config = config
        self.cores = Cores(topology, config.current.scheduler.worker_count)
        self.preemptor = Preemptor(self.cores)
        self.account = MemoryAccount(config)
        broker = MemoryBroker(self.account, self._most_for, self._reclaim, self._wake_pools)
        self.front_memory = FrontMemory(config, broker)
        self.cpu_pool = WorkerPool(spawner, config, self.preemptor, broker, self)
        self.device_pool = DevicePool(spawner, config, self.preemptor, broker, self)
        self._pools = (self.cpu_pool, self.device_pool)
        self.backlog = Backlog(self.on_room)
        self.sequences = SequenceState()
        self.residency = Residency(config, self.backlog, self.sequences, self._pool_of, self.on_room)
        self.compilers = CompilerHost(broker, self.preemptor)
        self._reclaimer = Reclaimer(self._pools, self.sequences, self.residency, self.compilers)
        devices = DeviceRouter(self.device_pool)
        self.recovery = Recovery(self.backlog, devices)
        selector = WorkerSelector(
            self.cores, self.cpu_pool, self.device_pool, devices, self.backlog.queues, self.sequences, self.residency
        )
        memory = RunMemory(broker, self._most_for)
        self._dispatcher = Dispatcher(
            self.backlog, selector, self.preemptor, memory, self.sequences, devices, self.recovery
        )
        self._explaining = asyncio.Lock()

    # For the server.

    async def run(self, handle: VersionHandle, request: Request) -> Inference:
        """Queues the request, and gives its answer. The caller keeps the handle until then."""
        queued = QueuedRequest.of(handle.version, request)
        queued.allow_joining()
        self.backlog.add(queued)
        self._dispatcher.notice(queued)
        inference: Inference = await self.backlog.outcome_of(queued)
        return inference

    async def perform(self, handle: VersionHandle, request: Request) -> AsyncGenerator[Inference, None]:
        """Gives each step of the request's task. The next is queued only when it is asked for.

        Closing the iterator drops the task. The caller keeps the handle until then.
        """
        task = request.task
        assert task
        try:
            while not task.is_over:
                yield await self.run(handle, request)
                request = replace(request, inputs=(), arrived=time.monotonic())
        finally:
            self.sequences.tasks.close(task)
            self._dispatcher.dispatch_soon()

    async def wait_for_change(self, version: Version, request: Request) -> None:
        """Has a request wait while its version is paused or damaged. The limits of the version's queue apply."""
        queued = QueuedRequest.of(version, request)
        self.backlog.park(queued)
        await self.backlog.outcome_of(queued)

    def version_of_sequence(self, versions: Collection[Version], sequence: SequenceId) -> Version | None:
        """Gives the one of these versions on which the sequence was last started, also if that start has yet to run."""
        for queued in reversed(self.backlog.unanswered):
            place = queued.request.options.sequence
            if place and place.start and place.id == sequence and queued.version in versions:
                return queued.version
        return next((version for version in versions if self.sequences.replica_of(version, sequence)), None)

    async def explain(self, version: Version, method: str) -> tuple[ServedPlan, list[StepReport]]:
        """Gives the plan that answers a lone request, and its steps. Raises `UnavailableError` if it is not loaded."""
        if version.state is not VersionState.READY:
            raise UnavailableError(f"model '{version.name}' is being loaded again")
        handle = version.acquire()
        try:
            async with self._explaining:  # A client that polls must not occupy the workers.
                if version.is_on_demand:
                    await self._bring_in(version)
                plan = version.preferred_plan
                return plan, await self._pool_of(plan).explain(version, plan, method)
        finally:
            handle.release()

    def memory_of(self, version: Version) -> PlanMemory:
        """Gives what the version holds, as its workers have measured it in the last period."""
        each = (self._pool_of(plan).residents.memory_of(plan) for plan in version.plans)
        return PlanMemory(*map(sum, zip(*each, strict=True)))

    def reshape(self, topology: Topology) -> None:
        """Follows a change of the machine's cores, or of `scheduler.workers`."""
        self.cores.reshape(topology, self._config.current.scheduler.worker_count)
        self._dispatcher.dispatch()

    def tidy(self) -> None:
        """Expires sequences, and retires idle models and workers. It is called about once a second."""
        now = time.monotonic()
        self.sequences.expire(now, self._config.current)
        self.residency.tidy(now)
        with_state = self.sequences.counts_by_worker()
        for pool in self._pools:
            pool.retire_idle(now, with_state)

    def end_period(self) -> None:
        """Has the front and the workers give back the memory that this period of `HighWater` did not need."""
        self.front_memory.end_period()
        for pool in self._pools:
            for worker in pool.workers:
                worker.end_period()

    async def stop(self) -> None:
        for pool in self._pools:
            await pool.stop()

    # For the repository, as `PlanHost` describes them.

    @property
    def topology(self) -> Topology:
        return self.cores.topology

    def concurrency(self, plan: ServedPlan) -> int:
        return self._pool_of(plan).capacity

    async def load(self, version: Version, plan: ServedPlan) -> None:
        if not version.is_on_demand:
            await self.residency.make_room_for(version)
            await self._pool_of(plan).add(version, plan)

    async def evict(self, plan: ServedPlan, cause: str) -> None:
        await self.sequences.tasks.until_none_on(plan)  # They go on to their end when a tuned plan takes over.
        await self._pool_of(plan).evict(plan)
        self.sequences.lose(lambda replica: replica.plan is plan, cause)
        self._dispatcher.dispatch_soon()

    def on_version_change(self, version: Version) -> None:
        self.backlog.on_version_change(version)
        self.residency.on_version_change(version)
        self._dispatcher.dispatch_soon()

    # For the pools, as `PoolListener` describes them.

    def on_room(self) -> None:
        self._dispatcher.dispatch()

    def on_death(self, worker: Worker, error: ChildEndedError) -> None:
        self.sequences.lose(lambda replica: replica.worker is worker, str(error))

    def on_failed_load(self, version: Version, plan: ServedPlan, error: ProcessError) -> None:
        self.recovery.after_failed_load(version, plan, error)

    async def _bring_in(self, version: Version) -> None:
        """Waits a while for a worker to have an on-demand version, as a request would."""
        claim = Claim(version.settings.priority, time.monotonic())
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                while version.state is VersionState.READY:
                    plan = version.preferred_plan
                    if self.residency.admits(version, claim) and self._pool_of(plan).residents.is_held(plan):
                        return
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _most_for(self, plan: ServedPlan | None = None) -> int:
        """Gives the memory that a run of the plan, or a compiler, could have if nothing else were going on."""
        lasting = self.front_memory.at_rest + sum(pool.residents.lasting_bytes(plan) for pool in self._pools)
        # Workers also keep some memory that is no plan's, such as the modules that they have imported.
        return self.account.limit - self.account.margin * 5 // 4 - lasting

    def _reclaim(self, claim: Claim, spared: Collection[object]) -> bool:
        self.front_memory.press()
        return self._reclaimer.step(claim, spared)

    def _wake_pools(self) -> None:
        for pool in self._pools:
            pool.wake()

    def _pool_of(self, plan: ServedPlan) -> WorkerPool:
        return self.device_pool if plan.description.needs_device else self.cpu_pool
