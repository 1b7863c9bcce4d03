"""Reads request bodies, within the limits on their size and on the bytes that requests hold."""

import zlib
from collections.abc import Iterator

from aiohttp import HttpVersion11, hdrs, web

from inferd.errors import BadRequestError, TooLargeError
from inferd.pacing import COPY_BYTES, Bytes, Pace, in_slices
from inferd.protocols.http.connection import Connection
from inferd.scheduling.memory.held import MemoryReservation

_ENCODINGS = ("identity", "gzip", "deflate")
#: Each chunk costs memory beyond its bytes, so neighbours are joined up to this size.
_MIN_CHUNK = 2**10
#: A body up to this size that has arrived already is taken as one chunk.
_MAX_JOINED = 2**16


async def read_body(
    request: web.BaseRequest, reservation: MemoryReservation, limit: int, limit_name: str = "server.max_request_size"
) -> list[Bytes]:
    """Returns the inflated body, in chunks. The connection releases the reservation once the request is over.

    A length that is announced is checked at once, but only what has arrived is reserved.
    """
    connection = request.protocol
    assert isinstance(connection, Connection)
    connection.reservation = reservation
    content = request.content
    headers = request.headers
    _check_size(announced := int(headers.get(hdrs.CONTENT_LENGTH, 0)), limit, limit_name)
    if announced and content.is_eof() and hdrs.CONTENT_ENCODING not in headers:
        if announced <= _MAX_JOINED:
            reservation.grow(announced)
            return [content.read_nowait()]
        await reservation.make_room(announced)
        whole = list[Bytes]()
        while arrived := (await content.readchunk())[0]:
            whole.append(arrived)
        return whole
    if (encoding := headers.get(hdrs.CONTENT_ENCODING, "identity").lower()) not in _ENCODINGS:
        raise BadRequestError(f"Content-Encoding: expected one of {', '.join(_ENCODINGS)}, got {encoding!r:.40}")
    await reservation.expect(announced)
    if headers.get(hdrs.EXPECT, "").lower() == "100-continue":
        _invite_body(request)
    inflater = None if encoding == "identity" else _Inflater()
    chunks = list[Bytes]()
    size = 0
    pace = Pace()
    while not content.at_eof():
        arrived, _ = await content.readchunk()  # Unlike `readany`, it does not join what is waiting.
        _check_size(content.total_bytes, limit, limit_name)
        for chunk in inflater.inflate(arrived) if inflater else [arrived]:
            size += len(chunk)
            _check_size(size, limit, limit_name)
            reservation.grow(len(chunk))
            is_small = chunks and len(chunks[-1]) + len(chunk) <= _MIN_CHUNK
            chunks.append(b"".join([chunks.pop(), chunk]) if is_small else chunk)
            await pace.keep()
    if inflater and not inflater.is_at_end:
        raise BadRequestError("cannot read the body: its compressed data is cut short")
    return chunks


def _invite_body(request: web.BaseRequest) -> None:
    """`web.Application` would do so before any check, and have the client send a body that is then refused."""
    transport = request.transport
    if request.version == HttpVersion11 and transport and not transport.is_closing():
        transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


class _Inflater:
    """Inflates one body: a zlib or gzip stream, or several in a row. Unlike aiohttp's, it knows if one is whole."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)

    @property
    def is_at_end(self) -> bool:
        return self._stream.eof

    def inflate(self, chunk: bytes) -> Iterator[bytes]:
        """Yields slices, so that the caller can stop at its limit."""
        for rest in in_slices([chunk]):
            is_full = False
            while rest or (is_full and not self._stream.eof):
                if self._stream.eof:
                    self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
                try:
                    inflated = self._stream.decompress(rest, COPY_BYTES)
                except zlib.error as error:
                    raise BadRequestError(f"cannot read the body: {error}") from None
                rest = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                is_full = len(inflated) == COPY_BYTES
                yield inflated


def _check_size(size: int, limit: int, limit_name: str) -> None:
    if size > limit:
        raise TooLargeError(f"the body is over {limit} bytes ({limit_name})")
