"""Clients' POSIX shared memory. It is read and written as a file: a mapping that a client shrinks would be a SIGBUS."""

import os
import stat
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Annotated

import msgspec

from inferd.config.schema import Server
from inferd.errors import BadRequestError, NotFoundError, TooLargeError
from inferd.pacing import COPY_BYTES, Bytes, Pace, in_slices

_FOLDER = Path("/dev/shm")
#: Each holds a descriptor.
_MAX_REGIONS = 128

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Registration(msgspec.Struct, frozen=True):
    """Where a region lies, as a client registers it."""

    key: str
    byte_size: _Size
    offset: _Size = 0


@dataclass(frozen=True)
class Window:
    """A part of a region. Its file stays open for it, also if the region is unregistered."""

    name: str
    file: FileIO
    start: int
    size: int
    max_bytes: int

    async def read(self, size: int) -> list[Bytes]:
        if size > self.max_bytes:
            raise TooLargeError(
                f"the tensor in region '{self.name}' is over {self.max_bytes} bytes (server.max_request_size)"
            )
        self._check(size)
        chunks = list[Bytes]()
        pace = Pace()
        for done in range(0, size, COPY_BYTES):
            chunks.append(os.pread(self.file.fileno(), min(COPY_BYTES, size - done), self.start + done))
            await pace.keep()
        return chunks

    async def write(self, content: memoryview) -> None:
        self._check(len(content))
        offset = self.start
        pace = Pace()
        for part in in_slices([content]):
            try:
                while part:
                    written = os.pwrite(self.file.fileno(), part, offset)
                    part = part[written:]
                    offset += written
            except OSError as error:
                raise BadRequestError(f"cannot write to region '{self.name}': {error.strerror}") from None
            await pace.keep()

    def _check(self, size: int) -> None:
        if size > self.size:
            raise BadRequestError(f"the tensor has {size} bytes, and its part of region '{self.name}' only {self.size}")
        if os.fstat(self.file.fileno()).st_size < self.start + size:
            raise BadRequestError(f"region '{self.name}' has shrunk since it was registered")


class Regions:
    """The regions that clients have registered. The control routes change them, and a reload may clear them."""

    def __init__(self, settings: Server) -> None:
        self._regions: dict[str, tuple[Registration, FileIO]] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Server) -> None:
        self._settings = settings
        if not settings.shared_memory:
            self._regions.clear()

    def register(self, name: str, registration: Registration) -> None:
        self._check_allowed()
        if name in self._regions:
            raise BadRequestError(f"region '{name}' is registered already")
        if len(self._regions) >= _MAX_REGIONS:
            raise BadRequestError(f"{_MAX_REGIONS} regions are registered, which is the most")
        if "/" in (key := registration.key.removeprefix("/")):
            raise BadRequestError(f"the key {registration.key!r:.100} is not a name in shared memory")
        try:
            file = FileIO(
                _FOLDER / key, "r+", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
            )
        except (OSError, ValueError) as error:
            raise BadRequestError(
                f"cannot open the key {registration.key!r:.100}: {getattr(error, 'strerror', error)}"
            ) from None
        status = os.fstat(file.fileno())
        end = registration.offset + registration.byte_size
        if not stat.S_ISREG(status.st_mode) or status.st_size < end:
            file.close()
            raise BadRequestError(f"region '{name}' ends at {end}, and its key has {status.st_size} bytes")
        self._regions[name] = registration, file

    def unregister(self, name: str | None) -> None:
        """With no name, it unregisters all. A name that is unknown is no error."""
        self._regions = {other: region for other, region in self._regions.items() if name not in (None, other)}

    def status(self, name: str | None) -> list[dict[str, object]]:
        if name is not None and name not in self._regions:
            raise NotFoundError(f"unknown region '{name}'")
        return [
            {"name": each, **msgspec.structs.asdict(region[0])}
            for each, region in self._regions.items()
            if name in (None, each)
        ]

    def window(self, name: str, offset: int, size: int | None) -> Window:
        self._check_allowed()
        if name not in self._regions:
            raise BadRequestError(f"unknown region {name!r:.200}")
        region, file = self._regions[name]
        if size is None or offset + size > region.byte_size:
            raise BadRequestError(
                f"shared_memory_byte_size must be given, and end within the {region.byte_size} bytes of region '{name}'"
            )
        return Window(name, file, region.offset + offset, size, self._settings.max_request_size)

    def _check_allowed(self) -> None:
        if not self._settings.shared_memory:
            raise BadRequestError("shared memory is turned off (server.shared_memory)")
