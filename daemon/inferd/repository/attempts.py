"""What came of loading a version, for how long that holds, and whether its files are ready for the next try."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from inferd.files import Stamp, stamp
from inferd.modelfiles.side_files import SideFiles
from inferd.repository.source.writers import Writers

Stamps = dict[Path, Stamp]

#: A file is read only once it has stayed as it is for so long.
SETTLE_SECONDS = 0.25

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
        wait = SETTLE_SECONDS - seconds_unchanged(stamps)
        return cls(stamps, Delay("its files have only just changed", wait) if wait > 0 else None)


@dataclass
class Reading:
    """What a compiler has seen of a version's files. It is filled in also if the compiler refuses them."""

    path: Path
    #: For every file that was looked at, missing ones too.
    stamps: Stamps = field(default_factory=dict)
    #: By name: the checksum files that vouch for a file, and the digest of its tail if it has new bytes.
    checksums: dict[str, list[str]] = field(default_factory=dict)
    tails: dict[str, str | None] = field(default_factory=dict)


class Circumstances(NamedTuple):
    """What an objection to a version's side files depends on, apart from its files."""

    #: The version that it would take over from, which may be itself.
    predecessor: int | None
    has_newer_pending: bool


@dataclass(eq=False)
class Attempt:
    """The last try to load a version."""

    path: Path
    #: Of every file that the load looked at, missing ones too.
    stamps: Stamps = field(default_factory=dict)
    side_files: SideFiles = field(default_factory=SideFiles)
    #: False once the version is to be tried again.
    holds: bool = True
    refusal: str | None = None
    lacks_memory: bool = False
    #: If its files were objected to, it is tried again when these change.
    circumstances: Circumstances | None = None
    #: For a failure that may not be the files': the wait before the next try, and when that ends.
    pause: float = 0
    retry_at: float = math.inf
    #: Until then, a model waits for its side files, or they for it.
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
            return Delay("its other files may still follow", self.not_before - now)
        return look.delay
