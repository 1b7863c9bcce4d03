"""When a model's steps may answer in half precision: once that has proved right and faster on real requests."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field

from inferd.planning.verdict import CHECKS_BEFORE_USE, MAX_TIME_RATIO, SECONDS_BETWEEN_CHECKS, Cause, HalfVerdict


class Precision(enum.Enum):
    """What a run does with the steps that have a form in half precision."""

    FULL = enum.auto()
    HALF = enum.auto()
    #: Both forms run and are compared, and the full one answers.
    CHECKED = enum.auto()
    #: Both forms run, so that each has its memory. Invented input proves nothing.
    WARMING = enum.auto()


@dataclass
class HalfRun:
    """What the steps have seen of half precision in one run."""

    precision: Precision
    #: These are the times of the steps that ran in both forms and agreed.
    full_seconds: float = 0
    half_seconds: float = 0
    fault: HalfVerdict | None = None


@dataclass
class _Record:
    time_ratios: list[float] = field(default_factory=list)
    checked_at: float = -math.inf


class HalfProbation:
    """Keeps the score of half precision for one executor. The time comes as a value.

    Each method has to pass by itself, and a fault ends it for all.
    """

    def __init__(self) -> None:
        self.verdict = HalfVerdict(Cause.CHECKING, "real requests are being compared with float32")
        self._records: dict[str, _Record] = defaultdict(_Record)

    def begin(self, method: str, is_trial: bool, now: float) -> HalfRun:
        record = self._records[method]
        if self.verdict.is_final:
            return HalfRun(Precision.FULL)
        if is_trial:
            return HalfRun(Precision.WARMING)
        is_due = len(record.time_ratios) < CHECKS_BEFORE_USE or now - record.checked_at >= SECONDS_BETWEEN_CHECKS
        return HalfRun(Precision.CHECKED if is_due else Precision.HALF)

    def end(self, method: str, run: HalfRun, now: float) -> None:
        if run.fault:
            self.verdict = run.fault
        elif run.full_seconds:
            self._note_agreement(self._records[method], run.half_seconds / run.full_seconds, now)

    def _note_agreement(self, record: _Record, time_ratio: float, now: float) -> None:
        record.checked_at = now
        if len(record.time_ratios) == CHECKS_BEFORE_USE:
            return
        record.time_ratios.append(time_ratio)
        if len(record.time_ratios) == CHECKS_BEFORE_USE:
            ratio = sorted(record.time_ratios)[CHECKS_BEFORE_USE // 2]
            reason = f"{CHECKS_BEFORE_USE} real requests agreed with float32, and took {ratio:.0%} of its time"
            self.verdict = HalfVerdict(Cause.FASTER if ratio < MAX_TIME_RATIO else Cause.SLOWER, reason)
