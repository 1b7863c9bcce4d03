"""Opens the still formats that cameras and phones save, within the limits on what a request may cost."""

import ctypes
import io
import logging
import warnings
from contextlib import suppress

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from inferd.allowance import reserve_memory
from inferd.errors import BadRequestError, TooLargeError
from inferd.tasks.vision import jpeg
from inferd.tasks.vision.picture_memory import reserve_decoding, reserve_image, reserve_opening

#: No other plugin sees a client's bytes. JPEG's opens MPO too, which is a JPEG with more pictures behind it.
_FORMATS = [
    kind.format
    for kind in (
        JpegImagePlugin.JpegImageFile,
        PngImagePlugin.PngImageFile,
        WebPImagePlugin.WebPImageFile,
        AvifImagePlugin.AvifImageFile,
        BmpImagePlugin.BmpImageFile,
        GifImagePlugin.GifImageFile,
        TiffImagePlugin.TiffImageFile,
    )
]
_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, BMP, GIF or TIFF"
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_WHITE_IS_ZERO = 0
_STRIP_PIXELS = 2**16
_DEEP_SAMPLE_BYTES = 2
#: This is the limit of JPEG too. Each row costs time and memory of its own, however narrow it is.
_MAX_SIDE = 2**16 - 1
#: These make a picture upright, by its EXIF orientation. From 5 on, width and height change places.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A client could fill the log with Pillow's remarks on damaged files.
warnings.filterwarnings("ignore", module="PIL")
logging.getLogger("PIL").setLevel(logging.CRITICAL)
# So it could with libtiff's, which go straight to standard error, and for which Pillow has no switch.
with suppress(OSError, AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)  # type: ignore[attr-defined]
# The other cores are for models.
AvifImagePlugin.DEFAULT_MAX_THREADS = 1


def open_picture(content: bytes, max_pixels: int) -> tuple[Image.Image, Image.Transpose | None]:
    """Gives the file's first picture, and the transpose that makes it upright. Most formats are not decoded yet.

    Raises `BadRequestError`, or `TooLargeError` for too many pixels.
    """
    picture = _identified(content, max_pixels)
    _check_size("the picture", *picture.size, max_pixels)
    if isinstance(picture, JpegImagePlugin.JpegImageFile):
        picture = jpeg.checked(picture, content)
    elif isinstance(picture, TiffImagePlugin.TiffImageFile):
        _check_tiff(picture, max_pixels)
        return picture, None  # Pillow turns a TIFF as it decodes it.
    elif isinstance(picture, PngImagePlugin.PngImageFile):
        _load(picture)  # Its EXIF may follow its pixels.
    try:
        return picture, _TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # A viewer would show it as it is stored, too.
        return picture, None


def decoded(picture: Image.Image, mode: str) -> Image.Image:
    """Gives the pixels in that mode. What is transparent is shown on white."""
    _load(picture)
    if picture.mode.startswith("I"):  # A conversion would clip deep grey instead of scaling it.
        picture = _with_8_bits(picture)
    if picture.mode == "LAB":  # Pillow has no direct way from this to grey.
        picture = _converted(picture, "RGB")
    if picture.has_transparency_data:
        return _on_white(picture, mode)
    return picture if picture.mode == mode else _converted(picture, mode)


def _converted(picture: Image.Image, mode: str) -> Image.Image:
    reserve_image(picture.size, mode)
    return picture.convert(mode)


def _on_white(picture: Image.Image, mode: str) -> Image.Image:
    """Works in strips, since each of the steps would otherwise take as much memory as the whole picture."""
    width, height = picture.size
    rows = max(1, _STRIP_PIXELS // width)
    reserve_image(picture.size, mode)
    result = Image.new(mode, picture.size, None)
    for top in range(0, height, rows):
        strip = picture.crop((0, top, width, min(top + rows, height))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert(mode), (0, top))
    return result


def _with_8_bits(picture: Image.Image) -> Image.Image:
    """Takes deep grey, whose samples Pillow gives as they are stored."""
    reserve_memory(2 * picture.width * picture.height * _DEEP_SAMPLE_BYTES)  # Pillow joins its bytes from pieces.
    samples = np.asarray(picture)
    tags = picture.getexif() if isinstance(picture, TiffImagePlugin.TiffImageFile) else Image.Exif()
    grey = (samples >> (4 if tags.get(ExifTags.Base.BitsPerSample) == 12 else 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in picture.info:
        grey[samples == picture.info["transparency"]] = 255
    return Image.fromarray(grey)


def _identified(content: bytes, max_pixels: int) -> Image.Image:
    Image.MAX_IMAGE_PIXELS = reserve_opening(content, max_pixels)
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        if max_pixels > Image.MAX_IMAGE_PIXELS:
            raise TooLargeError("the GIF's first frame is far larger than its header says") from None
        raise TooLargeError(f"the picture is over {max_pixels} pixels (server.max_image_pixels)") from None
    except Exception:
        if content[4:8] == b"ftyp" and any(brand in content[8:64] for brand in _HEIC_BRANDS):
            raise BadRequestError("the picture is HEIC, which is not read: save it as JPEG") from None
        raise BadRequestError(
            f"expected a {_FORMAT_NAMES} picture, got {len(content)} bytes that begin {content[:12]!r}"
        ) from None


def _check_size(what: str, width: int, height: int, max_pixels: int) -> None:
    if max(width, height) > _MAX_SIDE:
        raise TooLargeError(f"{what} is {width} by {height} pixels, and a side may have {_MAX_SIDE}")
    if width * height > max_pixels:
        limit = f"{max_pixels} pixels (server.max_image_pixels)"
        raise TooLargeError(f"{what} is {width} by {height}, which is over {limit}")


def _check_tiff(picture: TiffImagePlugin.TiffImageFile, max_pixels: int) -> None:
    tags = picture.tag_v2
    names = ExifTags.Base
    tile = tags.get(names.TileWidth), tags.get(names.TileLength)
    if isinstance(tile[0], int) and isinstance(tile[1], int):  # A tile is decoded whole, however small the picture.
        _check_size("a tile of the picture", tile[0], tile[1], max_pixels)
    if names.DNGVersion in tags or tags.get(names.NewSubfileType) == 1:
        raise BadRequestError("the TIFF begins with a preview, as a camera's raw file does: save it as JPEG")
    if picture.mode in ("I", "F"):
        raise BadRequestError(
            "the TIFF has signed or 32-bit samples, whose range is not known: save it with 8 or 16 bits"
        )


def _load(picture: Image.Image) -> None:
    if getattr(picture, "tile", None) or picture.format == "WEBP":  # It has not been decoded yet.
        reserve_decoding(picture)
    try:
        picture.load()
    except MemoryError:
        raise
    except Exception as error:
        raise BadRequestError(f"the {picture.format} picture is damaged: {error}") from None
