"""What inferd adds to aiohttp's handling of a connection: deadlines, limits on heads, and errors as JSON.

This is the only module that reaches into aiohttp's request queue, which is why pyproject.toml pins its minor version.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from aiohttp import EMPTY_PAYLOAD, HttpVersion10, HttpVersion11, StreamReader, hdrs, web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.web_protocol import _ErrInfo

from inferd.errors import BadRequestError, ClientTimeoutError
from inferd.graph import InferdError
from inferd.protocols.http.response import Response, StreamedResponse, error_response
from inferd.scheduling.memory.held import MemoryReservation

_MAX_HEAD_BYTES = 2**15
_HEAD_TOO_LONG = f"the request's line and headers are over {_MAX_HEAD_BYTES} bytes"
_IDLE_SECONDS = 3600
#: A body must keep this pace on average, in bytes a second.
_MIN_BODY_RATE = 1024
#: aiohttp stops reading from a client once twice this much of its body waits for a route.
_READ_BUFFER_BYTES = 2**19
_VERSIONS = (HttpVersion11, HttpVersion10)


@dataclass
class Clients:
    """What all connections share. `HttpProtocol` changes the limits, and each connection adds and removes itself."""

    #: A client has this many seconds to send a head, and for a stall in a body or in reading a reply.
    timeout: float
    max_connections: int
    is_draining: Callable[[], bool]
    connections: set["Connection"] = field(default_factory=set)


class Connection(web.RequestHandler):
    """One client's connection. aiohttp drives it, and `Listeners` checks its deadline and may abort it."""

    def __init__(self, server: web.Server, clients: Clients) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_MAX_HEAD_BYTES,
            max_field_size=_MAX_HEAD_BYTES,
            max_headers=_MAX_HEAD_BYTES,
            read_bufsize=_READ_BUFFER_BYTES,
            lingering_time=0,  # `_hang_up` lingers, also after a request that could not be parsed.
            auto_decompress=False,  # aiohttp would take a gzip stream that is cut short for a whole one.
        )
        self._clients = clients
        #: `read_body` sets it. It is released once the reply has been written, or the client has gone.
        self.reservation: MemoryReservation | None = None
        self._reply_count = 0
        #: This is the body of the last request that has been parsed.
        self._body: StreamReader = EMPTY_PAYLOAD
        #: This many bytes have arrived of a head that is not complete.
        self._head_bytes = 0
        #: The client's timeout counts from this moment.
        self._waiting_since = monotonic()
        self._discards_input = False
        self._has_hung_up = False

    @property
    def is_idle(self) -> bool:
        has_request = self._head_bytes or self._request_count > self._reply_count
        return (self._has_hung_up or not has_request) and not self._socket.get_write_buffer_size()

    @property
    def idle_since(self) -> float:
        """A connection that has had its last reply counts as idle for ever."""
        return -math.inf if self._has_hung_up else self._waiting_since

    def abort(self) -> None:
        self._clients.connections.discard(self)
        self._socket.abort()

    def check_deadline(self, now: float) -> None:
        """Ends the request or the connection if the client has kept it waiting for too long."""
        unanswered = self._request_count - self._reply_count
        timeout = self._clients.timeout
        is_late = now > self._waiting_since + timeout
        if self._has_hung_up or self.writing_paused or (not unanswered and self._socket.get_write_buffer_size()):
            if is_late:
                self.abort()
        elif unanswered > 1 or (unanswered and self._body.is_eof()) or not self._socket.is_reading():
            self._waiting_since = now  # It is the client that waits.
        elif is_late and (unanswered or self._head_bytes):
            text = f"the request came too slowly for {timeout:g} s (server.client_timeout)"
            if unanswered:
                self._fail_body(ClientTimeoutError(text))
            else:
                self._refuse(408, text)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp forgets its transport when it closes it, and a client that does not read can keep that open.
        self._socket = cast(asyncio.Transport, transport)
        others = self._clients.connections
        if len(others) >= (limit := self._clients.max_connections):
            idle = (other for other in others if other.is_idle)
            if not (oldest := min(idle, key=lambda other: other.idle_since, default=None)):
                self._refuse(503, f"{limit} connections are busy (server.max_connections)")
                return
            oldest.abort()
        others.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._clients.connections.discard(self)
        super().connection_lost(exc)  # This cancels the request, so its reservation grows no more.
        self._release()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._waiting_since = monotonic()

    def data_received(self, data: bytes) -> None:
        if self._discards_input:
            return
        known = self._request_count
        was_in_body = not self._body.is_eof()
        super().data_received(data)
        if self._request_count > known:
            self._check_new_requests(self._request_count - known, data)
        elif was_in_body:
            if not self.writing_paused:
                self._waiting_since = min(self._waiting_since + len(data) / _MIN_BODY_RATE, monotonic())
        elif self._head_bytes or data.strip(b"\r\n"):
            self._add_to_head(len(data))

    def resume_reading(self, resume_parser: bool = True) -> None:
        # aiohttp calls this twice for each body, and would run its parser also when nothing is held back.
        if self._reading_paused or self._messages or not self._body.is_eof():
            super().resume_reading(resume_parser)

    def handle_error(  # type: ignore[override]
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> Response:
        """Answers a request that no route gets. It logs nothing, or any client could fill the log."""
        if message is None:  # The handler itself has failed, which is our fault.
            super().handle_error(request, status, exc)
        response = error_response(status, message or f"internal error: {exc!r}")
        response.keep_alive = False
        return response

    async def finish_response(  # type: ignore[override]
        self, request: web.BaseRequest, response: Response, start_time: float | None
    ) -> tuple[Response, bool]:
        """Writes the reply, and tells aiohttp whether the client has gone."""
        if self.reservation and isinstance(response, StreamedResponse):
            self.reservation.hold_reply(self.reservation.size + response.size)  # Its request is still needed.
        elif self.reservation:
            self.reservation.hold_reply(response.size)
        body = request.content
        can_go_on = request.keep_alive and body.is_eof() and not self._upgraded
        if isinstance(response, StreamedResponse) and request.version == HttpVersion10:
            response.is_chunked = response.keep_alive = False
        if not (response.keep_alive and can_go_on) or self._clients.is_draining():
            response.keep_alive = False
            response.headers[hdrs.CONNECTION] = "close"
            self._discard_input()
        elif request.version == HttpVersion10:
            response.headers[hdrs.CONNECTION] = "keep-alive"
        if not (body.at_eof() or body.exception()):
            body.read_nowait()  # aiohttp would keep what no route has read for as long as the connection is idle.
        try:
            await response.write_to(request.writer, with_body=request.method != hdrs.METH_HEAD)
        except ConnectionError:
            return response, True
        self._release()
        self._reply_count += 1
        self._waiting_since = monotonic()
        if not response.keep_alive and self in self._clients.connections:
            await self._hang_up()
        return response, False

    def _check_new_requests(self, count: int, data: bytes) -> None:
        """Looks at the requests that `data` has added to the queue. An error takes the place of one that is refused."""
        received = self._head_bytes + len(data)
        self._head_bytes = 0
        for position in range(-count, 0):
            message, body = self._messages[position]
            may_be_long = received - body.total_bytes > _MAX_HEAD_BYTES or not data
            if refusal := _refusal_of(message, may_be_long):
                self._messages[position] = refusal, EMPTY_PAYLOAD
                # If a body is arriving, the fault is in its chunks, and its route is waiting for them.
                self._fail_body(BadRequestError(refusal.message))
                return
            self._body = body
        if self._request_count - count == self._reply_count:
            self._waiting_since = monotonic()
        # aiohttp does not tell whether another head has begun. After a body, it counts from its next bytes.
        if body is EMPTY_PAYLOAD and data and not data.endswith(b"\n"):
            self._head_bytes = 1

    def _add_to_head(self, size: int) -> None:
        if not self._head_bytes and self._request_count == self._reply_count:
            self._waiting_since = monotonic()
        self._head_bytes += size
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse(431, _HEAD_TOO_LONG)

    def _refuse(self, status: int, text: str) -> None:
        """Queues an error, as aiohttp does for what it cannot parse. It is the last reply on this connection."""
        self._discard_input()
        self._request_count += 1
        self._messages.append((_error(status, text), EMPTY_PAYLOAD))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail_body(self, error: InferdError) -> None:
        self._discard_input()
        if not self._body.is_eof():
            self._body.set_exception(error)

    def _discard_input(self) -> None:
        self._discards_input = True
        if not self._socket.is_closing():
            self._socket.resume_reading()

    async def _hang_up(self) -> None:
        """Waits until the client closes or its time is up. To close with bytes unread could destroy the last reply."""
        self._has_hung_up = True
        if self._socket.can_write_eof() and not self._socket.is_closing():
            self._socket.write_eof()
        await asyncio.Future()  # The loss of the connection cancels it.

    def _release(self) -> None:
        if self.reservation:
            self.reservation.release()
            self.reservation = None


def _refusal_of(message: RawRequestMessage | _ErrInfo, may_be_long: bool) -> _ErrInfo | None:
    if isinstance(message, _ErrInfo):
        if isinstance(message.exc, LineTooLong):
            return _error(431, _HEAD_TOO_LONG)
        # After its reason, aiohttp draws the faulty line, which may hold a token.
        reason = " ".join(message.message.partition(":\n\n")[0].split())
        return _error(400, f"the request is not valid HTTP: {reason:.200}")
    if message.version not in _VERSIONS:
        return _error(505, "only HTTP/1.1 and HTTP/1.0 are spoken here")
    if not message.path.startswith("/") and not _has_valid_host(message):
        return _error(400, "the request's target is not a URL")
    if message.chunked and (coding := ", ".join(message.headers.getall(hdrs.TRANSFER_ENCODING))).lower() != "chunked":
        return _error(400, f"Transfer-Encoding: expected chunked, got {coding!r:.40}")
    if may_be_long and _size_of(message) > _MAX_HEAD_BYTES:
        return _error(431, _HEAD_TOO_LONG)
    return None


def _has_valid_host(message: RawRequestMessage) -> bool:
    """aiohttp decodes the host of a whole URL where nothing catches an error, and would then never answer."""
    try:
        _ = message.url.host
    except ValueError:
        return False
    return True


def _size_of(message: RawRequestMessage) -> int:
    """aiohttp limits each line of a head, and not their sum."""
    line = len(message.method) + len(message.path) + len("  HTTP/1.1\r\n\r\n")
    return line + sum(len(name) + len(value) + len(": \r\n") for name, value in message.raw_headers)


def _error(status: int, text: str) -> _ErrInfo:
    return _ErrInfo(status, InferdError(text), text)
