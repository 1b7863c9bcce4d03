"""What came of loading a version, for how long that holds, and whether its files are ready for the next try."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from inferd.files import CHECKSUM_SUFFIX, Stamp, stamp
from inferd.repository.writers import Writers

Stamps = dict[Path, Stamp]

_SETTLE_SECONDS = 0.25
#: When only some of a serving model's files have been replaced, the others get so long to follow.
_SECONDS_FOR_THE_REST = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 24 * 3600


@dataclass(frozen=True)
class Delay:
    reason: str
    #: Until the next look.
    seconds: float
    #: False if it may last for any time.
    is_brief: bool = True


@dataclass(frozen=True)
class Look:
    """At the files of one version."""

    stamps: Stamps
    delay: Delay | None

    @classmethod
    def take(cls, files: Iterable[Path], writers: Writers, known: Stamps | None = None) -> "Look":
        """Reads the disk. Files that are as they were `known` are not opened."""
        stamps = {path: stamp(path) for path in files}
        if stamps == known:
            return cls(stamps, None)
        if written := next(filter(writers.__contains__, stamps), None):
            return cls(stamps, Delay(f"{written.name} is still open for writing", 1, is_brief=False))
        # A time in the future comes from a clock that has been set back, as on a board with no battery.
        ages = [age for status in stamps.values() if status and (age := time.time() - status.changed_ns / 1e9) >= 0]
        wait = _SETTLE_SECONDS - min(ages, default=math.inf)
        return cls(stamps, Delay("its files have only just changed", wait) if wait > 0 else None)


@dataclass(eq=False)
class Attempt:
    path: Path
    #: Of every file that the load looked at, missing ones too.
    stamps: Stamps = field(default_factory=dict)
    #: Those of the last attempt that succeeded.
    good_stamps: Stamps = field(default_factory=dict)
    #: False once the version is to be tried again.
    holds: bool = True
    refusal: str | None = None
    lacks_memory: bool = False
    #: For a failure that may not be the files': the wait before the next try, and when that ends.
    pause: float = 0
    retry_at: float = math.inf
    _last_change: tuple[Stamps, float] | None = None

    def retry_later(self, now: float, least: float = _FIRST_PAUSE) -> None:
        self.pause = min(max(least, 2 * self.pause), _LONGEST_PAUSE)
        self.retry_at = now + self.pause

    def review(self, look: Look, now: float) -> Delay | None:
        """Notes whether it still holds. If not, returns what the next try has to wait for."""
        self.holds &= look.stamps == self.stamps and now < self.retry_at
        if self.holds:
            return None
        if not self._last_change or self._last_change[0] != look.stamps:
            self._last_change = look.stamps, now
        parts = [path for path, status in self.good_stamps.items() if status and path.suffix != CHECKSUM_SUFFIX]
        is_mixed = len({look.stamps.get(path) == self.good_stamps[path] for path in parts}) > 1
        if not look.delay and is_mixed and (wait := self._last_change[1] + _SECONDS_FOR_THE_REST - now) > 0:
            return Delay("only some of its files have been replaced", wait)
        return look.delay
