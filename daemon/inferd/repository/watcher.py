"""Says when something in a set of folders may have changed."""

import errno
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from asyncinotify import Inotify, Mask, Watch

_logger = logging.getLogger(__name__)

# Not MODIFY: a copy is worth a look when it ends, and not at each write.
_EVENTS = Mask.CLOSE_WRITE | Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF


class Watcher:
    """Where inotify is not to be had, it says so once and stays silent; the periodic rescan then finds the changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watches: set[Watch] = set()
        self._has_warned = False
        self._inotify: Inotify | None = None
        try:
            self._inotify = Inotify()
        except OSError as error:
            self._warn(error)

    def watch(self, folders: Iterable[Path]) -> None:
        """Replace the set of folders. A new one counts as changed, since it was not watched while it was listed."""
        if not self._inotify:
            return
        watches = set()
        for folder in folders:
            try:
                watches.add(self._inotify.add_watch(folder, _EVENTS | Mask.ONLYDIR))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    self._warn(error)
        for watch in self._watches - watches:
            with suppress(OSError):  # the kernel drops the watch of a deleted folder itself
                self._inotify.rm_watch(watch)
        if watches - self._watches:
            self._on_change()
        self._watches = watches

    async def run(self) -> None:
        if not self._inotify:
            return
        with self._inotify:
            async for _ in self._inotify:
                self._on_change()

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "inotify has run out (%s): changes will be found only by the periodic rescan", error.strerror
            )
