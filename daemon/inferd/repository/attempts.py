"""What came of loading a version, and for how long that holds."""

import enum
import math
import time
from dataclasses import dataclass
from pathlib import Path

from inferd.files import Stamp, stamp

_SETTLE_SECONDS = 0.25


def had_settled(status: Stamp, moment: float) -> bool:
    """False if, at that moment, a file had changed so recently that it may still have been being written."""
    # A time in the future comes from a clock that has been set back, as on a board with no battery.
    return status is None or not moment - _SETTLE_SECONDS < status.changed_ns / 1e9 <= time.time()


class Validity(enum.Enum):
    HOLDS = enum.auto()
    #: One of its files is being written. The next load waits for that to end.
    CHANGING = enum.auto()
    LAPSED = enum.auto()


@dataclass(eq=False)
class Attempt:
    path: Path
    #: Of every file that the load looked at, missing ones too.
    stamps: dict[Path, Stamp]
    validity: Validity = Validity.HOLDS
    refusal: str | None = None
    #: For a failure that was ours and not the files': the wait before the next try, and when that ends.
    pause: float = 0
    retry_at: float = math.inf

    def look_again(self) -> Validity:
        """Reads the disk, and changes nothing."""
        now = {path: stamp(path) for path in self.stamps}
        if self.validity is Validity.HOLDS and now == self.stamps and time.monotonic() < self.retry_at:
            return Validity.HOLDS
        return Validity.LAPSED if all(had_settled(each, time.time()) for each in now.values()) else Validity.CHANGING
