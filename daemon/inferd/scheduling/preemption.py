"""Suspends the runs that others have displaced, and background work while anything urgent runs.

The process is stopped with a signal. That takes effect within a kernel, a decoder or another maker's driver, and frees
a CPU quota as well as a core, which a lower priority in the kernel would not.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from inferd.config.schema import NORMAL_PRIORITY
from inferd.scheduling.cores import Cores, Run
from inferd.timers import call_at

#: A run that is expected to be quick neither suspends another nor is suspended, until it has taken this long.
_QUICK_SECONDS = 0.005
#: Nothing starves: after so long suspended, a process runs for its turn, whatever else does.
_MAX_SUSPENDED_SECONDS = 1.0
_TURN_SECONDS = 0.1


class Suspendable(Protocol):
    def suspend(self) -> None: ...

    def resume(self) -> None: ...


@dataclass(eq=False, slots=True)
class _Process:
    """A process that is at work, and how it has fared."""

    child: Suspendable
    suspended_at: float | None = None
    has_turn_until: float = -math.inf


class Preemptor:
    """Keeps `Cores.runs`, and has the right processes suspended after each change of them."""

    def __init__(self, cores: Cores) -> None:
        self.cores = cores
        self._processes: dict[Run, _Process] = {}
        self._background: list[_Process] = []
        self._timer: asyncio.TimerHandle | None = None
        #: This counts the times that a run was suspended.
        self.suspensions = 0

    def begin(self, run: Run, child: Suspendable) -> None:
        self.cores.runs.append(run)
        self._processes[run] = _Process(child)
        if run.level < NORMAL_PRIORITY or len(self._processes) > 1:
            self._settle()

    def end(self, run: Run) -> None:
        self.cores.runs.remove(run)
        _resume(self._processes.pop(run))
        if self._timer:
            self._settle()

    @contextmanager
    def in_background(self, child: Suspendable) -> Iterator[None]:
        """Meanwhile, the process gives way to urgent runs."""
        self._background.append(process := _Process(child))
        self._settle()
        try:
            yield
        finally:
            self._background.remove(process)
            _resume(process)

    def _settle(self) -> None:
        """Leaves a timer behind if, and only if, something is suspended or may have to be when time passes."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        runs = self.cores.runs
        has_urgent = any(run.level < NORMAL_PRIORITY for run in runs)
        is_contended = has_urgent or len(runs) > self.cores.capacity
        now = time.monotonic()
        lasting = [run for run in runs if not run.is_quick or now >= run.started + _QUICK_SECONDS]
        losers = self._displaced(lasting) if is_contended else set()
        due = [run.started + _QUICK_SECONDS for run in runs if is_contended and run not in lasting]
        for run, process in self._processes.items():
            was_running = process.suspended_at is None
            due.append(_follow(process, run in losers, now))
            self.suspensions += was_running and process.suspended_at is not None
        for process in self._background:
            due.append(_follow(process, any(run.level < NORMAL_PRIORITY for run in lasting), now))
        if (soonest := min(due, default=math.inf)) < math.inf:
            self._timer = call_at(soonest, self._settle)

    def _displaced(self, runs: list[Run]) -> set[Run]:
        """Within a level, each model's oldest run ranks above any model's second."""
        seen = Counter[Hashable]()
        ranks = {}
        for run in runs:
            ranks[run] = run.level, seen[run.model]
            seen[run.model] += 1
        going: list[Run] = []
        for run in sorted(runs, key=ranks.__getitem__):
            if len(going) < self.cores.capacity and not self._hinders(run, going):
                going.append(run)
        return set(runs).difference(going)

    def _hinders(self, run: Run, going: list[Run]) -> bool:
        """Whether it would take cores, or a share of the quota, from a more urgent run."""
        claimed = {core for other in going if other.level < run.level for core in other.grant.cores}
        threads = sum(len(each.grant.cores) for each in (run, *going))
        is_over_quota = threads > self.cores.topology.max_threads
        return bool(claimed) and (is_over_quota or not claimed.isdisjoint(run.grant.cores))


def _follow(process: _Process, is_displaced: bool, now: float) -> float:
    """Suspends or resumes the process. Gives the moment at which that is to be decided again."""
    if process.suspended_at is not None and now >= process.suspended_at + _MAX_SUSPENDED_SECONDS:
        process.has_turn_until = now + _TURN_SECONDS
    if not is_displaced or now < process.has_turn_until:
        _resume(process)
        return process.has_turn_until if is_displaced else math.inf
    if process.suspended_at is None:
        process.suspended_at = now
        process.child.suspend()
    return process.suspended_at + _MAX_SUSPENDED_SECONDS


def _resume(process: _Process) -> None:
    if process.suspended_at is not None:
        process.suspended_at = None
        process.child.resume()
