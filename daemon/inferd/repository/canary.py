"""Notices that a file has been truncated, also if it had its old size again a moment later.

`cp` truncates a file before it writes, and `scp` does not. inotify reports both alike, and the file keeps no trace.
"""

import mmap
import os
from pathlib import Path

from inferd.machine.mounts import is_local
from inferd.planning.cache import open_regular

_MARK_BYTES = 16


class Canary:
    """A private copy of a file's first page. The kernel keeps it through writes, and drops it at a truncation.

    It holds the file open. Only the kernel touches the page, since a process that did could get a SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        """Raises `OSError` or `ValueError` for a file that cannot have one."""
        with open_regular(path) as file:
            status = os.fstat(file.fileno())
            # On other file systems, an open file keeps its folder from being removed.
            if not is_local(status.st_dev):
                raise OSError("not a local file")
            self._page = mmap.mmap(file.fileno(), _MARK_BYTES, access=mmap.ACCESS_COPY)
        self.inode = status.st_ino
        self._mark = os.urandom(_MARK_BYTES)
        _copy(self._mark, self._page)

    @property
    def has_seen_truncation(self) -> bool:
        found = bytearray(_MARK_BYTES)
        try:
            _copy(self._page, found)
        except OSError:  # The file is empty now, or the pipe could not be made.
            return False
        return found != self._mark


def _copy(source: bytes | mmap.mmap, target: bytearray | mmap.mmap) -> None:
    reader, writer = os.pipe()
    try:
        os.write(writer, source)
        os.readv(reader, [target])
    finally:
        os.close(reader)
        os.close(writer)
