"""Multipart forms, which aiohttp parses once the body has passed the limits."""

import asyncio
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message

from aiohttp import (
    BadContentDispositionHeader,
    BadContentDispositionParam,
    BodyPartReader,
    MultipartReader,
    StreamReader,
    hdrs,
)
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError

from inferd.errors import BadRequestError
from inferd.pacing import COPY_BYTES, Bytes, Pace

_MAX_PARTS = 32
#: These two limit what is not the content of a part: boundaries, headers and any text before the first part.
_MAX_LINES = 512
_MAX_LINE_BYTES = 2**12

# Each would put a client's text into the log.
warnings.simplefilter("ignore", BadContentDispositionHeader)
warnings.simplefilter("ignore", BadContentDispositionParam)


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


async def read_form(headers: Mapping[str, str], chunks: list[Bytes]) -> list[Part]:
    """Raises `BadRequestError`. No error quotes the form, since it may hold the token and errors may be logged."""
    body = _ReceivedBody(chunks)
    parts: list[Part] = []
    pace = Pace()
    try:
        async for reader in MultipartReader(headers, body):
            if len(parts) == _MAX_PARTS:
                raise BadRequestError(f"cannot read the form: it has more than {_MAX_PARTS} parts")
            if not isinstance(reader, BodyPartReader):
                raise BadRequestError("cannot read the form: one of its parts is itself multipart")
            parts.append(part := _empty_part(reader.headers.get(hdrs.CONTENT_DISPOSITION, "")))
            while not reader.at_eof():
                if chunk := await reader.read_chunk(COPY_BYTES):
                    part.content.append(chunk)
                await pace.keep()
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError):
        if parts and body.at_eof():
            raise BadRequestError("cannot read the form: its last boundary is missing") from None
        raise BadRequestError(
            "cannot read the form: expected parts with valid headers, between the boundary that Content-Type names"
        ) from None
    return parts


def _empty_part(disposition: str) -> Part:
    """aiohttp drops the whole header if a file's name is not quoted as it should be, and the email package does not."""
    message = Message()
    message[hdrs.CONTENT_DISPOSITION] = disposition
    parameters = dict(message.get_params([], hdrs.CONTENT_DISPOSITION))
    return Part(str(parameters.get("name", "")), "filename" in parameters, [])
