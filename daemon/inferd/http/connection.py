"""One client's connection: reads its requests in turn, has each answered, and writes the replies."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from time import monotonic
from typing import cast

import numpy as np

from inferd.errors import HttpError
from inferd.http.head import MAX_HEAD_BYTES, ChunkedBody, check_beginning, parse_head
from inferd.http.request import Request
from inferd.http.response import Response, error_response, head_of
from inferd.pacing import Bytes, Pace, in_slices

#: It must not raise. It is cancelled when its client goes.
Handler = Callable[[Request], Awaitable[Response]]

_IDLE_SECONDS = 3600
#: A body must keep this pace on average, in bytes a second.
_SLOWEST_BODY = 1024
#: Heads and small bodies are read into this, and copied out at once. A larger body is read to where it stays.
_SHARED = memoryview(bytearray(2**14))
_MAX_UNREAD = 2**20
#: A reply up to this size is joined and written at once. Of a larger one, only small parts are joined.
_SMALL_REPLY, _SMALL_PART = 2**16, 2**12
_CLOSE = b"Connection: close\r\n"
_KEEP_ALIVE = b"Connection: keep-alive\r\n"


@dataclass
class Clients:
    """What all connections share."""

    handle: Handler
    #: In seconds: for a head to arrive, and for a body or a reply to move.
    timeout: float
    limit: int
    connections: set["Connection"] = field(default_factory=set)
    is_draining: bool = False


class Connection(asyncio.BufferedProtocol):
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        #: While it waits for the client.
        self.deadline = monotonic() + _IDLE_SECONDS
        self._request: Request | None = None
        self._task: asyncio.Task[None] | None = None
        #: The beginning of the next request.
        self._ahead = b""
        #: Of the body that is arriving: its bytes that are to come, the room for them, and its parser.
        self._missing = 0
        self._room = _SHARED[:0]
        self._chunked = cast(ChunkedBody | None, None)
        self._owes_continue = self._is_paused = False
        #: What arrives from now on is dropped. To close with bytes unread could destroy the last reply.
        self._is_deaf = False
        self._writable: asyncio.Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._request or self._ahead or self._transport.get_write_buffer_size())

    @property
    def idle_since(self) -> float:
        """If it is idle. For one that has had its last reply, that is long ago."""
        return -math.inf if self._is_deaf else self.deadline - _IDLE_SECONDS

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, others = cast(asyncio.Transport, transport), self._clients.connections
        if len(others) >= self._clients.limit:
            idle = (other for other in others if other.is_idle)
            if not (oldest := min(idle, key=lambda other: other.deadline, default=None)):
                self._refuse(HttpError(503, f"{self._clients.limit} connections are busy (server.max_connections)"))
                self._transport.close()
                return
            oldest.abort()
        others.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.connections.discard(self)
        if self._task:
            self._task.cancel()

    def abort(self) -> None:
        self._clients.connections.discard(self)
        self._transport.abort()

    def time_out(self) -> None:
        error = HttpError(408, f"the request came too slowly for {self._clients.timeout:g} s (server.client_timeout)")
        if self._is_deaf or self._writable or not (self._request or self._ahead):
            self.abort()
        else:
            self._refuse(error)

    def get_buffer(self, size_hint: int) -> memoryview:
        if self._missing > len(_SHARED) and not self._room:
            self._room = np.empty(min(self._missing, _MAX_UNREAD), np.uint8).data
        return self._room or _SHARED

    def buffer_updated(self, size: int) -> None:
        if self._is_deaf:
            return
        try:
            if self._room:
                chunk = self._room[:size]
                self._room = self._room[size:] if size < len(self._room) else _SHARED[:0]
                self._add_to_body(chunk)
            else:
                self._take(_SHARED[:size].tobytes())
        except HttpError as error:
            self._refuse(error)

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None

    def _take(self, data: bytes) -> None:
        if not self._request and not (data := self._take_head(data)):
            return
        if self._chunked:
            self._take_chunked(self._chunked, data)
            return
        if self._missing:
            chunk = data[: self._missing]
            data = data[self._missing :]
            self._add_to_body(chunk)
        if data:
            self._ahead += data
            self._pause()

    def _take_head(self, data: bytes) -> bytes:
        """Returns what follows it."""
        text = self._ahead + data if self._ahead else data.lstrip(b"\r\n")
        if (end := text.find(b"\r\n\r\n", max(len(self._ahead) - 3, 0), MAX_HEAD_BYTES) + 4) < 4:
            if len(text) >= MAX_HEAD_BYTES:
                raise HttpError(431, f"the request's line and headers are over {MAX_HEAD_BYTES} bytes")
            if text and not self._ahead:
                self.deadline = monotonic() + self._clients.timeout
                check_beginning(text)
            self._ahead = text
            return b""
        self._ahead = b""
        head = parse_head(text[:end])
        self._request = request = Request(head, self._on_body_wanted)
        self._task = self._loop.create_task(self._answer(request))
        self.deadline = monotonic() + self._clients.timeout
        self._owes_continue = head.expects_continue
        if head.length is None:
            self._chunked = ChunkedBody(self._add_to_body)
        elif head.length:
            self._missing = head.length
        else:
            self._end_body(request)
        return text[end:]

    def _take_chunked(self, body: ChunkedBody, data: bytes) -> None:
        body.feed(data)
        if body.is_complete and self._request:
            self._end_body(self._request)
            self._chunked, self._is_deaf = None, body.is_followed  # the parser does not say where the next one begins

    def _add_to_body(self, chunk: Bytes) -> None:
        assert self._request
        self._request.add(chunk)
        if self._missing:
            self._missing -= len(chunk)
            if not self._missing:
                self._end_body(self._request)
                return
        self.deadline = min(self.deadline + len(chunk) / _SLOWEST_BODY, monotonic() + self._clients.timeout)
        if self._request.unread >= _MAX_UNREAD:
            self._pause()

    def _end_body(self, request: Request) -> None:
        request.end()
        self.deadline = math.inf

    def _on_body_wanted(self) -> None:
        if self._owes_continue:
            self._owes_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._is_paused:
            self._resume()
            self.deadline = monotonic() + self._clients.timeout

    def _pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self.deadline = math.inf
            self._transport.pause_reading()

    def _resume(self) -> None:
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()

    def _refuse(self, error: HttpError) -> None:
        if self._request:
            self._go_deaf()
            self._request.end(error)
        else:
            response = error_response(error.status, str(error))
            self._transport.write(b"".join([head_of(response, len(response.parts[0]), _CLOSE), *response.parts]))
            self._hang_up()

    def _go_deaf(self) -> None:
        self._is_deaf = True
        self._ahead = b""
        self._missing = 0
        self._room = _SHARED[:0]
        self._chunked = None
        self.deadline = math.inf
        self._resume()

    def _hang_up(self) -> None:
        self._go_deaf()
        self.deadline = monotonic() + self._clients.timeout
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    async def _answer(self, request: Request) -> None:
        head = request.head
        try:
            response = await self._clients.handle(request)
            is_last = not (head.keeps_alive and request.is_complete) or self._is_deaf or self._clients.is_draining
            if is_last:
                self._go_deaf()
            length = sum(map(len, response.parts))
            opening = head_of(response, length, _CLOSE if is_last else _KEEP_ALIVE if head.is_version_1_0 else b"")
            parts = [opening] if head.method == "HEAD" else [opening, *response.parts]
            if length > _SMALL_REPLY or self._writable:
                await self._write_in_slices(parts)
            elif not self._transport.is_closing():
                self._transport.write(b"".join(parts))
        except BaseException:
            self.abort()
            raise
        finally:
            self._request = self._task = None
            if request.on_end:
                request.on_end()
        if is_last:
            self._hang_up()
        else:
            self._go_on()

    async def _write_in_slices(self, parts: Sequence[Bytes]) -> None:
        pace = Pace()
        for packet in _in_packets(parts):
            if self._transport.is_closing():
                return
            self._transport.write(packet)
            if self._writable:
                self.deadline = monotonic() + self._clients.timeout
                await self._writable
                self.deadline = math.inf
            await pace.keep()

    def _go_on(self) -> None:
        self.deadline = monotonic() + _IDLE_SECONDS
        if self._is_paused:
            self._resume()
        if self._ahead and not self._transport.is_closing():
            ahead = self._ahead
            self._ahead = b""
            try:
                self._take(ahead)
            except HttpError as error:
                self._refuse(error)


def _in_packets(parts: Sequence[Bytes]) -> Iterator[Bytes]:
    for is_small, group in groupby(parts, lambda part: len(part) < _SMALL_PART):
        together = list(group)
        yield from [b"".join(together)] if is_small else in_slices(together)
