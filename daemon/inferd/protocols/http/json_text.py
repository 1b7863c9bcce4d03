"""JSON as clients send it, parsed in bounded time."""

import json
import math
import re
from typing import Any

import msgspec
import numpy as np

from inferd.errors import BadRequestError

#: Both without the numbers of tensors, which are decoded in slices.
MAX_BYTES, MAX_DEPTH = 2**18, 64

_DATA = re.compile(rb'"data"\s{0,256}:\s{0,256}(?=\[)')
_AFTER_DATA = re.compile(rb'\s*(?:,\s*"|})')
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
#: A shorter array is left in its document.
_MIN_LIFTED = 512

Text = bytes | bytearray


def parse_json(text: Text) -> Any:
    _check_size(len(text))
    _check_depth(text)
    return parse_leniently(text)


def parse_leniently(text: Text) -> Any:
    """Also takes a byte-order mark, and the bare NaN and Infinity that Triton's clients write."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:
            return json.loads(text, parse_float=_finite)
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"the request is not valid JSON: {error}") from None


def lift_data(text: Text) -> tuple[Text, dict[str, memoryview]]:
    """Puts a string in the place of each long `data` array that holds no string or object. Returns those by string.

    What is left is within the limits.
    """
    if len(text) < _MIN_LIFTED and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return text, {}
    kept = []
    lifted = dict[str, memoryview]()
    size = 0
    done = 0
    searched = 0
    while match := _DATA.search(text, searched, done + MAX_BYTES - size):
        start = searched = match.end()
        if (end := _end_of_numbers(text, start)) - start >= _MIN_LIFTED:
            lifted[name := f"\0{len(lifted)}"] = memoryview(text)[start:end]
            kept += [text[done:start], msgspec.json.encode(name)]
            size = size + start - done
            done = end
            searched = end
    _check_size(size + len(text) - done)
    _check_depth(rest := b"".join([*kept, text[done:]]))
    return rest, lifted


def _end_of_numbers(text: Text, start: int) -> int:
    """Past the last bracket before the next key or the object's end. At most `start` if no array can end there."""
    quote = text.find(b'"', start)
    brace = text.find(b"}", start, len(text) if quote < 0 else quote)
    stop = quote if brace < 0 else brace
    end = text.rfind(b"]", start, max(stop, 0)) + 1
    return end if end and _AFTER_DATA.match(text, end, end + MAX_BYTES) else start


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadRequestError(f"apart from the numbers of its tensors, the request's JSON is over {MAX_BYTES} bytes")


def _check_depth(text: Text) -> None:
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH:
        folded = np.frombuffer(_STRING.sub(b"", text), np.uint8) | 0x20  # a bracket becomes a brace
        if np.cumsum((folded == ord("{")).astype(np.int32) - (folded == ord("}"))).max(initial=0) > MAX_DEPTH:
            raise BadRequestError(f"the request's JSON is nested more than {MAX_DEPTH} deep")


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(f"{number:.40} is out of range")
    return value
