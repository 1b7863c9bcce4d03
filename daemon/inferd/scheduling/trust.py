"""Which requests a device may answer, and which it is checked on. Pure logic: the time comes as a value."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from inferd.planning.verdict import RequestKind

CHECKS_BEFORE_USE = 3
#: For as long as it serves. A check costs a run of the reference driver.
SECONDS_BETWEEN_CHECKS = 600


@dataclass
class _Record:
    sightings: int = 0
    agreements: int = 0
    checked_at: float = -math.inf
    cpu_seconds: float = math.inf
    device_seconds: float = math.inf
    #: Whether the times are those of the contest, which knows better than single requests.
    was_raced: bool = False


class Trust:
    """Each set of input shapes earns it by itself, since each has its own launches and its own speed."""

    def __init__(self, most_kinds: int) -> None:
        self._most_kinds = most_kinds
        self._records: OrderedDict[RequestKind, _Record] = OrderedDict()
        self._raced: dict[RequestKind, _Record] = {}

    def note_race(self, kind: RequestKind, cpu_seconds: float, device_seconds: float) -> None:
        self._raced[kind] = _Record(1, cpu_seconds=cpu_seconds, device_seconds=device_seconds, was_raced=True)

    def speedup(self, kind: RequestKind) -> float:
        """How many times faster than the CPU the device is; 0 unless it has proved right, and faster."""
        record = self._find(kind)
        if not record or record.agreements < CHECKS_BEFORE_USE or record.device_seconds >= record.cpu_seconds:
            return 0
        return record.cpu_seconds / max(record.device_seconds, 1e-9)

    @property
    def has_been_earned(self) -> bool:
        return any(map(self.speedup, [*self._raced, *self._records]))

    def note_request(self, kind: RequestKind, cpu_seconds: float | None) -> None:
        """With its time, if the CPU answered it."""
        if (record := self._find(kind)) is None:
            record = self._records[kind] = _Record()
            if len(self._records) > self._most_kinds:
                self._records.popitem(last=False)
        if not record.was_raced:
            self._records.move_to_end(kind)
            record.cpu_seconds = min(record.cpu_seconds, math.inf if cpu_seconds is None else cpu_seconds)
        record.sightings += 1

    def wants_check(self, kind: RequestKind, now: float) -> bool:
        """Not for shapes that have come only once: where each request has its own, preparing would never end."""
        record = self._find(kind)
        if not record or record.sightings < 2:
            return False
        return record.agreements < CHECKS_BEFORE_USE or now - record.checked_at >= SECONDS_BETWEEN_CHECKS

    def note_agreement(self, kind: RequestKind, device_seconds: float, now: float) -> None:
        if record := self._find(kind):
            record.agreements = record.agreements + 1
            record.checked_at = now
            if not record.was_raced:
                record.device_seconds = min(record.device_seconds, device_seconds)

    def _find(self, kind: RequestKind) -> _Record | None:
        return self._raced.get(kind) or self._records.get(kind)
