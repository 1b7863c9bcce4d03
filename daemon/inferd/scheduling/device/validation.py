"""Which requests a device may answer, and which it is checked on. The time comes as a value."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from inferd.planning.verdict import CHECKS_BEFORE_USE, SECONDS_BETWEEN_CHECKS, RequestKind


@dataclass
class _Record:
    """What is known of one kind of request."""

    sightings: int = 0
    agreements: int = 0
    checked_at: float = -math.inf
    cpu_seconds: float = math.inf
    device_seconds: float = math.inf
    #: If this is true, the times are those of the `PlacementBenchmark`, which knows better than single requests.
    was_benchmarked: bool = False


class ShadowValidation:
    """Keeps the score of one device plan on copies of real requests. Only the `DeviceRouter` changes it.

    Each set of input shapes has to pass by itself, since each has its own launches and its own speed.
    """

    def __init__(self, max_kinds: int) -> None:
        self._max_kinds = max_kinds
        self._records: OrderedDict[RequestKind, _Record] = OrderedDict()
        self._benchmarked: dict[RequestKind, _Record] = {}

    def note_benchmark(self, kind: RequestKind, cpu_seconds: float, device_seconds: float) -> None:
        self._benchmarked[kind] = _Record(
            1, cpu_seconds=cpu_seconds, device_seconds=device_seconds, was_benchmarked=True
        )

    def speedup(self, kind: RequestKind) -> float:
        """Gives how many times faster than the CPU the device is. It is 0 unless it has proved right, and faster."""
        record = self._find(kind)
        if not record or record.agreements < CHECKS_BEFORE_USE or record.device_seconds >= record.cpu_seconds:
            return 0
        return record.cpu_seconds / max(record.device_seconds, 1e-9)

    @property
    def has_passed(self) -> bool:
        return any(map(self.speedup, [*self._benchmarked, *self._records]))

    def note_request(self, kind: RequestKind, cpu_seconds: float | None) -> None:
        """Notes a request, with its time if the CPU answered it."""
        if (record := self._find(kind)) is None:
            record = self._records[kind] = _Record()
            if len(self._records) > self._max_kinds:
                self._records.popitem(last=False)
        if not record.was_benchmarked:
            self._records.move_to_end(kind)
            record.cpu_seconds = min(record.cpu_seconds, math.inf if cpu_seconds is None else cpu_seconds)
        record.sightings += 1

    def wants_check(self, kind: RequestKind, now: float) -> bool:
        """Shapes that have come only once get no check: where each request has its own, preparing would never end."""
        record = self._find(kind)
        if not record or record.sightings < 2:
            return False
        return record.agreements < CHECKS_BEFORE_USE or now - record.checked_at >= SECONDS_BETWEEN_CHECKS

    def note_agreement(self, kind: RequestKind, device_seconds: float, now: float) -> None:
        if record := self._find(kind):
            record.agreements += 1
            record.checked_at = now
            if not record.was_benchmarked:
                record.device_seconds = min(record.device_seconds, device_seconds)

    def _find(self, kind: RequestKind) -> _Record | None:
        return self._benchmarked.get(kind) or self._records.get(kind)
