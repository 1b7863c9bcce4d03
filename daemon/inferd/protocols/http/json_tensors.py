"""A tensor's elements as JSON. A value that its type cannot hold is refused, never wrapped."""

import json
import math
import re
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array, ElementType
from inferd.graph.enums import ELEMENT_TYPES
from inferd.graph.model import Port
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.pacing import Pace
from inferd.protocols.http.json_text import parse_json
from inferd.server.validation import DATATYPES, check_element_count

_SLICE_BYTES = 2**15
_SLICE_ELEMENTS = 2**12
#: These are the codes of `struct`, which checks every range, in its standard sizes.
_CODES = {kind: kind.numpy.char.replace("l", "q").replace("L", "Q") for kind in ELEMENT_TYPES}
_COMMA = re.compile(b",")
_SPACE = b" \t\r\n"
_BRACKETS_AS_SPACES = bytes.maketrans(b"[]", b"  ")
#: An array's outline is its brackets and commas.
_ALL_BUT_OUTLINE = bytes(byte for byte in range(256) if byte not in b"[],")
_LISTS: dict[ElementType, Any] = {
    kind: list[float] if kind.is_float else list[int] if kind.is_integer else list[bool] for kind in ELEMENT_TYPES
}


def from_values(port: Port, data: object, shape: tuple[int, ...]) -> ChunkedTensor:
    """`data` has been parsed. It is flat, or nested as the shape is."""
    flat = _flatten(port, data, shape)
    check_element_count(port, shape, len(flat))
    return ChunkedTensor(port.dtype, shape, [_checked(port, flat)])


async def from_text(port: Port, text: memoryview, shape: tuple[int, ...]) -> ChunkedTensor:
    """Decodes an array whose syntax `split_off_data` has checked. No list of all its elements is ever made."""
    buffers = []
    size = 0
    expected = math.prod(shape) * port.dtype.size
    outline = bytearray()
    pace = Pace()
    for part in _between_commas(text[1:-1]):
        if b"[" in part or b"]" in part:
            outline += part.translate(None, _ALL_BUT_OUTLINE)
            part = part.translate(_BRACKETS_AS_SPACES)
        else:
            outline += b"," * part.count(b",")
        outline += b","
        if 0 not in shape or part.strip(_SPACE + b","):
            decoded = _decoded(port, part)
            size += len(decoded)
            if size <= expected:  # Only that much is reserved, and the rest is decoded to be counted.
                buffers.append(decoded)
        await pace.keep()
    if (b"[" in outline or b"]" in outline or (0 in shape and len(outline) > 1)) and not _is_outline_of(shape, outline):
        raise _wrongly_nested(port, shape)
    check_element_count(port, shape, size // port.dtype.size)
    return ChunkedTensor(port.dtype, shape, buffers)


def to_text(array: Array) -> bytes:
    """Gives a flat array. NaN and infinities are bare, as Triton writes them."""
    values = array.ravel().tolist()
    if b"null" in (text := msgspec.json.encode(values)):
        return json.dumps(values, separators=(",", ":")).encode()
    return text


def to_text_in_slices(array: Array) -> Iterator[bytes]:
    """Yields the same text without its brackets."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _SLICE_ELEMENTS):
        text = to_text(flat[start : start + _SLICE_ELEMENTS])[1:-1]
        yield b"," + text if start else text


def _between_commas(text: memoryview) -> Iterator[bytes]:
    start = 0
    while len(text) - start > 2 * _SLICE_BYTES:
        if not (comma := _COMMA.search(text, start + _SLICE_BYTES, start + 2 * _SLICE_BYTES)):
            raise BadRequestError(f"an element of a tensor takes over {_SLICE_BYTES} bytes of JSON")
        yield text[start : comma.start()].tobytes()
        start = comma.end()
    yield text[start:].tobytes()


def _is_outline_of(shape: Sequence[int], outline: bytearray) -> bool:
    """The outline lacks the outermost brackets, and has a comma at its end."""
    item = b","
    for size in reversed(shape[1:]):
        if len(item) * size > len(outline):
            return False
        item = b"[" + (item * size)[:-1] + b"],"
    return bool(shape) and len(item) * shape[0] == len(outline) and item * shape[0] == outline


def _decoded(port: Port, elements: bytes) -> bytes:
    """The quick way takes only what is plainly right. The slow one has the last word, and says what is wrong."""
    text = b"[%b]" % elements
    dtype = port.dtype
    values: list[Any]
    try:
        values = msgspec.json.decode(text, type=_LISTS[dtype])
        pack = _packed
    except msgspec.DecodeError:
        values = parse_json(text)
        pack = _checked
    if not values:
        raise BadRequestError(f"input '{port.name}': its data lacks a value")
    return pack(port, values)


def _checked(port: Port, values: list[Any]) -> bytes:
    dtype = port.dtype
    allowed = {int, float} if dtype.is_float else {int} if dtype.is_integer else {bool}
    if not allowed.issuperset(map(type, values)):
        wrong = next(value for value in values if type(value) not in allowed)
        shown = "a nested value" if isinstance(wrong, list | dict) else json.dumps(wrong)
        raise BadRequestError(f"input '{port.name}': expected {DATATYPES.encode(dtype)} values, got {shown:.40}")
    return _packed(port, values)


def _packed(port: Port, values: list[Any]) -> bytes:
    try:
        if port.dtype is ElementType.BFLOAT16:
            return _as_bfloat16(values)
        return struct.pack(f"<{len(values)}{_CODES[port.dtype]}", *values)
    except (struct.error, OverflowError):
        if len(values) > 1:
            return b"".join([_packed(port, [value]) for value in values])
        raise BadRequestError(
            f"input '{port.name}': {values[0]!s:.40} does not fit {DATATYPES.encode(port.dtype)}"
        ) from None


def _as_bfloat16(values: list[Any]) -> bytes:
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(ElementType.BFLOAT16.numpy)
    if (np.isinf(narrow) != np.isinf(wide)).any():
        raise OverflowError
    return narrow.tobytes()


def _flatten(port: Port, data: object, shape: Sequence[int]) -> list[Any]:
    rows: list[Any] = data if isinstance(data, list) else [data]
    if not (rows and isinstance(rows[0], list)):
        return rows
    rows = [rows]
    for size in shape:
        if any(type(row) is not list or len(row) != size for row in rows):
            raise _wrongly_nested(port, shape)
        rows = list(chain.from_iterable(rows))
    return rows


def _wrongly_nested(port: Port, shape: Sequence[int]) -> BadRequestError:
    return BadRequestError(f"input '{port.name}': its data is nested, and not in the shape {list(shape)}")
