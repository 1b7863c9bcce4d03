"""One client's socket: events in and out, within the limits on their size and on the client's time."""

import asyncio
import io
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from wyoming.event import Eventable, write_event

from inferd.errors import ClientTimeoutError, TooLargeError
from inferd.pacing import Pace
from inferd.protocols.wyoming import wire
from inferd.scheduling.memory.held import MemoryReservation
from inferd.server.service import Service

_IDLE_SECONDS = 3600
#: A request must keep this pace on average, in bytes a second.
_MIN_RATE = 1024
_READ_BYTES = 2**16
#: The kernel's own choice is megabytes, behind which a client that reads as fast as it plays would seem to stall.
_SEND_BUFFER_BYTES = 2**16


class Connection(asyncio.StreamReaderProtocol):
    """One task serves it, and is cancelled when the client goes. So a `Call` counts that as it does for HTTP."""

    def __init__(self, service: Service, on_open: Callable[["Connection"], None]) -> None:
        """`on_open` must call `start`. It is not called for a client that has gone before it was accepted."""
        self._reader = asyncio.StreamReader(wire.MAX_LINE_BYTES)
        super().__init__(self._reader, self._opened)
        self._service = service
        self._on_open = on_open
        self._pace = Pace()
        self._task: asyncio.Task[None] | None = None
        #: This is the client's IP address.
        self.peer = ""
        #: This is None while a request is under way. One that has had its last reply counts as idle for ever.
        self.idle_since: float | None = None
        #: So many bytes of the last event's payload have not been read.
        self.unread = 0
        self._first_byte = b""
        #: The client may keep the daemon waiting for so many more seconds.
        self._patience = 0.0
        self._has_eof = False
        self._is_working = False

    def start(self, serving: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """The socket is closed when the task ends."""
        self._task = asyncio.create_task(serving)
        self._task.add_done_callback(lambda _: self._writer.transport.abort())
        return self._task

    def abort(self) -> None:
        if self._task:
            self._task.cancel()

    def eof_received(self) -> bool | None:
        self._has_eof = True
        if self._is_working:
            self.abort()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort()
        super().connection_lost(exc)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Within it, a client that closes its sending side has gone. TCP does not tell that from a whole close."""
        if self._has_eof:
            raise asyncio.CancelledError
        self._is_working = True
        try:
            yield
        finally:
            self._is_working = False

    async def has_request(self) -> bool:
        """Waits for the first byte of the next request."""
        await self._skip_payload()
        self.idle_since = monotonic()
        self._first_byte = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS):
                self._first_byte = await self._reader.read(1)
        self.idle_since = None
        self.renew_patience()
        return bool(self._first_byte)

    def renew_patience(self) -> None:
        self._patience = self._service.config.server.client_timeout

    async def receive(self) -> wire.Message:
        """Reads an event up to its payload, which is dropped unless `payload` is called next."""
        await self._skip_payload()
        header = wire.parse_header(await self._line())
        limit = self._service.config.server.max_request_size
        length = header.data_length or 0
        self.unread = header.payload_length or 0
        if length > wire.MAX_DATA_BYTES:
            raise TooLargeError(f"the data of an event is over {wire.MAX_DATA_BYTES} bytes")
        if length + self.unread > limit:
            raise TooLargeError(f"an event is over {limit} bytes (server.max_request_size)")
        reservation = MemoryReservation(self._service.held, "")
        data = bytearray()
        try:
            while len(data) < length:
                piece = await self._piece(length - len(data))
                reservation.grow(len(piece))
                data += piece
            return wire.parse_message(header, bytes(data))
        finally:
            reservation.release()

    async def payload(self) -> AsyncIterator[bytes]:
        while self.unread:
            piece = await self._piece(self.unread)
            self.unread -= len(piece)
            yield piece

    async def send(self, message: Eventable) -> None:
        """Returns once the kernel has all of it."""
        self._write(message)
        timeout = self._service.config.server.client_timeout
        try:
            async with asyncio.timeout(timeout):
                await self._writer.drain()
        except TimeoutError:
            raise ClientTimeoutError(f"the reply was not read for {timeout:g} s (server.client_timeout)") from None
        await self._pace.keep()

    async def hang_up(self, last: Eventable, seconds: float) -> None:
        """Drops what the client still sends, for at most so long. A close would reset it before it has read `last`."""
        self.idle_since = -math.inf
        self._write(last)
        with suppress(OSError):  # A timeout is one too.
            async with asyncio.timeout(seconds):
                await self._writer.drain()
                self._writer.write_eof()
                while await self._reader.read(_READ_BYTES):
                    pass

    def _opened(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        writer.transport.set_write_buffer_limits(0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        if isinstance(name := writer.get_extra_info("peername"), tuple):
            self.peer = name[0]
            self._on_open(self)
        else:
            writer.transport.abort()

    def _write(self, message: Eventable) -> None:
        if self._writer.is_closing():
            raise asyncio.CancelledError
        write_event(message.event(), encoded := io.BytesIO())
        self._writer.write(encoded.getvalue())

    async def _line(self) -> bytes:
        start, self._first_byte = self._first_byte, b""
        if start == b"\n":
            return start
        try:
            return start + await self._in_time(self._reader.readline)
        except ValueError:
            raise TooLargeError(f"the first line of an event is over {wire.MAX_LINE_BYTES} bytes") from None

    async def _piece(self, most: int) -> bytes:
        return await self._in_time(lambda: self._reader.read(min(most, _READ_BYTES)))

    async def _skip_payload(self) -> None:
        async for _ in self.payload():
            pass

    async def _in_time(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        """Waiting uses up the patience, and each byte earns some back."""
        await self._pace.keep()
        timeout = self._service.config.server.client_timeout
        started = monotonic()
        try:
            async with asyncio.timeout(self._patience):
                content = await read()
        except TimeoutError:
            raise ClientTimeoutError(f"the request came too slowly for {timeout:g} s (server.client_timeout)") from None
        if not content:
            raise asyncio.CancelledError
        self._patience = min(timeout, self._patience - (monotonic() - started) + len(content) / _MIN_RATE)
        return content
