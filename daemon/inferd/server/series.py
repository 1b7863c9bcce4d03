"""What is counted of each version's requests. prometheus_client's own types take locks and lookups for each."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from inferd.errors import DroppedError
from inferd.log import printable
from inferd.scheduling.requests import Inference
from inferd.server.durations import Durations
from inferd.server.task_series import TaskSeries

_RECENT = 256
_LONGEST_ERROR = 500


@dataclass
class Series:
    """The counts and times of one version. Each `Call` adds its outcome."""

    #: These are keyed by status, whichever protocol brought the request.
    requests: Counter[int] = field(default_factory=Counter)
    #: These are keyed by cause.
    dropped: Counter[str] = field(default_factory=Counter)
    #: These are keyed by the number of threads.
    runs: Counter[int] = field(default_factory=Counter)
    total: Durations = field(default_factory=Durations)
    queue: Durations = field(default_factory=Durations)
    #: These are keyed by driver.
    compute: dict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))
    tasks: TaskSeries = field(default_factory=TaskSeries)

    #: This counts the rows of the requests that succeeded. A request with no batch has one.
    rows: int = 0
    failed_seconds: float = 0
    #: For the latest successes, this has when each ended, on the monotonic clock, and how long it took.
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_RECENT))
    #: This has a time since the epoch, and a text.
    last_error: tuple[float, str] | None = None

    def add_success(self, inference: Inference, rows: int, now: float, seconds: float) -> None:
        self.requests[200] += 1
        self.rows += rows
        self.recent.append((now, seconds))
        self.total.add(seconds)
        self.queue.add(inference.queue_seconds)
        if inference.leads_run:
            self.runs[inference.threads] += 1
        for driver, spent in inference.compute_seconds.items():
            self.compute[driver].add(spent)

    def add_failure(self, status: int, error: BaseException, seconds: float) -> None:
        self.requests[status] += 1
        self.failed_seconds += seconds
        if isinstance(error, Exception):
            self.last_error = time.time(), printable(str(error)[:_LONGEST_ERROR])
        if isinstance(error, DroppedError):
            self.dropped[error.cause] += 1
