"""Plan files on disk, by key. A cache that is damaged, full or read-only costs time and nothing else.

Entries are handed out as open files, so replacing or evicting one never disturbs a model that is being served.
"""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec

import inferd

_logger = logging.getLogger(__name__)

_SUFFIX, _UNFINISHED = ".plan", ".plan-part"
_SECONDS_UNTIL_ABANDONED = 3600


@cache
def _own_source() -> str:
    """Differs between any two builds of inferd, also if their version is the same."""
    digest = hashlib.sha256()
    for path in sorted(Path(inferd.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_key(*parts: object) -> str:
    """Of everything that a plan depends on, besides our own code."""
    return hashlib.sha256(msgspec.json.encode([inferd.__version__, _own_source(), *parts], order="sorted")).hexdigest()


class PlanCache:
    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size

    def open(self, key: str) -> BinaryIO | None:
        path = self._folder / f"{key}{_SUFFIX}"
        with suppress(OSError):
            os.utime(path)  # eviction goes by this
        try:
            return path.open("rb")
        except OSError:
            return None

    def store(self, key: str, write: Callable[[BinaryIO], None]) -> BinaryIO:
        """An entry appears whole or not at all. If it cannot be stored, the file is one in memory."""
        try:
            return self._store_on_disk(key, write)
        except OSError as error:
            _logger.warning(
                "cannot write to the cache in %s (%s); the plan stays in memory", self._folder, error.strerror
            )
        file = os.fdopen(os.memfd_create("inferd-plan"), "w+b")
        write(file)
        return file

    def _store_on_disk(self, key: str, write: Callable[[BinaryIO], None]) -> BinaryIO:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=self._folder)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                write(file)
                os.fsync(descriptor)
            entry = Path(unfinished).open("rb")  # noqa: SIM115 (the caller's to close)
            Path(unfinished).replace(self._folder / f"{key}{_SUFFIX}")
        finally:
            Path(unfinished).unlink(missing_ok=True)
        with suppress(OSError):  # another daemon may be evicting too
            self._evict()
        return entry

    def _evict(self) -> None:
        """Keeps the most recently used entries that fit, and touches no file that is not ours."""
        for path in self._folder.glob(f"*{_UNFINISHED}"):
            if time.time() - path.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                path.unlink()
        entries = {path: path.stat() for path in self._folder.glob("[0-9a-f]" * 64 + _SUFFIX)}
        room = self._max_size
        for path, status in sorted(entries.items(), key=lambda entry: -entry[1].st_mtime):
            if status.st_size <= room:
                room -= status.st_size
            else:
                path.unlink()
