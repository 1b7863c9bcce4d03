"""A reply whose body is a list of buffers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import msgspec
from aiohttp import hdrs, web

from inferd.pacing import Bytes, Pace, in_slices

#: It names no charset, because KServe's client would not recognise the type with one.
JSON: Mapping[str, str] = {hdrs.CONTENT_TYPE: "application/json"}

#: A body up to this size goes out with its head, in one write.
_MAX_JOINED_BODY = 2**16
#: In a larger body, neighbouring parts below this size are joined, and the others are written without a copy.
_MAX_JOINED_PART = 2**12


class Response(web.StreamResponse):
    """A route makes it, the handler may add headers, and aiohttp writes it once."""

    _send_headers_immediately = False

    def __init__(self, parts: Sequence[Bytes], headers: Mapping[str, str] = JSON, status: int = 200) -> None:
        super().__init__(status=status, headers=headers)
        self._parts = parts
        self.size = sum(map(len, parts))
        self._headers[hdrs.CONTENT_LENGTH] = str(self.size)
        self._headers[hdrs.SERVER] = "inferd"

    async def write_eof(self, data: bytes = b"") -> None:
        # aiohttp keeps a connection's last response while the connection is idle, so the body must not stay in it.
        parts = () if self._must_be_empty_body else self._parts
        self._parts = ()
        if self.size <= _MAX_JOINED_BODY:
            await super().write_eof(b"".join(parts))
            return
        pace = Pace()
        for packet in _in_packets(parts):
            await self.write(packet)
            await pace.keep()
        await super().write_eof()


def json_response(value: object, status: int = 200) -> Response:
    return Response([msgspec.json.encode(value)], JSON, status)


def error_response(status: int, text: str, **more: object) -> Response:
    return json_response({**more, "error": text.encode(errors="replace").decode()}, status)


def _in_packets(parts: Sequence[Bytes]) -> Iterator[Bytes]:
    for is_small, group in groupby(parts, lambda part: len(part) < _MAX_JOINED_PART):
        together = list(group)
        yield from [b"".join(together)] if is_small else in_slices(together)
