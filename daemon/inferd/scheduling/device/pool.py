"""The process that owns the devices."""

from collections.abc import Collection

from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.worker import Worker


class DevicePool(WorkerPool):
    """Has two workers in one process, so that one request's transfers overlap another's compute.

    They share one copy of each weight, and start and end together.
    """

    _keeps_levels_apart = False

    @property
    def capacity(self) -> int:
        return 2

    def retire_idle(self, now: float, with_state: Collection[Worker]) -> None:
        if all(worker.is_idle and not worker.loaded for worker in self.workers):
            while self.workers:
                self.workers.pop().close()

    def retire_one(self, spared: Collection[object], level: int) -> bool:
        return False

    def _may_grow(self, level: int) -> bool:
        return not self.workers

    def _new_workers(self) -> list[Worker]:
        return Worker.in_one_process(self._spawner, "device", self.capacity, self)
