"""Plan files and small notes on disk. A cache that is damaged, full, read-only or another's costs only time.

Entries are handed out as open files with a shared lock. The lock lasts until the last process has let go of the file,
however it ends, and tells every daemon on the machine that the entry is in use or still being written.
"""

import errno
import fcntl
import hashlib
import logging
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec

import inferd
from inferd.driver import DriverCache
from inferd.machine.cpus import processor_identity

_logger = logging.getLogger(__name__)

_SUFFIX = ".plan"
_NOTE = ".note"
_UNFINISHED = ".inferd-part"
_KEY_LENGTH = 32
_CHECKSUM_BYTES = 32
_ANY_KEY = "[0-9a-f]" * _KEY_LENGTH


@cache
def _own_source() -> str:
    """Gives a digest that differs between any two builds of inferd, also if their version is the same."""
    digest = hashlib.sha256()
    for path in sorted(Path(inferd.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:_KEY_LENGTH]


def cache_key(*parts: object) -> str:
    """`parts` are all that a plan depends on, besides our code and the processor that its weights are packed for."""
    return digest_of(inferd.__version__, _own_source(), processor_identity(), *parts)


def open_regular(path: Path) -> BinaryIO:
    """Raises `OSError` unless the file is a regular one. A plain `open` of a pipe would never return."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file")
    return os.fdopen(descriptor, "rb")


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> BinaryIO:
    """The file appears whole or not at all, also if the power fails. It is returned open and locked."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
    unfinished = Path(name)
    file = os.fdopen(descriptor, "w+b")
    try:
        _lock(file, fcntl.LOCK_SH)
        write(file)
        file.flush()
        os.fsync(descriptor)
        unfinished.replace(path)
    except BaseException:
        with suppress(OSError):  # Closing tries once more to write what is buffered.
            file.close()
        unfinished.unlink(missing_ok=True)
        raise
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return file


class PlanCache(DriverCache):
    """The cache folder, which several processes may use at once. The least recently used entries go first.

    A plan's name is two keys. The first is known before a model has been read, and the second only after. Notes are
    the small values that `get` and `put` keep, and count against the same size.
    """

    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder = folder
        self._max_size = max_size

    def entries(self, key: str) -> Iterator[tuple[str, BinaryIO]]:
        """Yields the second key and the open file of each plan with this first key. The caller checks and closes it."""
        for path in self._list(f"{key}-{_ANY_KEY}{_SUFFIX}"):
            try:
                file = open_regular(path)
            except OSError:
                continue
            _lock(file, fcntl.LOCK_SH)
            yield path.stem.partition("-")[2], file

    def mark_used(self, file: BinaryIO) -> None:
        """Sets only the time of access, so that the time of modification still tells of damage."""
        with suppress(OSError):
            os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))

    def store(self, keys: tuple[str, str], size: int, write: Callable[[BinaryIO], object]) -> BinaryIO:
        """Writes a plan, and returns its open file. If the cache cannot take it, that is a file in memory."""
        try:
            self._make_room(size)
            return write_atomically(self._folder / f"{keys[0]}-{keys[1]}{_SUFFIX}", write)
        except OSError as error:
            _logger.warning(
                "cannot write to the cache in %s (%s); the plan stays in memory", self._folder, error.strerror
            )
        file = os.fdopen(os.memfd_create("inferd-plan"), "w+b")
        write(file)
        file.flush()
        return file

    def get(self, key: str) -> bytes | None:
        with suppress(OSError), open_regular(self._folder / f"{digest_of(key)}{_NOTE}") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read(self._max_size)
            if checksum == _checksum(key, content):
                self.mark_used(file)
                return content
        return None

    def put(self, key: str, content: bytes) -> None:
        try:
            self._make_room(_CHECKSUM_BYTES + len(content))
            path = self._folder / f"{digest_of(key)}{_NOTE}"
            write_atomically(path, lambda file: file.write(_checksum(key, content) + content)).close()
        except OSError as error:
            _logger.debug("cannot write to the cache in %s (%s)", self._folder, error.strerror)

    def _make_room(self, size: int) -> None:
        """Removes the entries that were used longest ago, but none that is in use, and no file that is not ours."""
        if size > self._max_size:
            raise OSError(errno.ENOSPC, f"the plan has {size} bytes, more than cache.max_size")
        for path in self._list(f"*{_UNFINISHED}"):
            _remove_unused(path)
        entries = {}
        for path in self._list(f"{_ANY_KEY}-{_ANY_KEY}{_SUFFIX}") + self._list(f"{_ANY_KEY}{_NOTE}"):
            with suppress(OSError):  # Another daemon may be evicting too.
                entries[path] = path.stat()
        excess = size + sum(status.st_size for status in entries.values()) - self._max_size
        for path, status in sorted(entries.items(), key=lambda entry: entry[1].st_atime_ns):
            if excess > 0 and _remove_unused(path):
                excess -= status.st_size
        if excess > 0:
            raise OSError(errno.ENOSPC, "the plans in use fill cache.max_size")

    def _list(self, pattern: str) -> list[Path]:
        try:
            return sorted(self._folder.glob(pattern))
        except OSError:
            return []


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(digest_of(key).encode() + content).digest()


def _lock(file: BinaryIO, kind: int) -> bool:
    """Returns False if another process has a lock that excludes this one. A file system with no locks gives True."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _remove_unused(path: Path) -> bool:
    with suppress(OSError), open_regular(path) as file:
        if _lock(file, fcntl.LOCK_EX):
            path.unlink()
            return True
    return False
