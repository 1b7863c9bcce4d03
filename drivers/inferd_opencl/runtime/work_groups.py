"""The size of each launch's work groups: by a rule, or by measurement."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from inferd.driver import DriverError
from inferd_opencl.runtime.api import cl
from inferd_opencl.runtime.lowered_graph import MAX_TEAMS, TEAM, Launch, in_groups

Size = tuple[int, int]

#: In the order of preference. They are few, since some drivers compile a kernel again for each.
_USUAL: list[Size] = [(4, 16), (16, 4), (1, 64), (64, 1)]
_FOR_TUNING: list[Size] = [(2, 16), (8, 4), (2, 32), (8, 8), (8, 16), (32, 4), (16, 16)]
_TOLERATED_WASTE = 1.15
_TIMINGS = 3
#: What another size must save, so that noise does not decide.
_MARGIN = 0.95


@dataclass
class Bound:
    """A kernel that has its arguments."""

    kernel: cl.Kernel
    launch: Launch
    #: The most work items in a group that the device allows it.
    limit: int

    def candidates(self, sizes: list[Size]) -> list[Size]:
        if not self.launch.is_for_teams:
            fitted = ((min(x, self.limit), min(y, self.limit // min(x, self.limit))) for x, y in sizes)
            return list(dict.fromkeys(fitted))
        if self.limit < TEAM:
            raise DriverError(f"the device allows {self.launch.kernel} only groups of {self.limit} work items")
        return [(TEAM, min(MAX_TEAMS, self.limit // TEAM))]

    def covering(self, group: Size) -> Size:
        """OpenCL 1.2 wants whole groups."""
        x, y = self.launch.work
        return in_groups(x, group[0]) * group[0], in_groups(y, group[1]) * group[1]


def by_rule(bound: Bound) -> Size:
    items = {size: x * y for size in bound.candidates(_USUAL) for x, y in [bound.covering(size)]}
    return next(size for size in items if items[size] <= min(items.values()) * _TOLERATED_WASTE)


def by_measurement(bound: Bound, queue: cl.CommandQueue, clock: Callable[[], float] = time.perf_counter) -> Size:
    """It leaves the launch's result behind. The clock is the host's, since profiling hangs some Mali drivers."""

    def seconds(group: Size) -> float:
        start = clock()
        cl.enqueue_nd_range_kernel(queue, bound.kernel, bound.covering(group), group).wait()
        return clock() - start

    usual = by_rule(bound)
    times = {size: min(seconds(size) for _ in range(_TIMINGS)) for size in bound.candidates(_USUAL + _FOR_TUNING)}
    best = min(times, key=times.__getitem__)
    return best if times[best] < _MARGIN * times[usual] else usual
