"""A request's body, in the chunks that it arrived in."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from inferd.pacing import Bytes, Pace, in_slices


class Room(Protocol):
    """Counts the copies that decoding makes of a body. In the daemon, this is the request's `MemoryReservation`."""

    async def make_room(self, size: int) -> None: ...

    def shrink(self, size: int) -> None: ...


class Body:
    """One reader's cursor over the chunks. It is read from the front, and its length is what is left."""

    def __init__(self, chunks: Iterable[Bytes]) -> None:
        self._chunks = deque(chunks)
        self._size = sum(map(len, self._chunks))

    def __len__(self) -> int:
        return self._size

    def take(self, size: int) -> list[Bytes]:
        """Copies nothing. There must be so many bytes."""
        if size == self._size:
            taken = list(self._chunks)
            self._chunks.clear()
            self._size = 0
            return taken
        self._size -= size
        taken = []
        while size:
            if len(chunk := self._chunks.popleft()) > size:
                self._chunks.appendleft(memoryview(chunk)[size:])
                chunk = memoryview(chunk)[:size]
            taken.append(chunk)
            size -= len(chunk)
        return taken

    async def take_joined(self, size: int) -> bytes | bytearray:
        if len(chunks := self.take(size)) == 1:
            return bytes(chunks[0])
        joined = bytearray()
        pace = Pace()
        for chunk in in_slices(chunks):
            joined += chunk
            await pace.keep()
        return joined
