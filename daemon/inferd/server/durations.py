"""A histogram of times. prometheus_client's own takes a lock and a lookup for each."""

from bisect import bisect_left
from itertools import accumulate

_BOUNDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]


class Durations:
    __slots__ = ("_counts", "seconds")

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self.seconds += seconds

    @property
    def buckets(self) -> list[tuple[str, int]]:
        """The running counts, as Prometheus wants them."""
        return [*zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True)]
