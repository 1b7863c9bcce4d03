"""A reply whose body is a list of buffers, or is made while it is being sent."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from http import HTTPStatus
from itertools import groupby

import msgspec
from aiohttp import hdrs
from aiohttp.abc import AbstractStreamWriter
from aiohttp.helpers import rfc822_formatted_time
from multidict import CIMultiDict

from inferd.pacing import Bytes, Pace, in_slices
from inferd.server.failures import reported

#: It names no charset, because KServe's client would not recognise the type with one.
JSON: Mapping[str, str] = {hdrs.CONTENT_TYPE: "application/json"}

#: A body up to this size goes out with its head, in one write.
_MAX_JOINED_BODY = 2**16
#: In a larger body, neighbouring parts below this size are joined, and the others are written without a copy.
_MAX_JOINED_PART = 2**12
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


class Response:
    """A route makes it, the handler may add headers, and the connection has it written once.

    It goes straight to aiohttp's writer. `web.Response` would copy a large body, and costs a tiny request more.
    """

    __slots__ = ("_parts", "_status", "headers", "keep_alive", "size")

    def __init__(self, parts: Sequence[Bytes], headers: Mapping[str, str] = JSON, status: int = 200) -> None:
        self._parts = parts
        self._status = status
        self.headers = CIMultiDict(headers)
        self.size = sum(map(len, parts))
        #: aiohttp closes the connection after a reply for which this is false.
        self.keep_alive = True

    async def write_to(self, writer: AbstractStreamWriter, with_body: bool) -> None:
        """Raises `ConnectionError` if the client has gone."""
        # aiohttp keeps a connection's last response while the connection is idle, so the body must not stay in it.
        parts = self._parts if with_body else ()
        self._parts = ()
        self.headers[hdrs.DATE] = rfc822_formatted_time()
        self.headers[hdrs.CONTENT_LENGTH] = str(self.size)
        await writer.write_headers(_STATUS_LINES[self._status], self.headers)
        if self.size <= _MAX_JOINED_BODY:
            await writer.write_eof(b"".join(parts))
            return
        pace = Pace()
        for packet in _in_packets(parts):
            await writer.write(packet)
            await pace.keep()
        await writer.write_eof()


class StreamedResponse(Response):
    """Its next part is made only once the client has taken most of the last. `write_to` closes the iterator."""

    __slots__ = ("_rest", "is_chunked")

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        super().__init__([first], headers)
        self._rest = rest
        #: HTTP/1.0 has no chunks, and its reply ends with the connection.
        self.is_chunked = True

    @classmethod
    async def begin(cls, parts: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> Response:
        """Waits for the first part, so that an error before that gets its own status."""
        return cls(await anext(parts, b""), parts, headers)

    async def write_to(self, writer: AbstractStreamWriter, with_body: bool) -> None:
        """An error in making a part is a `ConnectionError` too: only a reply with no end can tell the client."""
        async with aclosing(self._rest) as rest:
            self.headers[hdrs.DATE] = rfc822_formatted_time()
            if self.is_chunked:
                self.headers[hdrs.TRANSFER_ENCODING] = "chunked"
                writer.enable_chunking()
            await writer.write_headers(_STATUS_LINES[self._status], self.headers)
            part = b"".join(self._parts)
            self._parts = ()
            while True:
                await writer.write(part)
                try:
                    part = await anext(rest)
                except StopAsyncIteration:
                    break
                except Exception as error:
                    raise ConnectionAbortedError(reported(error, "a streamed reply")) from None
        await writer.write_eof()


def json_response(value: object, status: int = 200) -> Response:
    return Response([msgspec.json.encode(value)], JSON, status)


def error_response(status: int, text: str, **more: object) -> Response:
    return json_response({**more, "error": text.encode(errors="replace").decode()}, status)


def _in_packets(parts: Sequence[Bytes]) -> Iterator[Bytes]:
    for is_small, group in groupby(parts, lambda part: len(part) < _MAX_JOINED_PART):
        together = list(group)
        yield from [b"".join(together)] if is_small else in_slices(together)
