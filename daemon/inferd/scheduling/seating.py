"""Where a request can start now: in a CPU worker, on the cores that it is granted, or in one of a device's lanes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inferd.scheduling.cores import Cores, Grant
from inferd.scheduling.jobs import Job, joined_kind
from inferd.scheduling.offloading import Offloader
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.queues import Queues
from inferd.scheduling.sequences import Sequences
from inferd.scheduling.served import ServedModel
from inferd.scheduling.worker import Worker


class Seat(NamedTuple):
    #: The model, or its second plan.
    plan: ServedModel
    worker: Worker
    #: None in a lane.
    grant: Grant | None


class Seating(NamedTuple):
    cores: Cores
    pool: WorkerPool
    lanes: WorkerPool
    offloader: Offloader
    queues: Queues[Job]
    sequences: Mapping[str, Sequences[Worker]]

    @property
    def is_full(self) -> bool:
        return self.cores.is_full and not any(lane.is_idle for lane in self.lanes.workers)

    def find(self, batch: Sequence[Job]) -> Seat | None:
        """None if it has to wait, perhaps for a load that this begins."""
        model = batch[0].model
        running = self.offloader.running
        if model.resident.description.needs_device:
            return self._in_lane(batch[0], model.resident)
        twin = model.offload.twin
        if not (twin and (speedup := model.offload.trust.speedup(joined_kind(batch)))):
            return self._on_cpu(batch)
        lane = self._in_lane(batch[0], twin)
        # The CPU joins in once it would answer the last in line sooner than the device.
        cpu_helps = running.total() and running.total() + self.queues.waiting(model) >= speedup
        if not cpu_helps and (lane or running[model]):
            return lane
        return self._on_cpu(batch) or lane

    def sequences_by_worker(self) -> Counter[Worker]:
        return Counter(worker for table in self.sequences.values() for worker in table.workers())

    def _in_lane(self, job: Job, plan: ServedModel) -> Seat | None:
        return Seat(plan, lane, None) if (lane := self._worker_for(job, plan, self.lanes)) else None

    def _on_cpu(self, batch: Sequence[Job]) -> Seat | None:
        head = batch[0]
        limits = batch[0].model.description.cpu_limits
        grant = self.cores.offer(limits, head.is_urgent, len(self.queues) - len(batch))
        if not (grant and (worker := self._worker_for(head, head.model, self.pool))):
            return None
        if head.sequence:  # those that wait for this worker could not use the other cores
            others = sum(job is not head and self._own_worker(job) is not worker for job in self.queues)
            grant = self.cores.offer(limits, head.is_urgent, others) or grant
        return Seat(head.model, worker, grant)

    def _own_worker(self, job: Job) -> Worker | None:
        sequence = job.request.wishes.sequence
        return (
            self.sequences[job.model.name].worker_of(job.model.id, sequence.id) if job.sequence and sequence else None
        )

    def _worker_for(self, job: Job, plan: ServedModel, pool: WorkerPool) -> Worker | None:
        if own := self._own_worker(job):  # a lane that the model is leaving is in no pool of the model's
            return own if own.is_idle and own in pool.workers else None
        idle = pool.idle_with(plan)
        if not job.sequence:
            worker = next(idle, None)
        else:  # it stays where it starts, so sequences are dealt out to as many workers as can run at once
            counts = self.sequences_by_worker()
            worker = min(idle, key=counts.__getitem__, default=None)
            if worker in counts and sum(each in counts for each in pool.workers) < pool.capacity and pool.spread(plan):
                return None
        if not worker:
            pool.spread(plan)
        return worker
