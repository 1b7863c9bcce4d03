"""Shares out the cores. No I/O.

Each running request has one core of its own, and borrows those that nobody else wants when it starts. A request that
comes later does not wait for borrowed cores: the two overlap until the first ends, and under steady load all have one.
"""

import math
from collections import Counter
from typing import NamedTuple

from inferd.machine.cpus import Topology
from inferd.planning.plan import CpuLimits


class Grant(NamedTuple):
    """The cores of one run."""

    #: There is one for each thread, the run's own first. They are only counted: the kernel places the threads.
    cores: tuple[int, ...]
    #: The threads may run on these, which are all of one type.
    allowed: tuple[int, ...]


class Cores:
    """Counts the runs on each core. The `Dispatcher` takes and releases grants."""

    def __init__(self, topology: Topology, workers: int | None = None) -> None:
        self._owned = Counter[int]()
        self._used = Counter[int]()
        self._running = 0
        self.reshape(topology, workers)

    def reshape(self, topology: Topology, workers: int | None) -> None:
        """`workers` is how many requests may run at once; by default, one for each core. Grants stay valid."""
        self.topology = topology
        self.capacity = workers or topology.max_threads
        self._owners_per_core = math.ceil(self.capacity / sum(map(len, topology.types)))

    @property
    def is_full(self) -> bool:
        return self._running >= self.capacity

    def offer(self, limits: CpuLimits, is_urgent: bool, others_waiting: int) -> Grant | None:
        """Offers cores of the fastest type that has room. Urgent work waits for the fastest type of all."""
        if self.is_full:
            return None
        types = self.topology.within(limits.cpus)
        if is_urgent:
            types = types[:1]
        for owners in range(self._owners_per_core):
            for allowed in types:
                if free := [core for core in allowed if self._owned[core] <= owners]:
                    free.sort(key=self._used.__getitem__)
                    return Grant(tuple(free[: self._width(limits, allowed, others_waiting)]), allowed)
        return None

    def take(self, grant: Grant) -> None:
        self._count(grant, 1)

    def release(self, grant: Grant) -> None:
        self._count(grant, -1)

    def _count(self, grant: Grant, change: int) -> None:
        self._running += change
        self._owned[grant.cores[0]] += change
        for core in grant.cores:
            self._used[core] += change

    def _width(self, limits: CpuLimits, allowed: tuple[int, ...], others_waiting: int) -> int:
        demand = min(self._running + others_waiting + 1, self.capacity)
        unused = min(sum(not self._used[core] for core in allowed), self.topology.max_threads - self._used.total())
        share = min(len(allowed), self.topology.max_threads) // demand
        return max(1, min(unused, share, limits.threads or share))
