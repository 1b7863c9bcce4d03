"""A request's line and headers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import parse_qsl

import httptools

from inferd.errors import HttpError

MAX_HEAD_BYTES = 2**15


@dataclass(frozen=True, eq=False, slots=True)
class Head:
    method: str
    #: Still percent-encoded.
    path: str
    query: Mapping[str, str]
    #: By name in lower case. Repeated ones are joined by commas.
    headers: Mapping[str, str]
    #: None for a chunked body.
    length: int | None
    keeps_alive: bool
    #: Such a client closes the connection unless it is told not to.
    is_version_1_0: bool
    expects_continue: bool


class _Fields:
    def __init__(self) -> None:
        self.url = b""
        self.headers = dict[str, str]()
        self.keeps_alive = False
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        key = name.decode("latin-1").lower()
        text = value.decode("latin-1").strip()
        self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        self.keeps_alive = self.parser.should_keep_alive()


def check_beginning(text: bytes) -> None:
    """Raises `HttpError` if no head begins so."""
    _feed(_Fields().parser, text)


@lru_cache(64)
def parse_head(text: bytes) -> Head:
    """With its empty line. Clients send the same one again and again, so it is remembered. Raises `HttpError`."""
    _feed(parser := (fields := _Fields()).parser, text)
    headers = fields.headers
    version = parser.get_http_version()
    if version not in ("1.0", "1.1"):
        raise HttpError(505, "only HTTP/1.1 and HTTP/1.0 are spoken here")
    if (coding := headers.get("transfer-encoding")) is not None and coding.lower() != "chunked":
        raise HttpError(400, f"Transfer-Encoding: expected chunked, got {coding!r:.40}")
    try:
        url = httptools.parse_url(fields.url)
    except httptools.HttpParserError:
        raise HttpError(400, "the request's target is not a URL") from None
    return Head(
        parser.get_method().decode(),
        (url.path or b"/").decode(errors="replace"),
        dict(parse_qsl((url.query or b"").decode(errors="replace"), keep_blank_values=True)),
        headers,
        None if coding else int(headers.get("content-length", 0)),
        fields.keeps_alive,
        version == "1.0",
        version == "1.1" and headers.get("expect", "").lower() == "100-continue",
    )


class ChunkedBody:
    """With a parser of its own: the head's would skip the body of a request that offers an upgrade, as Java's do."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.is_complete = self.is_followed = False
        self._on_body, self._parser = on_body, httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> None:
        """Raises `HttpError`."""
        _feed(self._parser, data)

    def on_message_begin(self) -> None:
        self.is_followed = self.is_complete

    def on_body(self, body: bytes) -> None:
        if not self.is_complete:
            self._on_body(body)

    def on_message_complete(self) -> None:
        self.is_complete = True


def _feed(parser: httptools.HttpRequestParser, data: bytes) -> None:
    try:
        with suppress(httptools.HttpParserUpgrade):
            parser.feed_data(data)
    except httptools.HttpParserError as error:
        raise HttpError(400, f"the request is not valid HTTP: {error}") from None
