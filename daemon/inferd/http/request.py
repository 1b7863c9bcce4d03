"""A request, whose body may still be arriving."""

import asyncio
from collections.abc import Callable

from inferd.errors import HttpError
from inferd.http.head import Head
from inferd.pacing import Bytes


class Request:
    __slots__ = ("_arrival", "_chunks", "_error", "_on_wanted", "head", "is_complete", "on_end", "unread")

    def __init__(self, head: Head, on_wanted: Callable[[], None]) -> None:
        self.head = head
        self._on_wanted = on_wanted
        self.is_complete = False
        self.unread = 0
        #: Called once the reply has been written, or never will be.
        self.on_end: Callable[[], None] | None = None
        self._chunks: list[Bytes] = []
        self._arrival: asyncio.Future[None] | None = None
        self._error: HttpError | None = None

    async def read_some(self) -> list[Bytes]:
        """What has arrived since the last call; nothing only at the body's end. Raises `HttpError`."""
        while not (self._chunks or self.is_complete):
            if self._error:
                raise self._error
            self._arrival = asyncio.get_running_loop().create_future()
            self._on_wanted()
            await self._arrival
        chunks = self._chunks
        self._chunks = []
        self.unread = 0
        return chunks

    def add(self, chunk: Bytes) -> None:
        self._chunks.append(chunk)
        self.unread += len(chunk)
        if self._arrival:
            self._wake()

    def end(self, error: HttpError | None = None) -> None:
        self.is_complete = error is None
        self._error = error
        if self._arrival:
            self._wake()

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
