"""Tensors on the wire: their datatypes, and their elements as JSON or as bytes."""

import json
import math
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array, ElementType
from inferd.graph.enums import ELEMENT_TYPES, EnumTable

DATATYPES = EnumTable(
    "datatype", {kind: kind.name.replace("BFLOAT", "BF").replace("FLOAT", "FP") for kind in ELEMENT_TYPES}
)


def parse_json(text: bytes | memoryview) -> object:
    """Also takes a byte-order mark, and the bare NaN and Infinity that Triton's clients write."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        try:
            return json.loads(bytes(text), parse_float=_finite)
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"the request is not valid JSON: {error}") from None


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(f"{number:.40} is out of range")
    return value


def from_json(name: str, data: object, dtype: ElementType, shape: Sequence[int]) -> Array:
    """`data` is flat, or nested as the shape is. A value that the type cannot hold is refused, never wrapped."""
    flat = _flatten(name, data, shape)
    if len(flat) != math.prod(shape):
        raise BadRequestError(f"input '{name}': shape {list(shape)} has {math.prod(shape)} elements, got {len(flat)}")
    allowed = {bool} if dtype is ElementType.BOOL else {int, float} if dtype.is_float else {int}
    if not set(map(type, flat)) <= allowed:
        wrong = next(value for value in flat if type(value) not in allowed)
        shown = "a nested value" if isinstance(wrong, list | dict) else json.dumps(wrong)
        raise BadRequestError(f"input '{name}': expected {DATATYPES.encode(dtype)} values, got {shown:.40}")
    if (wrong := _out_of_range(flat, dtype)) is not None:
        raise BadRequestError(f"input '{name}': {wrong!s:.40} does not fit {DATATYPES.encode(dtype)}")
    return np.array(flat, np.float64 if dtype.is_float else dtype.numpy).astype(dtype.numpy).reshape(shape)


def _out_of_range(values: list[Any], dtype: ElementType) -> object:
    """A value that the type cannot hold, or None."""
    if dtype.is_integer:
        low, high = dtype.limits
        return next(
            (value for value in (min(values, default=0), max(values, default=0)) if not low <= value <= high), None
        )
    if dtype.is_float:
        largest = max(filter(math.inf.__gt__, map(abs, values)), default=0)
        with np.errstate(over="ignore"):
            if largest > sys.float_info.max or np.isinf(np.float64(largest).astype(dtype.numpy)):
                return next(value for value in values if abs(value) == largest)
    return None


def _flatten(name: str, data: object, shape: Sequence[int]) -> list[Any]:
    rows: list[Any] = data if isinstance(data, list) else [data]
    if not (rows and isinstance(rows[0], list)):
        return rows
    rows = [rows]
    for size in shape:
        if any(type(row) is not list or len(row) != size for row in rows):
            raise BadRequestError(f"input '{name}': its data is nested, and not in the shape {list(shape)}")
        rows = list(chain.from_iterable(rows))
    return rows


def from_bytes(name: str, data: memoryview, dtype: ElementType, shape: Sequence[int]) -> Array:
    if len(data) != (size := math.prod(shape) * dtype.size):
        raise BadRequestError(
            f"input '{name}': {DATATYPES.encode(dtype)}{list(shape)} has {size} bytes, got {len(data)}"
        )
    array = np.frombuffer(data, dtype.numpy).reshape(shape)
    if dtype is ElementType.BOOL and array.view(np.uint8).max(initial=0) > 1:
        raise BadRequestError(f"input '{name}': a BOOL byte must be 0 or 1, got {array.view(np.uint8).max()}")
    return array


def to_json(array: Array) -> object:
    """Flat. NaN and infinities are written bare, as Triton writes them; strict JSON would have to lose them."""
    values = array.ravel().tolist()
    return values if np.isfinite(array).all() else msgspec.Raw(json.dumps(values, separators=(",", ":")))
