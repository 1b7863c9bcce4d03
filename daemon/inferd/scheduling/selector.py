"""Where a batch can start now: in a CPU worker, on the cores that it is granted, or on a device."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from inferd.repository.plan import ServedPlan
from inferd.scheduling.batches import Batch
from inferd.scheduling.cores import Cores, Grant
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.open_tasks import OpenTask
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.queues import Queues
from inferd.scheduling.residency import Residency
from inferd.scheduling.state import SequenceState
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Replica, Worker


class Assignment(NamedTuple):
    """The plan, the worker and the cores for one run."""

    plan: ServedPlan
    worker: Worker
    #: A run on a device has no cores.
    grant: Grant | None

    @property
    def replica(self) -> Replica:
        return Replica(self.plan, self.worker)


@dataclass(frozen=True)
class WorkerSelector:
    """Chooses, and takes nothing. Its only effect is that a plan may begin to load, and another to make room."""

    cores: Cores
    cpu_pool: WorkerPool
    device_pool: WorkerPool
    devices: DeviceRouter
    queues: Queues[QueuedRequest]
    sequences: SequenceState
    residency: Residency

    def is_full(self, now: float) -> bool:
        """Whether it is certain that nothing which is waiting can start."""
        if len(self.cores.runs) < self.cores.capacity:
            return False
        has_cores = any(self.cores.has_room(version, priority, now) for version, priority in self.queues.kinds())
        return not (has_cores or any(worker.is_idle for worker in self.device_pool.workers))

    def select(self, batch: Batch, now: float) -> Assignment | None:
        """Gives None if the batch has to wait."""
        head = batch[0]
        version = head.version
        if not self.residency.admits(version, head.claim):
            return None
        if task := head.request.task:
            return self._for_task(batch, task, now)
        if version.main_plan.description.needs_device:
            return self._on_device(head, version.main_plan)
        if not (version.device_plan and (speedup := self.devices.speedup(batch))):
            return self._on_cpu(batch, version.plan, now)
        on_device = self._on_device(head, version.device_plan)
        # The CPU joins in once it would answer the last in line sooner than the device.
        ahead = self.devices.running()
        cpu_helps = ahead and ahead + self.queues.waiting(version) >= speedup
        if not cpu_helps and (on_device or self.devices.running(version)):
            return on_device
        return self._on_cpu(batch, version.plan, now) or on_device

    def _for_task(self, batch: Batch, task: OpenTask, now: float) -> Assignment | None:
        """A task stays with the plan that it began on. No request has proved a device for it, so it takes none."""
        version = task.version
        if not task.home and self.sequences.tasks.count(version) >= version.settings.max_tasks:
            return None
        plan = task.home.plan if task.home else version.main_plan
        return self._on_device(batch[0], plan) if plan.description.needs_device else self._on_cpu(batch, plan, now)

    def _on_device(self, head: QueuedRequest, plan: ServedPlan) -> Assignment | None:
        worker = self._worker_for(head, plan, self.device_pool)
        return Assignment(plan, worker, None) if worker else None

    def _on_cpu(self, batch: Batch, plan: ServedPlan, now: float) -> Assignment | None:
        head = batch[0]
        limits = plan.description.cpu_limits
        # Urgent work leaves no cores free for what it would displace.
        lowest = head.priority if head.is_urgent else math.inf
        waiting = (self.queues.waiting_up_to(lowest) if head.is_urgent else len(self.queues)) - len(batch)
        grant = self.cores.offer(head.version, head.priority, limits, waiting, now)
        if not grant:
            return None
        worker = self._worker_for(head, plan, self.cpu_pool)
        if not worker:
            return None
        if head.sequence:  # Those that wait for this same worker could not use the other cores.
            homes = [self._home_of(other) for other in self.queues if other is not head and other.priority <= lowest]
            others = sum(not home or home.worker is not worker for home in homes)
            grant = self.cores.offer(head.version, head.priority, limits, others, now) or grant
        return Assignment(plan, worker, grant)

    def _home_of(self, queued: QueuedRequest) -> Replica | None:
        """Gives the place that has the state of the request's sequence, if there is one."""
        if task := queued.request.task:
            return task.home
        sequence = queued.request.options.sequence
        return self.sequences.replica_of(queued.version, sequence.id) if queued.sequence and sequence else None

    def _worker_for(self, head: QueuedRequest, plan: ServedPlan, pool: WorkerPool) -> Worker | None:
        if not head.sequence:
            worker = next(pool.idle_with(plan), None)
        elif home := self._home_of(head):
            # State in a plan that is leaving is about to be lost, and the request then learns that.
            return home.worker if home.plan is plan and home.worker.is_idle else None
        elif head.request.task:
            # The worker that had the last task may have the cache of its conversation.
            worker = max(pool.idle_with(plan), key=partial(self.sequences.tasks.was_last_in, plan), default=None)
        else:
            # A sequence stays where it starts, so new ones are dealt out to as many workers as can run at once.
            counts = self.sequences.counts_by_worker()
            worker = min(pool.idle_with(plan), key=counts.__getitem__, default=None)
            may_spread = sum(each in counts for each in pool.workers) < pool.capacity
            if worker in counts and may_spread and pool.spread(head.version, plan):
                return None
        if not worker:
            pool.spread(head.version, plan)
        return worker
