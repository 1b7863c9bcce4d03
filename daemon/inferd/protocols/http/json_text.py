"""JSON as clients send it, parsed in bounded time and memory."""

import json
import math
from codecs import BOM_UTF8
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from inferd.errors import BadRequestError
from inferd.pacing import Bytes, Pace, in_slices

#: This limit leaves out the `data` of inputs, which is decoded in slices.
MAX_BYTES = 2**18
_MAX_DEPTH = 64
#: An input takes over 32 bytes to declare, so no more than this fit into `MAX_BYTES`.
_MAX_INPUTS = MAX_BYTES // 32
_TOO_LONG = f"apart from the numbers of its tensors, the request's JSON is over {MAX_BYTES} bytes"
_TOO_DEEP = f"the request's JSON is nested more than {_MAX_DEPTH} deep"

Text = bytes | bytearray


class _Input(msgspec.Struct):
    """An input, of which only the place of its data is wanted."""

    data: msgspec.Raw = msgspec.Raw()


class _Request(msgspec.Struct):
    """A request, of which msgspec checks the syntax and builds nothing else."""

    inputs: list[_Input] = []


_find_data = msgspec.json.Decoder(_Request).decode


def parse_json(text: Text) -> Any:
    """Unlike msgspec, it takes a byte-order mark, and the bare NaN and Infinity that Triton's clients write."""
    if len(text) > MAX_BYTES:
        raise BadRequestError(_TOO_LONG)
    try:
        document = json.loads(text, parse_float=_finite)
    except RecursionError:
        raise BadRequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise BadRequestError(f"the request is not valid JSON: {error}") from None
    level = [document]
    for _ in range(_MAX_DEPTH + 1):
        members = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not members:
            return document
        level = [*chain.from_iterable(members)]
    raise BadRequestError(_TOO_DEEP)


async def split_off_data(text: Text) -> tuple[Text, dict[int, memoryview]]:
    """Returns a request with its inputs' `data` arrays emptied, and the text of those by the number of the input."""
    whole = memoryview(text)[len(BOM_UTF8) if text.startswith(BOM_UTF8) else 0 :]
    await _check_object_count(text)
    try:
        try:
            spans = _spans_of_data(whole)
        except msgspec.DecodeError:
            spans = _spans_of_data(await _without_constants(whole))
    except RecursionError:
        raise BadRequestError(_TOO_DEEP) from None
    except msgspec.DecodeError as error:
        if len(text) <= MAX_BYTES:
            return text, {}  # `parse_json` can take all of it, and says better what is wrong.
        subject = "invalid request" if isinstance(error, msgspec.ValidationError) else "the request is not valid JSON"
        raise BadRequestError(f"{subject}: {error}") from None
    rest = []
    done = 0
    for span in spans.values():
        rest.append(whole[done : span.start + 1])
        done = span.stop - 1
    rest.append(whole[done:])
    if sum(map(len, rest)) > MAX_BYTES:
        raise BadRequestError(_TOO_LONG)
    return b"".join(rest), {number: whole[span] for number, span in spans.items()}


async def _check_object_count(text: Text) -> None:
    """msgspec builds something for each input, so a text with millions of them must not reach it."""
    pace = Pace()
    count = 0
    for part in in_slices([text]):
        count += int(np.count_nonzero(np.frombuffer(part, np.uint8) == ord("{")))
        if count > MAX_BYTES:
            raise BadRequestError(_TOO_LONG)
        await pace.keep()


def _spans_of_data(text: Bytes) -> dict[int, slice]:
    """A `Raw` is a view into the text, so its address gives its place."""
    origin = np.frombuffer(text, np.uint8).ctypes.data
    if len(inputs := _find_data(text).inputs) > _MAX_INPUTS:
        raise BadRequestError(_TOO_LONG)
    spans = {}
    for number, tensor in enumerate(inputs):
        if (view := memoryview(tensor.data))[:1].tobytes() == b"[":
            start = np.frombuffer(view, np.uint8).ctypes.data - origin
            spans[number] = slice(start, start + len(view))
    return spans


async def _without_constants(text: Bytes) -> bytearray:
    """Returns a copy that msgspec can read: each NaN and Infinity has become a number of the same length."""
    copy = bytearray()
    overlap = len("Infinity") - 1
    pace = Pace()
    for part in in_slices([text]):
        copy[-overlap:] = (copy[-overlap:] + part).replace(b"NaN", b"0.0").replace(b"Infinity", b"0.000000")
        await pace.keep()
    return copy


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(f"{number:.40} is out of range")
    return value
