"""The events that clients send: a line of JSON, then perhaps more JSON, then perhaps a payload.

The package's own reader bounds no length and checks no type, so its classes serve only for what the daemon sends.
No error here quotes the client, since errors are logged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from inferd.errors import BadRequestError

MAX_LINE_BYTES = 2**16
#: JSON is parsed in one call, during which the front does nothing else.
MAX_DATA_BYTES = 2**20

_Length = Annotated[int, Meta(ge=0)]
_Name = Annotated[str, Meta(max_length=500)]


class Header(msgspec.Struct, frozen=True):
    type: str
    #: It stays unparsed while the rest arrives, since Python's objects take many times the size of their JSON.
    data: msgspec.Raw = msgspec.Raw(b"null")
    data_length: _Length | None = None
    payload_length: _Length | None = None


class Message(msgspec.Struct, frozen=True):
    """The data of one event. Fields that a class does not name are dropped."""


class Unknown(Message, frozen=True):
    """The protocol has a server drop the events that it does not know."""


class Describe(Message, frozen=True):
    pass


class Ping(Message, frozen=True):
    text: str | None = None


class Transcribe(Message, frozen=True):
    name: _Name | None = None
    language: _Name | None = None


class Audio(Message, frozen=True):
    rate: Annotated[int, Meta(ge=8000, le=192_000)]
    width: Annotated[int, Meta(ge=1, le=4)]
    channels: Annotated[int, Meta(ge=1, le=16)]


class AudioStart(Audio, frozen=True):
    pass


class AudioChunk(Audio, frozen=True):
    pass


class AudioStop(Message, frozen=True):
    pass


class Voice(msgspec.Struct, frozen=True):
    name: _Name | None = None
    language: _Name | None = None
    speaker: _Name | None = None


class Synthesis(Message, frozen=True, kw_only=True):
    voice: Voice | None = None
    text_format: str | None = None


class Synthesize(Synthesis, frozen=True):
    text: str


class SynthesizeStart(Synthesis, frozen=True):
    pass


class SynthesizeChunk(Message, frozen=True):
    text: str


class SynthesizeStop(Message, frozen=True):
    pass


_MESSAGES: dict[str, type[Message]] = {
    "describe": Describe,
    "ping": Ping,
    "transcribe": Transcribe,
    "audio-start": AudioStart,
    "audio-chunk": AudioChunk,
    "audio-stop": AudioStop,
    "synthesize": Synthesize,
    "synthesize-start": SynthesizeStart,
    "synthesize-chunk": SynthesizeChunk,
    "synthesize-stop": SynthesizeStop,
}
_TYPES = {kind: name for name, kind in _MESSAGES.items()}
_HEADER = msgspec.json.Decoder(Header)
_DATA = msgspec.json.Decoder(dict[str, Any] | None)


def parse_header(line: bytes) -> Header:
    with _refusing("the first line of an event"):
        return _HEADER.decode(line)


def parse_message(header: Header, data: bytes) -> Message:
    """The data behind the line ranks above that within it. The decoder refuses a lone surrogate, however spelled."""
    if not (kind := _MESSAGES.get(header.type)):
        return Unknown()
    with _refusing(f"the data of {header.type}"):
        fields = (_DATA.decode(header.data) or {}) | (_DATA.decode(data or b"null") or {})
        return msgspec.convert(fields, kind)


def out_of_turn(message: Message, expected: str) -> BadRequestError:
    return BadRequestError(f"expected {expected}, got {_TYPES[type(message)]}")


@contextmanager
def _refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise BadRequestError(f"{subject} is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequestError(f"cannot read {subject}: {error}") from None
