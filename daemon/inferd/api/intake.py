"""Reads request bodies and writes large replies, within the bound on the bytes that requests hold."""

import asyncio
from types import TracebackType

from aiohttp import web

from inferd.errors import BadRequestError
from inferd.scheduling.limits import HeldBytes

_ENCODINGS = ("identity", "gzip", "deflate")
#: A client that neither sends nor reads for so long must not keep its bytes from the others.
_STALL_SECONDS = 60
#: A reply up to this size goes into the kernel's buffer at once.
_PIECE = 2**16


class Hold:
    """What one request holds, until the `with` ends."""

    def __init__(self, held: HeldBytes, model: str, is_urgent: bool) -> None:
        self._held, self._model, self._is_urgent, self._size = held, model, is_urgent, 0

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._held.add(self._model, -self._size)

    def grow(self, size: int) -> None:
        """Raises `DroppedError` past the bound."""
        self._held.check(self._model, self._is_urgent, size, self._size)
        self._count(size)

    async def read(self, request: web.Request, limit: int) -> bytes:
        """A length that is announced is checked at once, but only what has arrived is counted."""
        if (encoding := request.headers.get("Content-Encoding", "identity")).lower() not in _ENCODINGS:
            raise BadRequestError(f"Content-Encoding: expected one of {', '.join(_ENCODINGS)}, got {encoding!r:.40}")
        _check_size(announced := request.content_length or 0, limit)
        self._held.check(self._model, self._is_urgent, announced)
        chunks, stream = [], request.content
        while not stream.at_eof():
            if not (chunk := stream.read_nowait()):
                try:
                    async with asyncio.timeout(_STALL_SECONDS):
                        chunk = await stream.readany()
                except TimeoutError:
                    raise web.HTTPRequestTimeout from None
            _check_size(self._size + len(chunk), limit)
            self.grow(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)

    async def reply(self, request: web.Request, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
        """Work that is done is never thrown away, so this may pass the bound; later requests are refused instead."""
        if len(body) <= _PIECE:
            return web.Response(body=body, headers=headers)
        self._count(len(body))
        response = web.StreamResponse(headers=headers)
        response.content_length = len(body)
        try:
            await response.prepare(request)
            for start in range(0, len(body), 16 * _PIECE):
                async with asyncio.timeout(_STALL_SECONDS):
                    await response.write(memoryview(body)[start : start + 16 * _PIECE])
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    def _count(self, size: int) -> None:
        self._size += size
        self._held.add(self._model, size)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        text = f"the body is over {limit} bytes (server.max_request_size)"
        raise web.HTTPRequestEntityTooLarge(limit, size, text=text)
