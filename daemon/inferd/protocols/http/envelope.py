"""The first step in decoding an inference request, which needs no model: its JSON, with Triton's extensions."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from inferd.errors import BadRequestError
from inferd.pacing import Bytes
from inferd.protocols.http.body import Body, Room
from inferd.protocols.http.json_text import Text, parse_json, split_off_data
from inferd.scheduling.requests import RequestOptions
from inferd.server.validation import MAX_SEQUENCE_ID_LENGTH, sequence_request

JSON_LENGTH = "Inference-Header-Content-Length"

#: JSON up to this size is parsed in one go, with the numbers of its tensors.
_MAX_PARSED_WHOLE = 2**15
_LONGEST_TIMEOUT = 10**15
_SURROGATE = re.compile("[\ud800-\udfff]")


class TensorParameters(msgspec.Struct):
    """Triton's parameters of an input or an output."""

    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: Annotated[int, Meta(ge=0)] = 0
    shared_memory_region: str | None = None
    shared_memory_byte_size: Annotated[int, Meta(ge=0)] | None = None
    shared_memory_offset: Annotated[int, Meta(ge=0)] = 0


class NamedTensor(msgspec.Struct, kw_only=True):
    """An output that is asked for, and the base of an input."""

    name: str
    parameters: TensorParameters | None = None


class InputTensor(NamedTensor):
    """An input, as the client declares it."""

    datatype: str
    shape: tuple[int, ...]
    #: It is the parsed value, or in a long request a `memoryview` of the array's text.
    data: Any = None


class RequestParameters(msgspec.Struct):
    """Triton's parameters of a request."""

    binary_data_output: bool = False
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=MAX_SEQUENCE_ID_LENGTH)] = 0
    sequence_start: bool | None = None
    sequence_end: bool = False
    priority: Annotated[int, Meta(ge=0)] = 0
    #: It is in microseconds.
    timeout: Annotated[int, Meta(ge=0)] = 0


class RequestBody(msgspec.Struct):
    """The JSON of a request."""

    inputs: list[InputTensor] = field(default_factory=list)
    outputs: list[NamedTensor] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None


class Envelope(msgspec.Struct, frozen=True):
    """A request whose tensors are not decoded yet. Decoding leaves it as it is, so another version can take it."""

    #: It is None if the request has no JSON, and is only the bytes of one input.
    json: RequestBody | None
    #: These are the bytes after the JSON.
    binary: list[Bytes]
    options: RequestOptions = RequestOptions()


_NO_OPTIONS = RequestOptions()
_decode_strictly = msgspec.json.Decoder(RequestBody).decode


async def parse_envelope(chunks: list[Bytes], json_length: str | None, room: Room) -> Envelope:
    """`json_length` is the value of the header `JSON_LENGTH`. It may empty `chunks`. Raises `BadRequestError`."""
    binary: list[Bytes] = []
    if json_length is None and len(chunks) == 1 and len(chunks[0]) <= _MAX_PARSED_WHOLE:
        text: Text = bytes(chunks[0])
    else:
        body = Body(chunks)
        length = len(body) if json_length is None else _checked_length(json_length, len(body))
        if json_length and not length:
            return Envelope(None, chunks)
        if length > _MAX_PARSED_WHOLE:  # It is there twice: first as chunks, and then as a copy without its NaNs.
            await room.make_room(length)
        chunks.clear()
        text = await body.take_joined(length)
        binary = body.take(len(body))
    arrays: dict[int, memoryview] = {}
    if len(text) > _MAX_PARSED_WHOLE:
        length = len(text)
        text, arrays = await split_off_data(text)
        room.shrink(length)
    try:
        request = _decode_strictly(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        request = _typed(parse_json(text))
    for number, array in arrays.items():
        request.inputs[number].data = array
    return Envelope(request, binary, _options(request.parameters))


def _checked_length(header: str, body_size: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and (length := int(header)) <= body_size):
        raise BadRequestError(f"{JSON_LENGTH}: expected at most the body's {body_size} bytes, got {header!r:.40}")
    return length


def _typed(document: Any) -> RequestBody:
    try:
        body = msgspec.convert(document, RequestBody)
    except UnicodeEncodeError:
        raise BadRequestError("invalid request: a key is not valid Unicode") from None
    except msgspec.ValidationError as error:
        subject = "request"
        if place := re.search(r"`\$\.(input|output)s\[(\d+)\]", str(error)):
            tensor = document[f"{place[1]}s"][int(place[2])]
            subject = (
                f"{place[1]} {tensor['name']!r:.200}" if isinstance(tensor, dict) and "name" in tensor else subject
            )
        raise BadRequestError(f"invalid {subject}: {error}") from None
    if _SURROGATE.search(f"{body.id}{body.parameters and body.parameters.sequence_id}"):
        raise BadRequestError("the id is not valid Unicode")
    return body


def _options(parameters: RequestParameters | None) -> RequestOptions:
    if parameters is None:
        return _NO_OPTIONS
    sequence = sequence_request(parameters.sequence_id, bool(parameters.sequence_start), parameters.sequence_end)
    return RequestOptions(sequence, parameters.priority, min(parameters.timeout, _LONGEST_TIMEOUT) / 1e6)
