"""Notices that a file has been truncated, also if it had its old size again a moment later.

`cp` truncates a file before it writes, and `scp` does not. inotify reports both alike, and the file keeps no trace.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

from inferd.machine.mounts import is_local
from inferd.planning.cache import open_regular

_MARK_BYTES = 16
_Mark = ctypes.c_char * _MARK_BYTES

# Python's own `mmap` keeps a descriptor for each file, and a model may have hundreds of files.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_long
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = -1


class Canary:
    """A private copy of a file's first page. The kernel keeps it through writes, and drops it at a truncation.

    It keeps the file in use. Only the kernel touches the page, since a process that did could get a SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        """Raises `OSError` if the file cannot be watched in this way."""
        with open_regular(path) as file:
            status = os.fstat(file.fileno())
            # On other file systems, a file in use keeps its folder from being removed.
            if not is_local(status.st_dev):
                raise OSError("not a local file")
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = _LIBC.mmap(None, _MARK_BYTES, access, mmap.MAP_PRIVATE, file.fileno(), 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "cannot map the file")
        weakref.finalize(self, _LIBC.munmap, address, _MARK_BYTES)
        self.inode = status.st_ino
        self._page = memoryview(_Mark.from_address(address))
        self._mark = os.urandom(_MARK_BYTES)
        _copy(memoryview(self._mark), self._page)

    @property
    def has_seen_truncation(self) -> bool:
        found = bytearray(_MARK_BYTES)
        try:
            _copy(self._page, memoryview(found))
        except OSError:  # The file is empty now, or the pipe could not be made.
            return False
        return found != self._mark


def _copy(source: memoryview, target: memoryview) -> None:
    """Copies through a pipe, so that the kernel touches the memory, and a missing page is an error and no SIGBUS."""
    reader, writer = os.pipe()
    try:
        os.write(writer, source)
        os.readv(reader, [target])
    finally:
        os.close(reader)
        os.close(writer)
