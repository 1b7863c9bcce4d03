"""A reply, and its bytes."""

import time
from collections.abc import Sequence
from functools import lru_cache
from http import HTTPStatus

import msgspec

from inferd.pacing import Bytes

#: With no charset, which KServe's client would not recognise.
JSON = b"Content-Type: application/json\r\n"


class Response(msgspec.Struct, frozen=True):
    parts: Sequence[Bytes]
    #: Whole lines. No text from a client or a model belongs here.
    headers: bytes = JSON
    status: int = 200


def json_response(value: object, status: int = 200, headers: bytes = b"") -> Response:
    return Response([msgspec.json.encode(value)], JSON + headers, status)


def error_response(status: int, text: str, headers: bytes = b"", **more: object) -> Response:
    return json_response({**more, "error": text.encode(errors="replace").decode()}, status, headers)


def head_of(response: Response, length: int, connection: bytes) -> bytes:
    opening = _opening(response.status, int(time.time()))
    return b"%b%b%bContent-Length: %d\r\n\r\n" % (opening, response.headers, connection, length)


@lru_cache(8)
def _opening(status: int, second: int) -> bytes:
    date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(second))
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nDate: {date}\r\n".encode()
