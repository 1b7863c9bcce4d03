"""From a picture's file to a model's input. Pillow and NumPy do the work without the GIL."""

import io
import math
import warnings
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from inferd.errors import BadRequestError, HttpError
from inferd.graph import Array
from inferd.vision.recipe import Intake

_FORMATS = [
    kind.format for kind in (JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile, WebPImagePlugin.WebPImageFile)
]
_TURN = Image.Transpose
#: By EXIF orientation. From 5 on, width and height change places.
_TURNS = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
#: What YOLO is trained with.
_LETTERBOX_GREY = 114
#: Each scan of a progressive JPEG costs a pass over the whole picture, and takes only a few bytes. Encoders write 10.
_MOST_SCANS = 100
#: Of one side of a stretched JPEG, where that spares decoding four times the pixels.
_MOST_ENLARGEMENT = 9 / 8

Image.MAX_IMAGE_PIXELS = None  # the limit is ours
warnings.filterwarnings("ignore", module="PIL")  # of damaged EXIF, with which a client could fill the log


class Framing(NamedTuple):
    """Where the upright picture lies in the model's input."""

    width: int
    height: int
    #: In the input's pixels: left, top, right and bottom. A cropped picture reaches past the input.
    place: tuple[float, float, float, float]


def to_input(content: bytes, intake: Intake, most_pixels: int) -> tuple[Array, Framing]:
    """Raises `BadRequestError`, or `HttpError` for too many pixels."""
    picture, turn = _opened(content, most_pixels)
    is_sideways = turn in (_TURN.TRANSPOSE, _TURN.ROTATE_270, _TURN.TRANSVERSE, _TURN.ROTATE_90)
    width, height = picture.size[::-1] if is_sideways else picture.size
    left, top, right, bottom = place = _place(width, height, intake)
    shown = min(round(right - left), intake.width), min(round(bottom - top), intake.height)
    needed, stored_size = (math.ceil(right - left), math.ceil(bottom - top)), shown
    if is_sideways:
        needed, stored_size = needed[::-1], shown[::-1]
    mode = "RGB" if intake.channels == 3 else "L"
    drafted = picture.draft(mode, _least_decoded(picture.size, needed))  # a JPEG may shrink by 2, 4 or 8
    _, _, across, down = drafted[1] if drafted else (0, 0, *picture.size)
    kept = (intake.width / max(right - left, intake.width), intake.height / max(bottom - top, intake.height))
    margins = [
        size * (1 - share) / 2 for size, share in zip((across, down), kept[::-1] if is_sideways else kept, strict=True)
    ]
    box = (margins[0], margins[1], across - margins[0], down - margins[1])
    small = _loaded(picture, mode).resize(stored_size, Image.Resampling.BILINEAR, box, reducing_gap=2)
    small = small if turn is None else small.transpose(turn)
    if shown != (intake.width, intake.height):
        canvas = Image.new(mode, (intake.width, intake.height), (_LETTERBOX_GREY,) * intake.channels)
        canvas.paste(small, (round(left), round(top)))
        small = canvas
    return _normalized(small, intake), Framing(width, height, place)


def upright(content: bytes, most_pixels: int) -> Image.Image:
    picture, turn = _opened(content, most_pixels)
    whole = _loaded(picture, "RGB")
    return whole if turn is None else whole.transpose(turn)


def _least_decoded(stored: tuple[int, int], needed: tuple[int, int]) -> tuple[int, int]:
    """As many pixels as are needed, in the stored proportions."""
    across, down = stored[0] / needed[0], stored[1] / needed[1]
    reduction = min(math.sqrt(across * down), min(across, down) * _MOST_ENLARGEMENT)
    return max(1, int(stored[0] / reduction)), max(1, int(stored[1] / reduction))


def _opened(content: bytes, most_pixels: int) -> tuple[Image.Image, Image.Transpose | None]:
    """Not yet decoded, unless it is a PNG, whose EXIF may follow its pixels."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Exception:
        raise BadRequestError(
            f"expected a JPEG, PNG or WebP picture, got {len(content)} bytes that begin {content[:12]!r}"
        ) from None
    if picture.width * picture.height > most_pixels:
        size = f"{picture.width} by {picture.height}"
        raise HttpError(413, f"the picture is {size}, which is over {most_pixels} pixels (server.max_image_pixels)")
    if picture.info.get("progressive") and content.count(b"\xff\xda") > _MOST_SCANS:
        raise BadRequestError(f"the JPEG has more than {_MOST_SCANS} scans")
    if picture.format == "PNG":
        _load(picture)
    picture.decodermaxblock += len(content)  # libjpeg is slower near the end of each block
    try:
        return picture, _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer would show it as it is stored, too
        return picture, None


def _load(picture: Image.Image) -> None:
    try:
        picture.load()
    except MemoryError:
        raise
    except Exception as error:
        raise BadRequestError(f"the {picture.format} picture is damaged: {error}") from None


def _loaded(picture: Image.Image, mode: str) -> Image.Image:
    """What is transparent is shown on white."""
    _load(picture)
    if picture.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def _place(width: int, height: int, intake: Intake) -> tuple[float, float, float, float]:
    scales = intake.width / width, intake.height / height
    if intake.resize == "crop":
        left, top = (intake.width - width * max(scales)) / 2, (intake.height - height * max(scales)) / 2
        return left, top, intake.width - left, intake.height - top
    if intake.resize == "stretch":
        return 0, 0, intake.width, intake.height
    across, down = (max(1, round(size * min(scales))) for size in (width, height))
    left, top = (intake.width - across) // 2, (intake.height - down) // 2
    return left, top, left + across, top + down


def _normalized(picture: Image.Image, intake: Intake) -> Array:
    dtype, size = intake.port.dtype, (intake.height, intake.width)
    result = np.empty((1, intake.channels, *size) if intake.is_planar else (1, *size, intake.channels), dtype.numpy)
    planes, bands = result[0] if intake.is_planar else np.moveaxis(result[0], 2, 0), picture.split()
    for plane, band, gain, offset in zip(
        planes, bands[::-1] if intake.is_bgr else bands, intake.gains, intake.offsets, strict=True
    ):
        table = np.arange(256) * gain + offset
        table = (np.clip(table.round(), *dtype.limits) if dtype.is_integer else table).astype(dtype.numpy)
        if dtype.size == 1:
            plane[...] = np.asarray(band.point(table.view(np.uint8).tolist())).view(dtype.numpy)
        elif dtype.numpy == np.float32:  # quicker than the table
            np.multiply(np.asarray(band), np.float32(gain), out=plane)
            if offset:
                plane += np.float32(offset)
        else:
            plane[...] = table[np.asarray(band)]
    return result
