"""From a picture's file to a model's input. Decoding and resizing run without the GIL."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from inferd.graph import Array, ElementType
from inferd.tasks.vision.boxes import Framing
from inferd.tasks.vision.picture_files import decoded, open_picture
from inferd.tasks.vision.preprocessing import Preprocessing
from inferd.tasks.vision.resampling import resample

#: These undo each transpose: whether the axes change places, and then the steps along the stored rows and columns.
_AS_STORED = {
    None: (False, 1, 1),
    Image.Transpose.FLIP_LEFT_RIGHT: (False, 1, -1),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, -1, 1),
    Image.Transpose.ROTATE_180: (False, -1, -1),
    Image.Transpose.TRANSPOSE: (True, 1, 1),
    Image.Transpose.ROTATE_90: (True, 1, -1),
    Image.Transpose.ROTATE_270: (True, -1, 1),
    Image.Transpose.TRANSVERSE: (True, -1, -1),
}
#: YOLO is trained with this grey around its pictures.
_LETTERBOX_GREY = 114
#: One side of a stretched JPEG may be enlarged this much, where that spares decoding four times the pixels.
_MAX_ENLARGEMENT = 9 / 8
#: The tables of so many normalisations are kept. Each takes some kilobytes.
_KEPT_TABLES = 32


def to_input(content: bytes, preprocessing: Preprocessing, max_pixels: int) -> tuple[Array, Framing]:
    """Raises `BadRequestError`, or `TooLargeError` for too many pixels."""
    picture, transpose = open_picture(content, max_pixels)
    is_sideways, row_step, column_step = _AS_STORED[transpose]
    width, height = picture.size[::-1] if is_sideways else picture.size
    place = _place(width, height, preprocessing)
    left, top, right, bottom = place
    needed = (math.ceil(right - left), math.ceil(bottom - top))
    # A crop keeps only this share of each side.
    kept = (
        preprocessing.width / max(right - left, preprocessing.width),
        preprocessing.height / max(bottom - top, preprocessing.height),
    )
    if is_sideways:
        needed = needed[::-1]
        kept = kept[::-1]

    mode = "RGB" if preprocessing.channels == 3 else "L"
    drafted = picture.draft(mode, _min_decoded_size(picture.size, needed))  # A JPEG may shrink by 2, 4 or 8.
    _, _, across, down = drafted[1] if drafted else (0, 0, *picture.size)
    margin_x = across * (1 - kept[0]) / 2
    margin_y = down * (1 - kept[1]) / 2
    box = (margin_x, margin_y, across - margin_x, down - margin_y)
    whole = decoded(picture, mode)

    # The layout, the order of the colours and the rotation are only strides of the view that is written to.
    tensor = np.empty(preprocessing.shape, preprocessing.port.dtype.numpy)
    canvas = tensor[0].transpose(1, 2, 0) if preprocessing.is_planar else tensor[0]
    tables = _tables(preprocessing.port.dtype, preprocessing.gains, preprocessing.offsets)
    shown = _letterboxed(canvas, place, tables[:, _LETTERBOX_GREY]) if preprocessing.resize == "letterbox" else canvas
    stored = (shown.swapaxes(0, 1) if is_sideways else shown)[::row_step, ::column_step]
    if preprocessing.is_bgr:
        stored = stored[..., ::-1]
        tables = tables[::-1].copy()
    resample(whole, box, tables, stored)
    return tensor, Framing(width, height, place)


def upright(content: bytes, max_pixels: int) -> Image.Image:
    picture, transpose = open_picture(content, max_pixels)
    whole = decoded(picture, "RGB")
    return whole if transpose is None else whole.transpose(transpose)


def _min_decoded_size(stored: tuple[int, int], needed: tuple[int, int]) -> tuple[int, int]:
    """Gives a size with as many pixels as are needed, in the stored proportions."""
    across = stored[0] / needed[0]
    down = stored[1] / needed[1]
    reduction = min(math.sqrt(across * down), min(across, down) * _MAX_ENLARGEMENT)
    return max(1, int(stored[0] / reduction)), max(1, int(stored[1] / reduction))


def _place(width: int, height: int, preprocessing: Preprocessing) -> tuple[float, float, float, float]:
    """Gives the picture's left, top, right and bottom in the input's pixels."""
    scales = preprocessing.width / width, preprocessing.height / height
    if preprocessing.resize == "crop":
        left = (preprocessing.width - width * max(scales)) / 2
        top = (preprocessing.height - height * max(scales)) / 2
        return left, top, preprocessing.width - left, preprocessing.height - top
    if preprocessing.resize == "stretch":
        return 0, 0, preprocessing.width, preprocessing.height
    across, down = (max(1, round(size * min(scales))) for size in (width, height))
    left = (preprocessing.width - across) // 2
    top = (preprocessing.height - down) // 2
    return left, top, left + across, top + down


def _letterboxed(canvas: Array, place: tuple[float, float, float, float], grey: Array) -> Array:
    """Paints the bars around the picture's place, and gives a view of that place."""
    left, top, right, bottom = map(round, place)
    row = np.empty_like(canvas[0])  # NumPy copies whole rows far faster than it repeats a pixel.
    row[...] = grey
    canvas[:top] = row
    canvas[bottom:] = row
    canvas[top:bottom, :left] = row[:left]
    canvas[top:bottom, right:] = row[right:]
    return canvas[top:bottom, left:right]


@lru_cache(_KEPT_TABLES)
def _tables(dtype: ElementType, gains: tuple[float, ...], offsets: tuple[float, ...]) -> Array:
    """Gives a row for each of the model's channels, with its value for each level of a pixel."""
    tables: Array = np.outer(gains, np.arange(256.0)) + np.array(offsets)[:, None]
    if dtype.is_integer:
        tables = np.clip(tables.round(), *dtype.limits)
    return tables.astype(dtype.numpy)
