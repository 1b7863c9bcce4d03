"""Reserves the memory that Pillow and its decoders are about to take, of which they tell nobody."""

import struct

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from inferd.allowance import reserve_memory

#: Beside Pillow's image, a decoder takes up to so many bytes for each pixel. The others work row by row.
_DECODER_BYTES = {"WEBP": 14, "AVIF": 20, "GIF": 1}
#: libtiff takes so many for each pixel of one tile or strip.
_TIFF_DECODER_BYTES = 12
#: A JPEG with several scans keeps a coefficient of 16 bits for each sample, however much it is reduced.
_COEFFICIENT_BYTES = 2
_COEFFICIENTS = "inferd coefficients"
#: Pillow inflates each text in a PNG to this size at the most, and so many of them.
_PNG_TEXT_BYTES = 2**20
_MAX_PNG_TEXTS = 65
#: A GIF's first frame may have this many pixels, even if its header states fewer.
_GIF_FRAME_PIXELS = 2**22


def reserve_opening(content: bytes, max_pixels: int) -> int:
    """Gives the most pixels that Pillow may let a frame have, by its own rule, while it opens the file."""
    reserve_memory(len(content))  # Pillow keeps a copy of the metadata, which may be all that the file has.
    if content.startswith(b"\x89PNG"):
        reserve_memory(_PNG_TEXT_BYTES * min(content.count(b"zTXt") + content.count(b"iTXt"), _MAX_PNG_TEXTS))
    elif content.startswith(b"GIF8") and len(content) >= 10:
        # Opening it can fill a frame before its size is ours to check. Pillow refuses one of over twice the limit.
        width, height = struct.unpack_from("<HH", content, 6)
        max_pixels = min(max_pixels, max(width * height, _GIF_FRAME_PIXELS))
        reserve_memory(2 * max_pixels)
    return max_pixels


def reserve_decoding(picture: Image.Image) -> None:
    """Takes a picture that is not decoded yet."""
    width, height = picture.size
    if isinstance(picture, TiffImageFile):
        in_decoder = _tiff_decoder_bytes(picture)
    else:
        in_decoder = width * height * _DECODER_BYTES.get(picture.format or "", 0) + picture.info.get(_COEFFICIENTS, 0)
    reserve_memory(width * height * _pixel_bytes(picture.mode) + in_decoder)


def note_coefficients(picture: Image.Image) -> None:
    """Takes a JPEG with several scans, before it is reduced."""
    picture.info[_COEFFICIENTS] = picture.width * picture.height * len(picture.getbands()) * _COEFFICIENT_BYTES


def reserve_image(size: tuple[int, int], mode: str) -> None:
    reserve_memory(size[0] * size[1] * _pixel_bytes(mode))


def _tiff_decoder_bytes(picture: TiffImageFile) -> int:
    """A tile is decoded whole, however small the picture. A picture that is not upright is turned into a copy."""

    def number(tag: int, default: int) -> int:
        value = picture.tag_v2.get(tag)
        return value if isinstance(value, int) and value > 0 else default

    tags = ExifTags.Base
    width = number(tags.ImageWidth, picture.width)
    height = number(tags.ImageLength, picture.height)
    rows = number(tags.TileLength, min(number(tags.RowsPerStrip, height), height))
    block = number(tags.TileWidth, width) * rows * _TIFF_DECODER_BYTES if picture.use_load_libtiff else 0
    return block + (width * height * _pixel_bytes(picture.mode) if number(tags.Orientation, 1) > 1 else 0)


def _pixel_bytes(mode: str) -> int:
    if mode in ("1", "L", "P"):
        return 1
    return 2 if mode.startswith("I;16") else 4
