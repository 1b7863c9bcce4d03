"""Shares out the cores. The time comes as a value.

Each running request has one core of its own, and borrows those that nobody else wants when it starts. A request that
comes later does not wait for borrowed cores: the two overlap until the first ends, and under steady load all have one.

Two kinds of request start even if no core is free, and `preemption` then suspends the runs that they displace:

- An urgent one is served as if the runs of lower priority were not there.
- One whose model has no run takes the place of a long run of a model that has several.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferd.config.schema import NORMAL_PRIORITY
from inferd.machine.cpus import Topology
from inferd.planning.plan import CpuLimits

#: A run that is younger than this is waited for, which costs less than a further worker.
LONG_RUN_SECONDS = 0.05


class Grant(NamedTuple):
    """The cores of one run."""

    #: There is one for each thread, the run's own first. They are only counted: the kernel places the threads.
    cores: tuple[int, ...]
    #: The threads may run on these, which are all of one type.
    allowed: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Run:
    """A run that has its cores, whether it is suspended or not."""

    model: Hashable
    #: This is its `level_of`.
    level: int
    grant: Grant
    started: float
    #: It is expected to end sooner than another run could be suspended for it.
    is_quick: bool = False


def level_of(priority: int) -> int:
    """A run displaces those of a higher level. Only urgent priorities have levels of their own."""
    return min(priority, NORMAL_PRIORITY)


class Cores:
    """Knows the runs on each core. The `Dispatcher` adds and removes them."""

    def __init__(self, topology: Topology, workers: int | None = None) -> None:
        #: The oldest comes first.
        self.runs: list[Run] = []
        self.reshape(topology, workers)

    def reshape(self, topology: Topology, workers: int | None) -> None:
        """`workers` is how many requests may run at once; by default, one for each core. Grants stay valid."""
        self.topology = topology
        self.capacity = workers or topology.max_threads
        self._owners_per_core = math.ceil(self.capacity / sum(map(len, topology.types)))

    def has_room(self, model: Hashable, priority: int, now: float) -> bool:
        return len(self.runs) < self.capacity or len(self._rivals(model, priority, now)) < self.capacity

    def offer(self, model: Hashable, priority: int, limits: CpuLimits, others_waiting: int, now: float) -> Grant | None:
        """Offers cores of the fastest type that has room. Urgent work waits for the fastest type of all."""
        types = self.topology.within(limits.cpus) if limits.cpus else self.topology.types
        if not self.runs:
            return Grant(types[0][: self._width(limits, types[0], (), others_waiting)], types[0])
        rivals = self._rivals(model, priority, now)
        if len(rivals) >= self.capacity:
            return None
        level = level_of(priority)
        if level < NORMAL_PRIORITY:
            types = types[:1]
        owned = [run.grant.cores[0] for run in rivals]
        used = [core for run in self.runs for core in run.grant.cores]
        # On the cores of more urgent work it would be suspended, so a slower core is better.
        claimed = {core for run in rivals if run.level < level for core in run.grant.cores}
        for avoided in (claimed, ()) if claimed else ((),):
            for owners in range(self._owners_per_core):
                for allowed in types:
                    if free := [core for core in allowed if owned.count(core) <= owners and core not in avoided]:
                        free.sort(key=used.count)
                        return Grant(tuple(free[: self._width(limits, allowed, rivals, others_waiting)]), allowed)
        return None

    def _rivals(self, model: Hashable, priority: int, now: float) -> Sequence[Run]:
        """Gives the runs that a new one has to share the cores with."""
        level = level_of(priority)
        rivals = self.runs if level == NORMAL_PRIORITY else [run for run in self.runs if run.level <= level]
        if len(rivals) < self.capacity or any(run.model == model for run in rivals):
            return rivals
        counts = Counter(run.model for run in rivals)
        kept = list(rivals)
        for run in reversed(rivals):
            is_displaceable = run.level == level and now - run.started >= LONG_RUN_SECONDS
            if len(kept) >= self.capacity and counts[run.model] > 1 and is_displaceable:
                counts[run.model] -= 1
                kept.remove(run)
        return kept

    def _width(self, limits: CpuLimits, allowed: tuple[int, ...], rivals: Sequence[Run], others_waiting: int) -> int:
        used = [core for run in rivals for core in run.grant.cores]
        demand = min(len(rivals) + others_waiting + 1, self.capacity)
        unused = min(len(set(allowed).difference(used)), self.topology.max_threads - len(used))
        share = min(len(allowed), self.topology.max_threads) // demand
        return max(1, min(unused, share, limits.threads or share))
