"""What is counted of the tasks with text or speech."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from inferd.scheduling.requests import Inference
from inferd.server.durations import Durations
from inferd.tasks.orders import Summary


class TaskRecord:
    """Adds up the steps of one task. Its times are on the monotonic clock."""

    def __init__(self, arrived: float) -> None:
        self.arrived = arrived
        self.first_output_at: float | None = None
        self.ended_at = arrived
        self.summary = Summary()
        self._first: Inference | None = None
        self._seconds = defaultdict[str, float](float)

    def add(self, step: Inference, now: float) -> None:
        self._first = self._first or step
        self.ended_at = now
        for driver, spent in step.compute_seconds.items():
            self._seconds[driver] += spent
        if step.events:
            self.first_output_at = self.first_output_at or now
            if isinstance(last := step.events[-1], Summary):
                self.summary = last

    @property
    def inference(self) -> Inference:
        """The whole task as one run, which waited as long as its first step."""
        assert self._first
        return Inference([], [], self._first.queue_seconds, dict(self._seconds), self._first.threads, leads_run=True)


@dataclass
class TaskSeries:
    """The counts of one version's tasks that have succeeded."""

    count: int = 0
    #: These are keyed by "prompt", "cached" and "generated". Cached tokens are among the prompt's.
    tokens: Counter[str] = field(default_factory=Counter)
    audio_seconds: float = 0
    first_output: Durations = field(default_factory=Durations)
    #: These two are of the latest task that had such a figure.
    tokens_per_second: float = 0
    real_time_factor: float = 0

    def add(self, record: TaskRecord) -> None:
        summary = record.summary
        first_output_at = record.first_output_at or record.ended_at
        self.count += 1
        self.tokens += Counter(
            prompt=summary.prompt_tokens, cached=summary.cached_tokens, generated=summary.generated_tokens
        )
        self.audio_seconds += summary.audio_seconds
        self.first_output.add(first_output_at - record.arrived)
        if summary.audio_seconds:
            self.real_time_factor = (record.ended_at - record.arrived) / summary.audio_seconds
        elif summary.generated_tokens > 1 and record.ended_at > first_output_at:
            self.tokens_per_second = (summary.generated_tokens - 1) / (record.ended_at - first_output_at)
