"""What came of loading a version, for how long that holds, and whether its files are ready for the next try."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from inferd.files import Stamp, stamp
from inferd.repository.writers import Writers

Stamps = dict[Path, Stamp]

_SETTLE_SECONDS = 0.25
_LONGEST_PAUSE = 24 * 3600


def seconds_unchanged(stamps: Stamps) -> float:
    """A time in the future does not count: it comes from a clock that was set back, as on a board with no battery."""
    ages = (time.time() - status.changed_ns / 1e9 for status in stamps.values() if status)
    return min((age for age in ages if age >= 0), default=math.inf)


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
        wait = _SETTLE_SECONDS - seconds_unchanged(stamps)
        return cls(stamps, Delay("its files have only just changed", wait) if wait > 0 else None)


@dataclass(eq=False)
class Attempt:
    path: Path
    #: Of every file that the load looked at, missing ones too.
    stamps: Stamps = field(default_factory=dict)
    #: False once the version is to be tried again.
    holds: bool = True
    refusal: str | None = None
    lacks_memory: bool = False
    #: For a failure that may not be the files': the wait before the next try, and when that ends.
    pause: float = 0
    retry_at: float = math.inf
    #: Until then, files that stay as they are wait for the others of their model.
    not_before: float = 0

    def retry_later(self, now: float, least: float) -> None:
        self.pause = min(max(least, 2 * self.pause), _LONGEST_PAUSE)
        self.retry_at = now + self.pause

    def review(self, look: Look, now: float) -> Delay | None:
        """Notes whether it still holds. If not, returns what the next try has to wait for."""
        self.holds &= look.stamps == self.stamps and now < self.retry_at
        if self.holds:
            return None
        if not look.delay and look.stamps == self.stamps and now < self.not_before:
            return Delay("only some of its files have been replaced", self.not_before - now)
        return look.delay
