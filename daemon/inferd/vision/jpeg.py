"""Tells a whole JPEG that lacks only its end marker, as some cameras send it, from one that was cut off.

Adding the marker would not do, since libjpeg then paints whatever is missing grey.
"""

import hashlib
import io
import re

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from inferd.errors import BadRequestError

_PROGRESSIVE_FRAME = b"\xff\xc2"
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
#: Each scan of a progressive JPEG costs a pass over the whole picture, and takes only a few bytes. Encoders write 10.
_MAX_SCANS = 100
#: libjpeg reads up to 64 bits ahead. These are all ones, which is no code, so they cannot stand in for lost data.
_READ_AHEAD = b"\xff\x00" * 8
#: This changes the pixels if the last scan reads it, also if the scan was cut off just before a restart marker.
_NOISE = b"".join(bytes([*range(255), 0xFF, marker]) for marker in range(0xD0, 0xD8)) + bytes(range(255))
_COEFFICIENTS = 64


def checked(picture: JpegImageFile, content: bytes) -> JpegImageFile:
    """Takes a picture that is not decoded yet. Gives one that decodes only if its data is whole."""
    is_progressive = picture.info.get("progressive")
    if is_progressive and content.count(_START_OF_SCAN) > _MAX_SCANS:
        raise BadRequestError(f"the JPEG has more than {_MAX_SCANS} scans")

    if content.rfind(_END_OF_IMAGE) < content.rfind(_START_OF_SCAN) and picture.format == "JPEG":
        content = content.removesuffix(b"\xff")
        if not is_progressive:
            # Pillow stops after the last row, and fails if the data ends before that.
            content += _READ_AHEAD
        elif _has_all_scans(content, picture.layers) and _last_scan_is_whole(content):
            content += _END_OF_IMAGE
        picture = JpegImageFile(io.BytesIO(content))
    picture.decodermaxblock += len(content)  # libjpeg is slower near the end of each block.
    return picture


def _has_all_scans(content: bytes, components: int) -> bool:
    """Tells whether the scans' headers promise the last bit of every coefficient of every component."""
    frame = content[content.rfind(_PROGRESSIVE_FRAME) :]
    finished = 0
    for scan in re.finditer(re.escape(_START_OF_SCAN) + b"..(.)", frame, re.DOTALL):
        count = scan[1][0]
        parameters = frame[scan.end() + 2 * count :][:3]
        if len(parameters) == 3:
            first, last, bit_positions = parameters
            finished += count * (last - first + 1) if bit_positions % 16 == 0 else 0
    return finished == components * _COEFFICIENTS


def _last_scan_is_whole(content: bytes) -> bool:
    """A progressive JPEG gives no row before its end marker, so this tries whether bytes before that are read."""
    try:
        return _digest(content + _END_OF_IMAGE) == _digest(content + _NOISE + _END_OF_IMAGE)
    except OSError:
        return False


def _digest(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as picture:
        return hashlib.sha256(picture.tobytes()).digest()
