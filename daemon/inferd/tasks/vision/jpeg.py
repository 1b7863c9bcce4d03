"""Tells a whole JPEG, which may lack its end marker, from one that was cut off, which may have been given one.

libjpeg paints whatever is missing before an end marker grey, and Pillow does not pass on its warning.
"""

import hashlib
import io
import re
from dataclasses import dataclass

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from inferd.allowance import reserve_memory
from inferd.errors import BadRequestError
from inferd.tasks.vision.picture_memory import note_coefficients, reserve_decoding

#: Restart markers are left out, since they are part of a scan's data.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_HUFFMAN_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
#: Each scan of a progressive JPEG costs a pass over the whole picture, and takes only a few bytes. Encoders write 10.
_MAX_SCANS = 100
_MAX_SEGMENTS_AMONG_SCANS = 10 * _MAX_SCANS
#: libjpeg reads up to 64 bits ahead. These are all ones, which is no code, and passes for two lost blocks at most.
_READ_AHEAD = b"\xff\x00" * 8
#: This changes the pixels if the last scan reads it, also if the scan was cut off just before a restart marker.
#: It begins with ones, since libjpeg fills a scan that is too short with zeros.
_FALLING_BYTES = bytes(reversed(range(255)))
_NOISE = b"".join(_FALLING_BYTES + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)) + _FALLING_BYTES
#: So many of the zeros that pad a file may be the last bytes of its data.
_MAX_FINAL_ZEROS = 2
_COEFFICIENTS = 64
_COPIES_OF_FILE = 3
_STRIP_ROWS = 8


@dataclass(frozen=True)
class _Structure:
    """What the markers of a file's first picture say."""

    is_huffman_coded: bool
    scan_headers: list[bytes]
    #: The data of the last scan ends here.
    data_end: int
    has_end_marker: bool


def checked(picture: JpegImageFile, content: bytes) -> JpegImageFile:
    """Takes a picture that is not decoded yet. Raises `BadRequestError`, or gives one that fails if rows are missing.

    A whole file with its end marker is decoded only once. So a cut that is followed by that marker goes unnoticed if it
    takes only the last two blocks, or only a part of the last of several scans.
    """
    structure = _structure(content)
    headers = structure.scan_headers
    if not structure.is_huffman_coded or not headers:  # Arithmetic coding may leave out its last bytes.
        note_coefficients(picture)
        return picture

    reserve_memory(_COPIES_OF_FILE * len(content))
    data = content[: structure.data_end].rstrip(b"\xff")
    is_one_pass = not picture.info.get("progressive") and headers[0][:1] == bytes([picture.layers])
    has_all_scans = is_one_pass or _finished_coefficients(headers) == picture.layers * _COEFFICIENTS
    if structure.has_end_marker:
        # An encoder may leave out the finest scans.
        is_whole = has_all_scans or _last_scan_is_whole(data)
    else:
        is_whole = has_all_scans and _is_whole_without_padding(data)
    if not is_whole:
        raise BadRequestError("the JPEG picture is damaged: it ends before its last pixels")

    # With no end marker, Pillow stops after the last row, and fails if the data ends before that.
    data += _READ_AHEAD if is_one_pass else _END_OF_IMAGE
    picture = JpegImageFile(io.BytesIO(data))
    if not is_one_pass:
        note_coefficients(picture)
    picture.decodermaxblock += len(data)  # libjpeg is slower near the end of each block.
    return picture


def _structure(content: bytes) -> _Structure:
    """Follows the segments' lengths, so that neither a thumbnail nor what follows the picture is looked at."""
    is_huffman_coded = False
    headers: list[bytes] = []
    segments_among_scans = 0
    data_end = 0
    found = _MARKER.search(content, len(_START_OF_IMAGE))
    while found and not (headers and found[0] in (_START_OF_IMAGE, _END_OF_IMAGE)):
        marker = found[0]
        start = found.end()
        end = start + int.from_bytes(content[start : start + 2], "big")
        found = _MARKER.search(content, end)
        is_huffman_coded |= marker in _HUFFMAN_FRAMES
        if marker == _START_OF_SCAN:
            headers.append(content[start + 2 : end])
            data_end = found.start() if found else len(content)
        segments_among_scans += bool(headers)
        if len(headers) > _MAX_SCANS or segments_among_scans > _MAX_SEGMENTS_AMONG_SCANS:
            raise BadRequestError(f"the JPEG has more than {_MAX_SCANS} scans, or tables for more")
    return _Structure(is_huffman_coded, headers, data_end, found is not None and found[0] == _END_OF_IMAGE)


def _finished_coefficients(scan_headers: list[bytes]) -> int:
    """Counts the coefficients, of all components, whose last bit a scan promises."""
    finished = 0
    for header in scan_headers:
        if header and len(header) == 2 * header[0] + 4:
            first, last, bit_positions = header[-3:]
            finished += header[0] * (last - first + 1) if bit_positions % 16 == 0 else 0
    return finished


def _is_whole_without_padding(data: bytes) -> bool:
    """Zeros are valid codes, so a long run of them counts as data only if the scan needs exactly that many."""
    unpadded = data[: len(data.rstrip(b"\0")) + _MAX_FINAL_ZEROS]
    if _last_scan_is_whole(unpadded):
        return True
    return len(unpadded) < len(data) and _last_scan_is_whole(data) and not _last_scan_is_whole(data[:-1])


def _last_scan_is_whole(data: bytes) -> bool:
    """Tries whether bytes after the data are read, at the cost of decoding it twice."""
    try:
        return _digest(data + _END_OF_IMAGE) == _digest(data + _NOISE + _END_OF_IMAGE)
    except OSError:
        return False


def _digest(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as picture:
        note_coefficients(picture)
        reserve_decoding(picture)
        digest = hashlib.sha256()
        for top in range(0, picture.height, _STRIP_ROWS):
            digest.update(picture.crop((0, top, picture.width, top + _STRIP_ROWS)).tobytes())
        return digest.digest()
