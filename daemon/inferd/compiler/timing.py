"""Times several plans of one model against each other, on a board that may be serving."""

import math
import time
from collections.abc import Mapping, Sequence

from inferd.graph import Array
from inferd.runtime.executor import Executor

_MIN_ROUNDS = 3
_MAX_ROUNDS = 30
_TIMING_SECONDS = 2


def best_times(executors: Mapping[str, Executor], method: str, inputs: Sequence[Array]) -> dict[str, float]:
    """Runs the executors alternately, and gives the best time of each.

    This process has a low priority, so on a busy board the clock would count against a plan for the CPU. Its time is
    no more than the processor time of the calling thread, which works or spins throughout a run.
    """
    best = dict.fromkeys(executors, math.inf)
    deadline = time.monotonic() + _TIMING_SECONDS
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.monotonic() > deadline:
            break
        for name, executor in executors.items():
            start = time.perf_counter()
            own_start = time.thread_time()
            executor.trial_run(method, inputs)
            own = math.inf if executor.description.needs_device else time.thread_time() - own_start
            best[name] = min(best[name], time.perf_counter() - start, own)
    return best
