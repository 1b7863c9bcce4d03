"""What is counted of each version's requests. prometheus_client's own types take locks and lookups for each."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from inferd.scheduling.jobs import Inference

_BOUNDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]


class Durations:
    __slots__ = ("_counts", "seconds")

    def __init__(self) -> None:
        self._counts, self.seconds = [0] * (len(_BOUNDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += 1
        self.seconds += seconds

    @property
    def count(self) -> int:
        return sum(self._counts)

    @property
    def buckets(self) -> list[tuple[str, int]]:
        """As Prometheus wants them."""
        return [*zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True)]


@dataclass
class Series:
    #: By HTTP status.
    requests: Counter[int] = field(default_factory=Counter)
    #: By cause.
    dropped: Counter[str] = field(default_factory=Counter)
    #: By the number of threads.
    runs: Counter[int] = field(default_factory=Counter)
    total: Durations = field(default_factory=Durations)
    queue: Durations = field(default_factory=Durations)
    #: By driver.
    compute: dict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))

    def add_success(self, inference: Inference, seconds: float) -> None:
        self.requests[200] += 1
        self.total.add(seconds)
        self.queue.add(inference.queue_seconds)
        if inference.leads_run:
            self.runs[inference.threads] += 1
        for driver, spent in inference.compute_seconds.items():
            self.compute[driver].add(spent)

    def add_failure(self, status: int, cause: str | None = None) -> None:
        self.requests[status] += 1
        if cause:
            self.dropped[cause] += 1
