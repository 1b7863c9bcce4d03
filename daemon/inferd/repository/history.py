"""What is remembered of a version's runs. The time comes as a value."""

import math
from collections.abc import Sequence

CRASH_WINDOW_SECONDS = 300

_SECONDS_BETWEEN_KILLS = 1.0
#: A plan may have no step at all, and then takes no measurable time.
_MIN_SECONDS = 1e-6
_SHORT_SECONDS = 0.25

Shapes = list[tuple[int, ...]]


class RecentRuns:
    """For each method, the last request that succeeded. The scheduler adds to it after each run."""

    def __init__(self) -> None:
        #: Warm-ups, tuning and the plan route use these input shapes.
        self.shapes: dict[str, Shapes] = {}
        #: This is about how long a request of those shapes runs.
        self.seconds: dict[str, float] = {}
        #: These are the shapes of the runs that tasks with text or speech have made.
        self.task_shapes: dict[str, Shapes] = {}

    @property
    def shapes_to_tune_at(self) -> dict[str, Shapes]:
        return self.task_shapes | self.shapes

    @property
    def shapes_of_short_runs(self) -> dict[str, Shapes]:
        """A warm-up at the shapes of a long run would hold up the request that it is for, and take its memory twice."""
        return {name: shapes for name, shapes in self.shapes.items() if self.seconds.get(name, 0) < _SHORT_SECONDS}

    def add(self, method: str, shapes: Shapes, seconds: float) -> None:
        if self.shapes.get(method) == shapes:  # One slow run has most likely been interrupted.
            seconds = min(seconds, 2 * self.seconds.get(method, seconds))
        self.shapes[method] = shapes
        self.seconds[method] = max(seconds, _MIN_SECONDS)

    def expect_shapes_of(self, other: "RecentRuns") -> None:
        self.shapes |= other.shapes_of_short_runs


class CrashRecord:
    """The workers that died or hung while they worked for one version.

    A kill may be an operator's, or the kernel's answer to the model's hunger for memory. So kills that come together
    count as one, and they count only until a request succeeds, unless one request has been killed twice.
    """

    def __init__(self) -> None:
        self._certain: list[float] = []
        self._suspected: list[float] = []
        #: This has the time of the last kill of a first run, and of a second run.
        self._last_kills = {False: -math.inf, True: -math.inf}

    def add(self, now: float, was_kill: bool = False, is_second: bool = False) -> int:
        """Returns how many crashes count now."""
        if not was_kill:
            self._certain.append(now)
        elif now - self._last_kills[is_second] >= _SECONDS_BETWEEN_KILLS:
            self._last_kills[is_second] = now
            (self._certain if is_second else self._suspected).append(now)
        self._certain = _recent(self._certain, now)
        self._suspected = _recent(self._suspected, now)
        return len(self._certain) + len(self._suspected)

    def note_success(self) -> None:
        self._suspected.clear()


def _recent(times: Sequence[float], now: float) -> list[float]:
    return [time for time in times if now - time <= CRASH_WINDOW_SECONDS]
