"""Reads request bodies, within the bound on the bytes that requests hold."""

import zlib
from collections.abc import Iterator

from inferd.errors import BadRequestError, HttpError
from inferd.http.request import Request
from inferd.pacing import COPY_BYTES, Bytes, Pace, in_slices
from inferd.scheduling.limits import HeldBytes

_ENCODINGS = ("identity", "gzip", "deflate")
#: What a chunk costs beyond its bytes. A body that comes in smaller ones has them joined.
_MIN_CHUNK = 2**10


class Hold:
    """What one request holds, until its reply has been written."""

    __slots__ = ("_held", "_is_urgent", "_model", "_request", "_size")

    def __init__(self, request: Request, held: HeldBytes, model: str, is_urgent: bool) -> None:
        self._request = request
        self._held = held
        self._model = model
        self._is_urgent = is_urgent
        self._size = 0
        request.on_end = self._release

    def grow(self, size: int) -> None:
        """Raises `DroppedError` past the bound."""
        self._held.check(self._model, self._is_urgent, size, self._size)
        self.count(size)

    def count(self, size: int) -> None:
        """For a reply. Work that is done is never thrown away, so later requests are refused instead."""
        self._size += size
        self._held.add(self._model, size)

    async def read(self, limit: int) -> list[Bytes]:
        """Inflated. A length that is announced is checked at once, but only what has arrived is counted."""
        request = self._request
        chunks = list[Bytes]()
        encoding = request.head.headers.get("content-encoding", "identity").lower()
        _check_size(announced := request.head.length or 0, limit)
        if request.is_complete and announced and encoding == "identity":
            self.grow(announced)
            return await request.read_some()
        if encoding not in _ENCODINGS:
            raise BadRequestError(f"Content-Encoding: expected one of {', '.join(_ENCODINGS)}, got {encoding!r:.40}")
        self._held.check(self._model, self._is_urgent, announced)
        inflater = None if encoding == "identity" else _Inflater()
        pace = Pace()
        received = 0
        while arrived := await request.read_some():
            _check_size(received := received + sum(map(len, arrived)), limit)
            for chunk in inflater.inflate(arrived) if inflater else arrived:
                _check_size(self._size + len(chunk), limit)
                self.grow(len(chunk))
                is_crumb = chunks and len(chunks[-1]) + len(chunk) <= _MIN_CHUNK
                chunks.append(b"".join([chunks.pop(), chunk]) if is_crumb else chunk)
                await pace.keep()
        if inflater and not inflater.is_at_end:
            raise BadRequestError("cannot read the body: its compressed data is cut short")
        return chunks

    def _release(self) -> None:
        self._held.add(self._model, -self._size)


class _Inflater:
    """For zlib's and gzip's streams, also several in a row."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)

    @property
    def is_at_end(self) -> bool:
        return self._stream.eof

    def inflate(self, chunks: list[Bytes]) -> Iterator[bytes]:
        """In slices, so that the caller can stop at its limit."""
        for rest in in_slices(chunks):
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


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(413, f"the body is over {limit} bytes (server.max_request_size)")
