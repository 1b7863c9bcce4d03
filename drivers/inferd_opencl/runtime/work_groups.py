"""The size of each launch's work groups: by a rule, or by measurement."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from inferd.driver import DriverError
from inferd_opencl.runtime.api import cl
from inferd_opencl.runtime.lowered_graph import MAX_TEAMS, TEAM, Launch
from inferd_opencl.runtime.values import divide_up

WorkSize = tuple[int, int]

#: The preferred sizes come first. They are few, since some drivers compile a kernel again for each.
_USUAL: list[WorkSize] = [(4, 16), (16, 4), (1, 64), (64, 1)]
_FOR_TUNING: list[WorkSize] = [(2, 16), (8, 4), (2, 32), (8, 8), (8, 16), (32, 4), (16, 16)]
_TOLERATED_WASTE = 1.15
_TIMINGS = 3
#: Another size must take less than this share of the usual one's time, so that noise does not decide.
_MARGIN = 0.95


@dataclass
class BoundKernel:
    """A kernel that has its arguments."""

    kernel: cl.Kernel
    launch: Launch
    #: The device allows this kernel at most so many work items in a group.
    max_items: int

    def candidates(self, sizes: list[WorkSize]) -> list[WorkSize]:
        if not self.launch.is_for_teams:
            fitted = []
            for x, y in sizes:
                width = min(x, self.max_items)
                fitted.append((width, min(y, self.max_items // width)))
            return list(dict.fromkeys(fitted))
        if self.max_items < TEAM:
            raise DriverError(f"the device allows {self.launch.kernel} only groups of {self.max_items} work items")
        return [(TEAM, min(MAX_TEAMS, self.max_items // TEAM))]

    def global_size(self, group: WorkSize) -> WorkSize:
        """Returns the global size. OpenCL 1.2 wants that to be a whole number of groups."""
        x, y = self.launch.work
        return divide_up(x, group[0]) * group[0], divide_up(y, group[1]) * group[1]


def by_rule(bound: BoundKernel) -> WorkSize:
    """Picks the first usual size that launches few more work items than the best one does."""
    items = {size: math.prod(bound.global_size(size)) for size in bound.candidates(_USUAL)}
    max_items = min(items.values()) * _TOLERATED_WASTE
    return next(size for size in items if items[size] <= max_items)


def by_measurement(
    bound: BoundKernel, queue: cl.CommandQueue, clock: Callable[[], float] = time.perf_counter
) -> WorkSize:
    """Times the launch, whose result stays behind. The clock is the host's, since profiling hangs some Mali drivers."""

    def seconds(group: WorkSize) -> float:
        start = clock()
        cl.enqueue_nd_range_kernel(queue, bound.kernel, bound.global_size(group), group).wait()
        return clock() - start

    usual = by_rule(bound)
    times = {size: min(seconds(size) for _ in range(_TIMINGS)) for size in bound.candidates(_USUAL + _FOR_TUNING)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < _MARGIN * times[usual] else usual
