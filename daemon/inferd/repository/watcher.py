"""Says when something in a set of folders may have changed, and which files in them are being written."""

import asyncio
import errno
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from asyncinotify import Event, Inotify, Mask, Watch

_logger = logging.getLogger(__name__)

_CHANGES = Mask.CLOSE_WRITE | Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF
_ENDS_OF_WRITING = Mask.CLOSE_WRITE | Mask.DELETE | Mask.MOVE
#: A copy makes an event at each write. The kernel merges those that are not read at once.
_SECONDS_BETWEEN_READS = 0.02
_EVENTS_PER_READ = 256


class Watcher:
    """Where inotify is not to be had, it says so once and stays silent; the periodic rescan then finds the changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watches: dict[Watch, Path] = {}
        self._unclosed: set[tuple[Watch | None, Path | None]] = set()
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
            with suppress(OSError):  # the kernel drops the watch of a deleted folder itself
                self._inotify.rm_watch(watch)
        if watches.keys() - self._watches:
            self._on_change()
        self._watches = watches
        self._unclosed = {entry for entry in self._unclosed if entry[0] in watches}

    def unclosed(self) -> list[Path]:
        """The files that have been modified, and not closed since."""
        return [self._watches[watch] / name for watch, name in self._unclosed if watch in self._watches and name]

    async def run(self) -> None:
        if not self._inotify:
            return
        with self._inotify:
            while True:
                self._note(await self._inotify.get())
                for event in islice(iter(self._inotify.sync_get, None), _EVENTS_PER_READ):
                    self._note(event)
                await asyncio.sleep(_SECONDS_BETWEEN_READS)

    def _note(self, event: Event) -> None:
        if Mask.MODIFY in event.mask:  # a copy is worth a look when it ends, and not at each write
            self._unclosed.add((event.watch, event.name))
            return
        if event.mask & _ENDS_OF_WRITING:
            self._unclosed.discard((event.watch, event.name))
        elif Mask.Q_OVERFLOW in event.mask:  # a close may be among those that were lost
            self._unclosed.clear()
        self._on_change()

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "inotify has run out (%s): changes will be found only by the periodic rescan", error.strerror
            )
