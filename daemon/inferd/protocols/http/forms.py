"""Multipart forms, which aiohttp parses once the body has passed the limits."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from typing import Any

from aiohttp import BodyPartReader, MultipartReader, StreamReader, hdrs
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict, CIMultiDictProxy

from inferd.errors import BadRequestError
from inferd.pacing import COPY_BYTES, Bytes, Pace

_MAX_PARTS = 32
#: These two limit what is not the content of a part: boundaries, headers and any text before the first part.
_MAX_LINES = 512
_MAX_LINE_BYTES = 2**12


@dataclass(frozen=True)
class Part:
    """One field or file of a form."""

    name: str
    is_file: bool
    content: list[Bytes]


class _ReceivedBody(StreamReader):
    """A whole body, as the stream that aiohttp's parser reads. Reading it never yields, so its lines are limited."""

    def __init__(self, chunks: list[Bytes]) -> None:
        super().__init__(BaseProtocol(asyncio.get_running_loop()), limit=sum(map(len, chunks)) + 1)
        self._line_count = 0
        for chunk in chunks:
            self.feed_data(bytes(chunk))
        self.feed_eof()

    async def readline(self, *, max_line_length: int | None = None) -> bytes:
        self._line_count += 1
        if self._line_count > _MAX_LINES:
            raise BadRequestError(f"cannot read the form: it has over {_MAX_LINES} lines outside its parts' content")
        return await super().readline(max_line_length=_MAX_LINE_BYTES)


class _PartReader(BodyPartReader):
    """Reads one part, whose Content-Disposition it leaves to the email package.

    aiohttp would drop that header, with a warning in the log, for a file named `a;b;c.jpg`. It also fails on a form
    whose first field is `_charset_`.
    """

    def __init__(self, boundary: bytes, headers: CIMultiDictProxy[str], content: StreamReader, **options: Any) -> None:
        super().__init__(boundary, CIMultiDictProxy(CIMultiDict()), content, **options)
        message = Message()
        message[hdrs.CONTENT_DISPOSITION] = headers.get(hdrs.CONTENT_DISPOSITION, "")
        self.parameters = dict(message.get_params([], hdrs.CONTENT_DISPOSITION))


class _FormReader(MultipartReader):
    """aiohttp's reader of forms, with our reader of parts."""

    part_reader_cls = _PartReader


async def read_form(headers: Mapping[str, str], chunks: list[Bytes]) -> list[Part]:
    """Raises `BadRequestError`. No error quotes the form, since it may hold the token and errors may be logged."""
    body = _ReceivedBody(chunks)
    parts: list[Part] = []
    pace = Pace()
    try:
        async for reader in _FormReader(headers, body):
            if len(parts) == _MAX_PARTS:
                raise BadRequestError(f"cannot read the form: it has more than {_MAX_PARTS} parts")
            if not isinstance(reader, _PartReader):
                raise BadRequestError("cannot read the form: one of its parts is itself multipart")
            part = Part(str(reader.parameters.get("name", "")), "filename" in reader.parameters, [])
            parts.append(part)
            while not reader.at_eof():
                if chunk := await reader.read_chunk(COPY_BYTES):
                    part.content.append(chunk)
                await pace.keep()
    except (ValueError, TypeError, AssertionError, HttpProcessingError):
        if parts and body.at_eof():
            raise BadRequestError("cannot read the form: its last boundary is missing") from None
        raise BadRequestError(
            "cannot read the form: expected parts with valid headers, between the boundary that Content-Type names"
        ) from None
    return parts
