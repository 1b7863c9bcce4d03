"""From a picture's file to a model's input. Pillow and NumPy do the work without the GIL."""

import math

import numpy as np
from PIL import Image

from inferd.graph import Array, ElementType
from inferd.tasks.vision.boxes import Framing
from inferd.tasks.vision.picture_files import decoded, open_picture
from inferd.tasks.vision.picture_memory import reserve_image
from inferd.tasks.vision.preprocessing import Preprocessing

_SIDEWAYS = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
)
#: YOLO is trained with this grey around its pictures.
_LETTERBOX_GREY = 114
#: One side of a stretched JPEG may be enlarged this much, where that spares decoding four times the pixels.
_MAX_ENLARGEMENT = 9 / 8
#: The resized picture is turned, put on its canvas and split into its bands.
_COPIES_OF_INPUT = 3


def to_input(content: bytes, preprocessing: Preprocessing, max_pixels: int) -> tuple[Array, Framing]:
    """Raises `BadRequestError`, or `TooLargeError` for too many pixels."""
    picture, transpose = open_picture(content, max_pixels)
    is_sideways = transpose in _SIDEWAYS
    width, height = picture.size[::-1] if is_sideways else picture.size
    place = _place(width, height, preprocessing)
    left, top, right, bottom = place
    shown = min(round(right - left), preprocessing.width), min(round(bottom - top), preprocessing.height)
    needed = (math.ceil(right - left), math.ceil(bottom - top))
    # A crop keeps only this share of each side.
    kept = (
        preprocessing.width / max(right - left, preprocessing.width),
        preprocessing.height / max(bottom - top, preprocessing.height),
    )
    stored_size = shown
    if is_sideways:
        needed = needed[::-1]
        kept = kept[::-1]
        stored_size = shown[::-1]

    mode = "RGB" if preprocessing.channels == 3 else "L"
    drafted = picture.draft(mode, _min_decoded_size(picture.size, needed))  # A JPEG may shrink by 2, 4 or 8.
    _, _, across, down = drafted[1] if drafted else (0, 0, *picture.size)
    margin_x = across * (1 - kept[0]) / 2
    margin_y = down * (1 - kept[1]) / 2
    box = (margin_x, margin_y, across - margin_x, down - margin_y)
    whole = decoded(picture, mode)
    # Resizing makes a reduced copy of up to four times each side, and then one that has only its final width.
    reduced = min(whole.width, 4 * stored_size[0]), min(whole.height, 4 * stored_size[1])
    reserve_image((reduced[0] + stored_size[0], reduced[1]), mode)
    reserve_image((preprocessing.width, _COPIES_OF_INPUT * preprocessing.height), mode)
    small = whole.resize(stored_size, Image.Resampling.BILINEAR, box, reducing_gap=2)
    small = small if transpose is None else small.transpose(transpose)
    if shown != (preprocessing.width, preprocessing.height):
        canvas = Image.new(
            mode, (preprocessing.width, preprocessing.height), (_LETTERBOX_GREY,) * preprocessing.channels
        )
        canvas.paste(small, (round(left), round(top)))
        small = canvas
    return _normalized(small, preprocessing), Framing(width, height, place)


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


def _normalized(picture: Image.Image, preprocessing: Preprocessing) -> Array:
    dtype = preprocessing.port.dtype
    result = np.empty(preprocessing.shape, dtype.numpy)
    planes = result[0] if preprocessing.is_planar else np.moveaxis(result[0], 2, 0)
    if dtype is ElementType.UINT8 and set(preprocessing.gains) == {1} and not any(preprocessing.offsets):
        pixels = np.moveaxis(np.atleast_3d(np.asarray(picture)), 2, 0)
        planes[...] = pixels[::-1] if preprocessing.is_bgr else pixels
        return result
    bands = picture.split()[::-1] if preprocessing.is_bgr else picture.split()
    for plane, band, gain, offset in zip(planes, bands, preprocessing.gains, preprocessing.offsets, strict=True):
        table = np.arange(256) * gain + offset
        if dtype.is_integer:
            table = np.clip(table.round(), *dtype.limits)
        table = table.astype(dtype.numpy)
        if dtype.size == 1:
            plane[...] = np.asarray(band.point(table.view(np.uint8).tolist())).view(dtype.numpy)
        elif dtype.numpy == np.float32:  # Arithmetic is quicker than the table here.
            np.multiply(np.asarray(band), np.float32(gain), out=plane)
            if offset:
                plane += np.float32(offset)
        else:
            plane[...] = table[np.asarray(band)]
    return result
