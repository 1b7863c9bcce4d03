"""Says when something in a set of folders may have changed, and which files in them are being written."""

import asyncio
import errno
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

from inferd.restarting import keep_running

_logger = logging.getLogger(__name__)

_CHANGES = Mask.CLOSE_WRITE | Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF
_ENDS_OF_WRITING = Mask.CLOSE_WRITE | Mask.DELETE | Mask.MOVE
#: A copy makes an event at each write. The kernel merges those that are not read at once.
_SECONDS_BETWEEN_READS = 0.02
_EVENTS_PER_READ = 256


@dataclass(frozen=True)
class Activity:
    """When inotify last saw each thing happen to a file, in seconds since the epoch. 0 is never."""

    #: It was made, or moved into place.
    created_at: float = 0
    #: These are the first and the last write since it was opened. Its creation counts as one.
    began_at: float = 0
    written_at: float = 0
    attributes_set_at: float = 0


#: A watched folder, and a name in it.
_Entry = tuple[Watch | None, Path | None]


class Watcher:
    """Watches folders with inotify, and calls `on_change` after a change. It belongs to the event loop's thread.

    Where inotify is not to be had, it says so once and stays silent. The periodic rescan then finds the changes.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watches: dict[Watch, Path] = {}
        self._unclosed: set[_Entry] = set()
        self._activities: dict[_Entry, Activity] = {}
        self._has_warned = False
        self._inotify: Inotify | None = None
        try:
            self._inotify = Inotify(sync_timeout=0)
        except OSError as error:
            self._warn(error)

    def watch(self, folders: Iterable[Path]) -> None:
        """Replace the set of folders. A new one counts as changed, since it was not watched while it was listed."""
        if not self._inotify:
            return
        watches = {}
        for folder in folders:
            try:
                watches[self._inotify.add_watch(folder, _CHANGES | Mask.MODIFY | Mask.ONLYDIR)] = folder
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    self._warn(error)
        for watch in self._watches.keys() - watches:
            with suppress(OSError):  # The kernel drops the watch of a deleted folder itself.
                self._inotify.rm_watch(watch)
        if watches.keys() - self._watches:
            self._on_change()
        self._watches = watches
        self._unclosed = {entry for entry in self._unclosed if entry[0] in watches}
        self._activities = {entry: each for entry, each in self._activities.items() if entry[0] in watches}

    def unclosed(self) -> list[Path]:
        """The files that have been modified, and not closed since."""
        return [self._watches[watch] / name for watch, name in self._unclosed if watch in self._watches and name]

    def activities(self) -> dict[Path, Activity]:
        """Gives the activity of each file that something has happened to while its folder was watched."""
        entries = self._activities.items()
        return {self._watches[watch] / name: each for (watch, name), each in entries if watch in self._watches and name}

    async def run(self) -> None:
        if not self._inotify:
            return
        with self._inotify:
            await keep_running("watching the model directory", partial(self._read_events, self._inotify))

    async def _read_events(self, inotify: Inotify) -> None:
        while True:
            self._note(await inotify.get())
            for event in islice(iter(inotify.sync_get, None), _EVENTS_PER_READ):
                self._note(event)
            await asyncio.sleep(_SECONDS_BETWEEN_READS)

    def _note(self, event: Event) -> None:
        self._note_activity((event.watch, event.name), event.mask)
        if Mask.MODIFY in event.mask:  # A copy is worth a scan when it ends, and not at each write.
            self._unclosed.add((event.watch, event.name))
            return
        if event.mask & _ENDS_OF_WRITING:
            self._unclosed.discard((event.watch, event.name))
        elif Mask.Q_OVERFLOW in event.mask:  # A close may be among the events that were lost.
            self._unclosed.clear()
            self._activities.clear()
        self._on_change()

    def _note_activity(self, entry: _Entry, mask: Mask) -> None:
        now = time.time()
        known = self._activities.get(entry, Activity())
        if mask & (Mask.DELETE | Mask.MOVED_FROM):
            self._activities.pop(entry, None)
        elif mask & (Mask.CREATE | Mask.MOVED_TO):
            self._activities[entry] = Activity(created_at=now, began_at=now, written_at=now)
        elif Mask.MODIFY in mask:
            began_at = known.began_at if entry in self._unclosed else now
            self._activities[entry] = replace(known, began_at=began_at, written_at=now)
        elif Mask.ATTRIB in mask:
            self._activities[entry] = replace(known, attributes_set_at=now)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "inotify has run out (%s): changes will be found only by the periodic rescan", error.strerror
            )
