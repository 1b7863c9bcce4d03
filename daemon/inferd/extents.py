"""How a file lies on its disk: the parts that were never written, the place of its end, and its birth."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

BLOCK = 4096

_FS_IOC_FIEMAP = 0xC020660B
#: Its fields are the start, the length, flags, and the numbers of extents that were found and that there is room for.
_FIEMAP = struct.Struct("=QQIII4x")
_FIEMAP_SYNC = 0x1
_EXTENT = struct.Struct("=QQQ16xI12x")
#: The extent's place is unknown, or it is compressed, or it is kept among the metadata.
_EXTENT_NOT_PLAIN = 0x2 | 0x8 | 0x100
_EXTENT_UNWRITTEN = 0x800
_STAT_BLOCK = 512

_LIBC = ctypes.CDLL(None)
_AT_FDCWD = -100
_STATX_BTIME = 0x800
#: Of its fields, only the mask and the seconds and nanoseconds of the birth are read.
_STATX = struct.Struct("=I76xqI164x")


class _Extent(NamedTuple):
    """A run of a file's bytes that lie together on the disk, as `FS_IOC_FIEMAP` reports it."""

    in_file: int
    on_disk: int
    length: int
    flags: int


class Gaps(NamedTuple):
    """The parts of a file that were never written. Both kinds read as zeros."""

    #: These have no disk space. A sparse copy leaves them for zeros, and `truncate` for what is still to come.
    holes: list[range]
    #: These have disk space that was reserved with `fallocate`, which no whole copy leaves unwritten.
    reserved: list[range]


def find_gaps(path: Path) -> Gaps:
    """Finds no gaps on a file system that does not report them."""
    gaps = Gaps([], [])
    with suppress(OSError), path.open("rb", buffering=0) as file:
        # Reserved blocks count as data for as long as their zeros are in the page cache.
        with suppress(OSError):
            os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for gap in _unwritten(file):
            (gaps.reserved if _is_reserved(file, gap) else gaps.holes).append(gap)
    return gaps


def _unwritten(file: BinaryIO) -> Iterator[range]:
    size = os.fstat(file.fileno()).st_size
    offset = 0
    while offset < size and (start := file.seek(offset, os.SEEK_HOLE)) < size:
        try:
            offset = file.seek(start, os.SEEK_DATA)
        except OSError:  # No data follows.
            offset = size
        yield range(start, offset)


def _is_reserved(file: BinaryIO, gap: range) -> bool:
    try:
        return bool(_first_extent(file, gap).flags & _EXTENT_UNWRITTEN)
    except OSError:  # tmpfs and network file systems give only the sum of a file's blocks.
        status = os.fstat(file.fileno())
        return status.st_blocks * _STAT_BLOCK >= status.st_size


def last_byte_on_disk(path: Path) -> int | None:
    """Gives the disk offset at which the file ends once it is written out, or None if the file system does not tell."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        extent = _first_extent(file, range(max(size - 1, 0), size))
        if extent.length and not extent.flags & _EXTENT_NOT_PLAIN:
            return extent.on_disk + size - 1 - extent.in_file
    return None


def birth_ns(path: Path) -> int | None:
    """When the file was made. That tells it from an earlier one whose inode it has got, and `os.stat` lacks it."""
    found = ctypes.create_string_buffer(_STATX.size)
    if _LIBC.statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, found):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(found.raw)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None


def _first_extent(file: BinaryIO, part: range) -> _Extent:
    """Gives an extent of length 0 if that part of the file has no disk space."""
    request = bytearray(_FIEMAP.pack(part.start, len(part), _FIEMAP_SYNC, 0, 1) + bytes(_EXTENT.size))
    fcntl.ioctl(file, _FS_IOC_FIEMAP, request)
    return _Extent(*_EXTENT.unpack_from(request, _FIEMAP.size))
