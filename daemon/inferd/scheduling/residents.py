"""The plans of one pool: what each holds, and which workers suit it.

The models of each urgent priority have workers of their own. So one of those is ready while all others are busy, and
no other model's long run, load or tidying is ever ahead of an urgent request.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inferd.config.schema import NORMAL_PRIORITY
from inferd.ipc import messages
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionState
from inferd.scheduling.cores import level_of
from inferd.scheduling.memory.account import Charge, Use
from inferd.scheduling.memory.broker import Claim, MemoryBroker, has_waited_enough
from inferd.scheduling.memory.workers import PROCESS_BYTES
from inferd.scheduling.restarts import RestartDelay
from inferd.scheduling.worker import Worker


class PlanMemory(NamedTuple):
    """The bytes that plans hold in all workers together."""

    weights: int = 0
    activations: int = 0
    state: int = 0


@dataclass
class Resident:
    """What a pool knows of a plan, from its first load until it is evicted."""

    version: Version
    #: This is for its weights, from when a worker is first told to load it.
    charge: Charge
    claim: Claim
    #: If this is true, the plan is loaded again when the workers that have it die.
    is_kept: bool = False
    delay: RestartDelay = field(default_factory=RestartDelay)


class Residents(Mapping[ServedPlan, Resident]):
    """Answers questions about a pool's plans and workers. Only that pool changes it."""

    def __init__(self, workers: Sequence[Worker], broker: MemoryBroker, keeps_levels_apart: bool) -> None:
        self._workers = workers
        self._broker = broker
        self._keeps_levels_apart = keeps_levels_apart
        self._residents: dict[ServedPlan, Resident] = {}

    def __getitem__(self, plan: ServedPlan) -> Resident:
        return self._residents[plan]

    def __iter__(self) -> Iterator[ServedPlan]:
        return iter(self._residents)

    def __len__(self) -> int:
        return len(self._residents)

    def add(self, version: Version, plan: ServedPlan) -> Resident:
        """Gives the plan's entry, which is new only if it has none."""
        if plan not in self._residents:
            claim = Claim(version.settings.priority, time.monotonic())
            self._residents[plan] = Resident(version, Charge(self._broker.account, Use.WEIGHTS), claim)
        return self._residents[plan]

    def remove(self, plan: ServedPlan) -> Resident | None:
        return self._residents.pop(plan, None)

    def is_kept(self, plan: ServedPlan) -> bool:
        resident = self._residents.get(plan)
        return bool(resident and resident.is_kept and resident.version.state is VersionState.READY)

    def is_held(self, plan: ServedPlan) -> bool:
        return any(worker.holds(plan) for worker in self._workers)

    # Levels.

    def level_of_plan(self, plan: ServedPlan) -> int:
        return level_of(self[plan].version.settings.priority) if self._keeps_levels_apart else NORMAL_PRIORITY

    def level_of(self, worker: Worker) -> int:
        """Gives the level of the least urgent plan in the worker."""
        return max(self._levels_in(worker), default=NORMAL_PRIORITY)

    def suits(self, worker: Worker, plan: ServedPlan) -> bool:
        """Whether all the worker's plans have this one's level. A change of priority can leave it with several."""
        return plan not in self._residents or self._levels_in(worker) <= {self.level_of_plan(plan)}

    def only_in(self, worker: Worker) -> list[ServedPlan]:
        """Gives the plans that need this worker: no other has them, or only ones that suit them less."""

        def is_as_good(other: Worker, plan: ServedPlan) -> bool:
            is_suitable = self.suits(other, plan) or not self.suits(worker, plan)
            return other is not worker and plan in other.loaded and is_suitable

        return [plan for plan in worker.loaded if not any(is_as_good(other, plan) for other in self._workers)]

    def _levels_in(self, worker: Worker) -> set[int]:
        return {self.level_of_plan(plan) for plan in (*worker.loaded, *worker.loading) if plan in self._residents}

    # Memory.

    def memory_of(self, plan: ServedPlan) -> PlanMemory:
        holdings = self._holdings(plan)
        weights = self[plan].charge.size if plan in self._residents else 0
        return PlanMemory(weights, sum(each.activations for each in holdings), sum(each.state for each in holdings))

    def lasting_bytes(self, running: ServedPlan | None) -> int:
        """Gives what would stay in memory beside a run of that plan, if all else that can leave had left."""
        staying = [plan for plan, each in self._residents.items() if plan is running or not each.version.is_on_demand]
        weights = sum(self[plan].charge.size for plan in staying)
        others = (self._holdings(plan) for plan in staying if plan is not running)
        at_rest = sum(min((each.at_rest for each in holdings), default=0) for holdings in others)
        return weights + at_rest + PROCESS_BYTES * len({*map(self.level_of_plan, staying)})

    def bytes_to_load(self, plan: ServedPlan) -> int:
        weights = 0 if self[plan].charge.size else plan.shared_bytes
        return weights + plan.description.footprint.activations + PROCESS_BYTES

    def has_room_for(self, plan: ServedPlan) -> bool:
        """Whether the plan may be loaded once more. Memory is taken back only for one that no worker has."""
        size = self.bytes_to_load(plan)
        claim = self[plan].claim
        if self.is_held(plan):
            return size <= self._broker.room(Claim(claim.priority, time.monotonic()), math.inf)
        # At last it is loaded anyway, since the memory may be held by the bodies of the requests that wait for it.
        # The kernel can drop its weights, and its runs are refused if they find no room.
        if size > self._broker.room(claim, size):
            may_come = self._broker.wait(claim, size, [self[plan].version])
            if may_come or not has_waited_enough(claim):
                return False
        self._broker.withdraw(claim)
        return True

    def _holdings(self, plan: ServedPlan) -> list[messages.Holding]:
        return [holding for worker in self._workers if (holding := worker.memory.holdings.get(plan.id))]
