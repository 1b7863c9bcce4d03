"""Takes memory back from those who only keep it in case, for work that is waiting."""

from collections.abc import Collection, Sequence

from inferd.scheduling.compilers import CompilerHost
from inferd.scheduling.memory.broker import Claim
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.residency import Residency
from inferd.scheduling.state import SequenceState
from inferd.scheduling.worker import Worker


class Reclaimer:
    """Takes one step at a time, the cheapest first. A claim has each worker tidied only once, so the steps run out."""

    def __init__(
        self, pools: Sequence[WorkerPool], sequences: SequenceState, residency: Residency, compilers: CompilerHost
    ) -> None:
        self._pools = pools
        self._sequences = sequences
        self._residency = residency
        self._compilers = compilers

    def step(self, claim: Claim, spared: Collection[object]) -> bool:
        """Returns whether memory may still come back. `spared` has the worker and the version that the claim is for."""
        workers = [worker for pool in self._pools for worker in pool.workers]
        if any(worker.has_only_upkeep for worker in workers):
            return True
        # Tidying makes the next request slow, which a more urgent model must not pay for.
        level = claim.rank[0]
        untidy = [
            worker
            for pool in self._pools
            for worker in pool.workers
            if worker.memory.pressed_at < claim.short_since and pool.residents.level_of(worker) >= level
        ]
        if idle := [worker for worker in untidy if worker.is_idle]:
            return _press(idle)
        with_state = self._sequences.counts_by_worker()
        return (
            any(pool.retire_one({*spared, *with_state}, level) for pool in self._pools)
            or self._compilers.revoke_background()
            or (not self._residency.is_unloading and self._residency.evict_one(claim.rank, spared))
            or _press(untidy)
            or self._residency.is_unloading
            or self._compilers.is_busy
            or any(worker.is_being_pressed for worker in workers)
        )


def _press(workers: Sequence[Worker]) -> bool:
    for worker in workers:
        worker.press()
    return bool(workers)
