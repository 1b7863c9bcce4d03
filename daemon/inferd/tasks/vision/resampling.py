"""Resizes a decoded picture straight into a model's input, with Pillow's antialiased bilinear filter.

`csrc/resample.c` does the work, without the GIL. It rounds once where Pillow rounds after each axis, so the two differ
by one level at the most.
"""

import ctypes
import importlib
import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from inferd.graph import Array
from inferd.tasks.vision.picture_memory import reserve_image

#: Left, top, right and bottom, in a picture's pixels.
Box = tuple[float, float, float, float]

#: Blocks of pixels are averaged first, for as long as that leaves the filter this much to reduce.
_REDUCING_GAP = 2
_FULL_WEIGHT = 2**16 - 1
#: A camera needs two filters for each model, and each takes some kilobytes.
_KEPT_FILTERS = 32

_ffi = importlib.import_module("inferd.tasks.vision.lib.declarations").ffi
_library = _ffi.dlopen(str(Path(__file__).with_name("lib") / "libresample.so"))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# Pillow would store a large picture in pieces, and it lends only one that is in one piece.
Image.core.set_use_block_allocator(1)  # type: ignore[attr-defined]


class _Filter(NamedTuple):
    """A `struct filter`, and the memory that it points to."""

    struct: Any
    starts: Any
    weights: Any


def resample(picture: Image.Image, box: Box, tables: Array, target: Array) -> None:
    """Fills `target` from that box of a picture in the mode RGB or L.

    The target has the axes row, column and channel, with any strides. `tables` has a row for each channel, with the
    target's value for each of the 256 levels.
    """
    rows, columns, channels = target.shape
    assert picture.mode == {1: "L", 3: "RGB"}[channels]
    assert (tables.shape, tables.dtype) == ((channels, 256), target.dtype)
    picture, (left, top, right, bottom) = _reduced(picture, box, columns, rows)
    across = _filter(picture.width, left, right, columns)
    down = _filter(picture.height, top, bottom, rows)

    _, loan = picture.__arrow_c_array__()  # The pixels stay for as long as this does.
    source = _source(loan, picture)
    values = _ffi.cast("char*", target.ctypes.data)
    table_bytes = _ffi.from_buffer(tables.view(np.uint8))
    destination = _ffi.new("struct target*", (values, *target.strides, channels, target.itemsize, table_bytes))
    scratch = np.empty(_library.scratch_bytes(source, across.struct), np.uint8)
    _library.resample(source, across.struct, down.struct, destination, _ffi.from_buffer(scratch))


def _reduced(picture: Image.Image, box: Box, columns: int, rows: int) -> tuple[Image.Image, Box]:
    """Averages blocks of a far larger picture, as Pillow's `reducing_gap` does. Also gives the box in the result."""
    left, top, right, bottom = box
    scale_x = (right - left) / columns
    scale_y = (bottom - top) / rows
    factor_x = max(1, int(scale_x / _REDUCING_GAP))
    factor_y = max(1, int(scale_y / _REDUCING_GAP))
    if factor_x == factor_y == 1:
        return picture, box

    # The filter reaches half an output pixel past the box.
    x = max(0, int(left - scale_x / 2))
    y = max(0, int(top - scale_y / 2))
    end_x = min(picture.width, math.ceil(right + scale_x / 2))
    end_y = min(picture.height, math.ceil(bottom + scale_y / 2))
    reserve_image((math.ceil((end_x - x) / factor_x), math.ceil((end_y - y) / factor_y)), picture.mode)
    reduced = picture.reduce((factor_x, factor_y), (x, y, end_x, end_y))
    return reduced, ((left - x) / factor_x, (top - y) / factor_y, (right - x) / factor_x, (bottom - y) / factor_y)


@lru_cache(_KEPT_FILTERS)
def _filter(length: int, begin: float, end: float, outputs: int) -> _Filter:
    """Gives the triangles that make so many outputs of a span of an axis. They widen with the reduction."""
    begin, end = np.array([begin, end], np.float32).tolist()  # Pillow has its box in this precision.
    scale = (end - begin) / outputs
    radius = max(scale, 1)
    centres = begin + (np.arange(outputs) + 0.5) * scale - 0.5
    firsts = (np.floor(centres - radius) + 1).clip(0, length - 1)
    lasts = (np.ceil(centres + radius) - 1).clip(0, length - 1)
    taps = int((lasts - firsts).max()) + 1
    starts = np.minimum(firsts, length - taps).astype(np.int32)

    distances = abs(starts[:, None] + np.arange(taps) - centres[:, None])
    weights = np.maximum(1 - distances / radius, 0)
    weights = (weights / weights.sum(1, keepdims=True) * _FULL_WEIGHT).round().astype(np.uint16)
    buffers = _ffi.from_buffer("int32_t[]", starts), _ffi.from_buffer("uint16_t[]", weights)
    return _Filter(_ffi.new("struct filter*", (outputs, taps, *buffers)), *buffers)


def _source(loan: object, picture: Image.Image) -> Any:
    """Gives a `struct source`. To Arrow, a grey picture is an array of bytes, and any other a list of four each."""
    array = _ffi.cast("struct ArrowArray*", _pointer_in(loan, b"arrow_array"))
    samples, pixel_bytes = (array, 1) if picture.mode == "L" else (array.children[0], 4)
    assert (samples.offset, samples.length) == (0, picture.width * picture.height * pixel_bytes)
    return _ffi.new("struct source*", (samples.buffers[1], picture.width, pixel_bytes))
