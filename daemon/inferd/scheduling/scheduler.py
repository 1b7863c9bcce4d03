"""The scheduler as the rest of the daemon sees it."""

import asyncio
import time
from collections.abc import Collection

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
from inferd.scheduling.cores import Cores
from inferd.scheduling.device.pool import DevicePool
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.dispatcher import Dispatcher
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.recovery import Recovery
from inferd.scheduling.requests import Inference, Request, RequestOptions
from inferd.scheduling.selector import WorkerSelector
from inferd.scheduling.state import SequenceState
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Worker


class Scheduler:
    """Connects the parts of this package. It runs requests for the server, and is the repository's `PlanHost`."""

    def __init__(self, spawner: Spawner, config: LiveConfig, topology: Topology) -> None:
        self._config = config
        self.cores = Cores(topology, config.current.scheduler.worker_count)
        self.cpu_pool = WorkerPool(spawner, config, self.cores, self)
        self.device_pool = DevicePool(spawner, config, self.cores, self)
        self.backlog = Backlog(self.on_room)
        self.sequences = SequenceState()
        devices = DeviceRouter(self.device_pool)
        self.recovery = Recovery(self.backlog, devices)
        selector = WorkerSelector(
            self.cores, self.cpu_pool, self.device_pool, devices, self.backlog.queues, self.sequences
        )
        self._dispatcher = Dispatcher(self.backlog, selector, self.cores, self.sequences, devices, self.recovery)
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

    async def wait_for_change(self, version: Version, method: str, options: RequestOptions, arrived: float) -> None:
        """Has a request wait while its version is paused or damaged. The limits of the version's queue apply."""
        queued = QueuedRequest.of(version, Request(method, (), [], arrived, options))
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
                plan = version.preferred_plan
                return plan, await self._pool_of(plan).explain(version, plan, method)
        finally:
            handle.release()

    def reshape(self, topology: Topology) -> None:
        """Follows a change of the machine's cores, or of `scheduler.workers`."""
        self.cores.reshape(topology, self._config.current.scheduler.worker_count)
        self._dispatcher.dispatch()

    def tidy(self) -> None:
        """Expires sequences, and retires idle workers. It is called about once a second."""
        now = time.monotonic()
        self.sequences.expire(now, self._config.current)
        with_state = self.sequences.counts_by_worker()
        for pool in (self.cpu_pool, self.device_pool):
            pool.retire_idle(now, with_state)

    async def stop(self) -> None:
        for pool in (self.cpu_pool, self.device_pool):
            await pool.stop()

    # For the repository, as `PlanHost` describes them.

    @property
    def topology(self) -> Topology:
        return self.cores.topology

    def concurrency(self, plan: ServedPlan) -> int:
        return self._pool_of(plan).capacity

    async def load(self, version: Version, plan: ServedPlan) -> None:
        await self._pool_of(plan).add(version, plan)

    async def evict(self, plan: ServedPlan, cause: str) -> None:
        await self._pool_of(plan).evict(plan)
        self.sequences.lose(lambda replica: replica.plan is plan, cause)
        self._dispatcher.dispatch_soon()

    def on_version_change(self, version: Version) -> None:
        self.backlog.on_version_change(version)
        if version.state is VersionState.READY:
            for plan in filter(None, (version.device_plan, version.main_plan)):
                self._pool_of(plan).keep_loaded(version, plan)
        self._dispatcher.dispatch_soon()

    # For the pools, as `PoolListener` describes them.

    def on_room(self) -> None:
        self._dispatcher.dispatch()

    def on_death(self, worker: Worker, error: ChildEndedError) -> None:
        self.sequences.lose(lambda replica: replica.worker is worker, str(error))

    def on_failed_load(self, version: Version, plan: ServedPlan, error: ProcessError) -> None:
        self.recovery.after_failed_load(version, plan, error)

    def _pool_of(self, plan: ServedPlan) -> WorkerPool:
        return self.device_pool if plan.description.needs_device else self.cpu_pool
