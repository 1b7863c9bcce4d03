"""The files that stand for a version in the model directory, and whether they are still to be loaded. No I/O."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from inferd.backoff import BackOff
from inferd.modelfiles.side_files import SideFiles
from inferd.repository.source.directory import KnownFiles
from inferd.repository.source.file_snapshot import Delay, FileSnapshot, Stamps
from inferd.repository.source.layout import FoundVersion
from inferd.repository.source.side_files import FoundSideFiles
from inferd.repository.source.snapshots import Key

_LONGEST_PAUSE = 24 * 3600
_SET_ASIDE_SECONDS = 600
#: Only a scan can tell whether the files are ready to be read.
_UNTIL_NEXT_SCAN = Delay("its files have only just changed", 0)


class Circumstances(NamedTuple):
    """What an objection to a version's side files depends on, apart from its files."""

    #: This is the version that it would take over from, which may be itself.
    predecessor: int | None
    has_newer_pending: bool


@dataclass(frozen=True)
class Attempt:
    """What came of one try to load a candidate."""

    #: It has every file that the load looked at, missing ones too.
    stamps: Stamps
    side_files: SideFiles
    refusal: str | None = None
    lacks_memory: bool = False
    #: If the side files were objected to, they are tried again when these change.
    circumstances: Circumstances | None = None
    #: A failure that may not be the files' fault is followed by a pause, which ends at `retry_at`.
    pause: float = 0
    retry_at: float = math.inf
    #: Until then, a model waits for its side files, or they wait for it.
    not_before: float = 0

    def retried_later(self, now: float, min_pause: float) -> "Attempt":
        pause = BackOff(min_pause, _LONGEST_PAUSE).after(self.pause)
        return replace(self, pause=pause, retry_at=now + pause)


class Candidate:
    """One version's files as they are now. Loading them makes a `Version`, which may outlive them.

    Only its own methods change it.
    """

    def __init__(self, key: Key, found: FoundVersion, side_files: FoundSideFiles) -> None:
        self.key = key
        self.found = found
        self.side_files = side_files
        self.attempt: Attempt | None = None
        #: While this is true, another try would end as the last one did.
        self.is_current = False
        #: The next try has to wait for this.
        self.delay: Delay | None = _UNTIL_NEXT_SCAN
        #: This counts what has happened to it apart from scans. A scan that began before such a change is out of date.
        self.revision = 0

    @property
    def refusal(self) -> str | None:
        """Says why the files cannot serve, if that is known."""
        attempt = self.attempt if self.is_current else None
        return self.found.conflict or self.side_files.fault or (attempt.refusal if attempt else None)

    @property
    def known_files(self) -> KnownFiles:
        return KnownFiles(self.found.path, self.attempt.stamps if self.attempt else {}, self.is_current)

    def observe(self, found: FoundVersion, side_files: FoundSideFiles, files: FileSnapshot, now: float) -> None:
        """Takes in what a scan has found."""
        self.found = found
        self.side_files = side_files
        self.delay = files.delay
        attempt = self.attempt
        if not attempt:
            return
        is_unchanged = files.stamps == attempt.stamps
        if self.is_current and is_unchanged and now < attempt.retry_at and side_files.content == attempt.side_files:
            self.delay = None
            return
        self.is_current = False
        if not files.delay and is_unchanged and now < attempt.not_before:
            self.delay = Delay("its other files may still follow", attempt.not_before - now)

    def observe_nothing(self) -> None:
        if self.delay is _UNTIL_NEXT_SCAN:
            self.delay = None

    def record(self, attempt: Attempt) -> None:
        """Notes that the files have been loaded or refused."""
        self.attempt = attempt
        self.is_current = True
        self.delay = None
        self.revision += 1

    def retry(self) -> None:
        """Has the files loaded again after the next scan, even if they have not changed."""
        if self.is_current:
            self.is_current = False
            self.delay = _UNTIL_NEXT_SCAN
            self.revision += 1

    def retry_if_refused(self) -> None:
        if self.attempt and self.attempt.refusal:
            self.retry()

    def stop_waiting(self) -> None:
        """Ends the wait for further files, since a client has said that these are meant."""
        if self.attempt:
            self.attempt = replace(self.attempt, not_before=0)

    def set_aside(self, reason: str, now: float) -> None:
        """Refuses the files for a while, since the version that was loaded from them keeps killing workers."""
        # A refusal that is there already is about newer files, which were never served.
        if self.attempt and not self.attempt.refusal:
            self.attempt = replace(self.attempt, refusal=reason).retried_later(now, _SET_ASIDE_SECONDS)
