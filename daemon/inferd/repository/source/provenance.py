"""How each of a version's files came to be as it is: written whole, written over, or only touched."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from inferd.extents import birth_ns, last_byte_on_disk
from inferd.files import Status, real_path, stamp
from inferd.repository.source.canary import Canary
from inferd.repository.source.watcher import Activity

#: A file's times are equal just after it was made, as they are after `touch`.
_SECONDS_TO_CREATE = 0.1
#: An event is noted up to this long after it happened.
_EVENT_LATENCY = 0.05


@dataclass(frozen=True)
class Provenance:
    """What is known of a file beyond its status. Where nothing is known, the answer is no."""

    #: Its content was written into a file that had been emptied or removed first, as `cp` does.
    was_truncated: bool = False
    #: A truncation would have been noticed. That is not so for one while the daemon was stopped.
    was_watched: bool = False
    #: The disk offset at which the file ends.
    end_on_disk: int | None = None
    #: When the file was made.
    born_ns: int | None = None
    #: The last that inotify saw of it was a change of its times, its mode or its owner.
    had_attributes_set: bool = False
    #: It has its source's time, which `rsync -t` and `scp -p` set only once they have finished.
    has_source_time: bool = False
    #: All of its times are one, as `touch` leaves them.
    looks_touched: bool = False
    #: inotify has confirmed that this came from setting the times, and not from making the file.
    was_touched: bool = False
    #: When inotify last saw it written or put in place, in seconds since the epoch.
    written_at: float = 0


@dataclass(frozen=True)
class _Watched:
    """A file as it was last traced."""

    status: Status
    was_truncated: bool
    was_watched: bool
    canary: Canary | None
    #: Whether the file has been removed or replaced since then.
    has_left: bool = False


class ProvenanceTracker:
    """Collects each file's provenance while the evidence lasts. It reads the disk, and is for one thread at a time."""

    def __init__(self) -> None:
        self._touched: dict[Path, Status] = {}
        self._watched: dict[Path, _Watched] = {}

    def note_touches(self, paths: Iterable[Path]) -> None:
        """Call it before the files are read, since that sets their time of access apart from the others."""
        for path in paths:
            with suppress(OSError):
                times = path.stat()
                if times.st_atime_ns == times.st_mtime_ns == times.st_ctime_ns:
                    self._touched[path] = Status.of(times)

    def trace(self, files: Mapping[Path, Status], activities: Mapping[Path, Activity]) -> dict[Path, Provenance]:
        """Gives the provenance of files that nobody is writing. From now on, a truncation of each is noticed."""
        by_place = {real_path(path.parent) / path.name: activity for path, activity in activities.items()}
        traced = {}
        for path, status in files.items():
            # A link may have been pointed anew at the file, or the file behind it written.
            places = (real_path(path.parent) / path.name, real_path(path))
            seen = [by_place[place] for place in places if place in by_place]
            activity = by_place.get(places[1], Activity())
            looks_touched = self._touched.get(path) == status and activity.attributes_set_at >= activity.written_at
            had_attributes_set = activity.attributes_set_at > activity.written_at
            first_write_ns = (activity.began_at - _EVENT_LATENCY) * 1e9
            is_older_than_its_writes = status.modified_ns < min(status.changed_ns, first_write_ns)
            watched = self._watch(path, status)
            traced[path] = Provenance(
                was_truncated=watched.was_truncated,
                was_watched=watched.was_watched,
                end_on_disk=last_byte_on_disk(path),
                born_ns=birth_ns(path),
                had_attributes_set=had_attributes_set,
                has_source_time=had_attributes_set and is_older_than_its_writes,
                looks_touched=looks_touched,
                was_touched=looks_touched and activity.attributes_set_at > activity.created_at + _SECONDS_TO_CREATE,
                written_at=max((each.written_at for each in seen), default=0),
            )
        return traced

    def keep_only(self, paths: set[Path]) -> None:
        """Forgets all other paths, and unmaps files that have been removed or replaced, to free their disk space."""
        self._touched = {path: status for path, status in self._touched.items() if path in paths}
        self._watched = {path: each for path, each in self._watched.items() if path in paths}
        for path, watched in self._watched.items():
            if not watched.canary:
                continue
            status = stamp(path)
            if not status or status.inode != watched.canary.inode:
                self._watched[path] = replace(watched, canary=None, has_left=True)

    def _watch(self, path: Path, status: Status) -> _Watched:
        earlier = self._watched.get(path)
        was_truncated = bool(earlier and earlier.canary and earlier.canary.has_seen_truncation)
        canary = None
        with suppress(OSError):
            canary = Canary(path)
        # What is known of its content holds for as long as that stays, also if it has been moved away and back.
        if earlier and earlier.status.of_content == status.of_content and not was_truncated:
            watched = replace(earlier, canary=canary, has_left=False)
        else:
            has_left = bool(earlier and earlier.has_left)
            was_watched = bool(earlier and earlier.canary)
            watched = _Watched(status, was_truncated or has_left, was_watched, canary)
        self._watched[path] = watched
        return watched
