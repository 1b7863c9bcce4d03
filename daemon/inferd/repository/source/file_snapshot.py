"""Whether a version's files have changed, and whether they are ready to be read."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from inferd.files import Stamp, stamp
from inferd.repository.source.writers import Writers

Stamps = dict[Path, Stamp]

#: A file is read only once it has stayed as it is for this long.
SETTLE_SECONDS = 0.25


@dataclass(frozen=True)
class Delay:
    """Why files must not be read yet."""

    reason: str
    #: They are worth another look after this long.
    seconds: float
    #: This is false for a delay that may last for any time.
    is_brief: bool = True


@dataclass(frozen=True)
class FileSnapshot:
    """The status of one version's files at one moment."""

    stamps: Stamps
    delay: Delay | None

    @classmethod
    def take(cls, files: Iterable[Path], writers: Writers, known: Stamps | None = None) -> "FileSnapshot":
        """Reads the disk. If the files still have the `known` stamps, it does not look for their writers."""
        stamps = {path: stamp(path) for path in files}
        if stamps == known:
            return cls(stamps, None)
        if written := next((path for path in stamps if path in writers), None):
            return cls(stamps, Delay(f"{written.name} is still open for writing", 1, is_brief=False))
        wait = SETTLE_SECONDS - _seconds_unchanged(stamps)
        return cls(stamps, Delay("its files have only just changed", wait) if wait > 0 else None)


def _seconds_unchanged(stamps: Stamps) -> float:
    """A time in the future does not count: it comes from a clock that was set back, as on a board with no battery."""
    ages = (time.time() - status.changed_ns / 1e9 for status in stamps.values() if status)
    return min((age for age in ages if age >= 0), default=math.inf)
