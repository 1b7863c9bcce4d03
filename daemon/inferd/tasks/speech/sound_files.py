"""Opens a client's sound with libsndfile, so that all of it is read.

That library stops at the length that a header states or suggests. It would drop, with no error, the rest of a WAV whose
recorder never finished its header, of an MP3 that was written to a pipe, and of MP3 or Ogg files that were joined.
"""

import io
import re
from collections.abc import Iterator
from itertools import pairwise

import soundfile

from inferd.errors import BadRequestError
from inferd.tasks.orders import Pcm

_MAX_PARTS = 1000
_PCM_SUBTYPES = {1: "PCM_S8", 2: "PCM_16", 3: "PCM_24", 4: "PCM_32"}
#: Each stream in an Ogg file begins with a page of this kind.
_FIRST_OGG_PAGE = re.compile(b"OggS\0\2")
#: A chunk of samples with a size of 0, and no further chunk behind it.
_UNFINISHED_WAV = re.compile(rb"(?s)\A(RIFF.{4}WAVE.{16,4096}?data)\0{4}(?!LIST|id3 )")
#: One of these in an MP3's first frame has its true length.
_MP3_LENGTH_TAG = re.compile(b"Xing|Info")
_MAX_MP3_FRAME_BYTES = 2881
#: No frame of an MP3 is so many times the size of another.
_MAX_MP3_SPREAD = 40
_ID3V1_BYTES = 128
#: A shorter rest behind the sound is taken for a tag.
_MAX_TAG_BYTES = 2**16


class SoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile would seek after each read, which disturbs an MP3 and fails in a FLAC that states no length."""

    def seekable(self) -> bool:
        return False


class _Overstated(io.BytesIO):
    """An MP3's length is estimated from its first frame and its size. This has the estimate lie past the real end."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        is_asking_size = (offset, whence) == (0, io.SEEK_END)
        return super().seek(len(self.getbuffer()) * _MAX_MP3_SPREAD if is_asking_size else offset, whence)


def open_parts(content: bytes, pcm: Pcm | None) -> Iterator[SoundFile]:
    """Each part must be read to its end before the next is asked for. Raises `BadRequestError`."""
    for number, part in enumerate(_parts(content, pcm)):
        if number == _MAX_PARTS:
            raise BadRequestError(f"the sound is more than {_MAX_PARTS} files, one behind the other")
        with part:
            yield part


def _parts(content: bytes, pcm: Pcm | None) -> Iterator[SoundFile]:
    if pcm:
        yield _open(io.BytesIO(content), pcm.rate, pcm.channels, _PCM_SUBTYPES[pcm.width], "LITTLE", "RAW")
    elif not content:
        raise BadRequestError("the file is empty")
    elif _FIRST_OGG_PAGE.match(content):
        starts = [page.start() for page in _FIRST_OGG_PAGE.finditer(content)]
        for start, stop in pairwise([*starts, len(content)]):
            yield _open(io.BytesIO(content[start:stop]))
    else:
        stream = io.BytesIO(_UNFINISHED_WAV.sub(b"\\1\xff\xff\xff\xff", content, 1))
        file = _open(stream)
        kind = file.format
        yield from _mp3_parts(content, stream, file) if kind == "MP3" else [file]
        if kind == "FLAC":
            _check_is_read(stream, content)


def _mp3_parts(content: bytes, stream: io.BytesIO, file: SoundFile) -> Iterator[SoundFile]:
    """`file` has just been opened on `stream`, which has `content`."""
    while _MP3_LENGTH_TAG.search(content, max(0, stream.tell() - 2 * _MAX_MP3_FRAME_BYTES), stream.tell()):
        yield file
        end = stream.tell()
        content = content[end + _ID3V1_BYTES * content.startswith(b"TAG", end) :]
        try:
            file = _open(stream := io.BytesIO(content))
        except BadRequestError:
            _check_is_read(io.BytesIO(), content)
            return
    file.close()
    yield _open(stream := _Overstated(content))
    _check_is_read(stream, content)


def _check_is_read(stream: io.BytesIO, content: bytes) -> None:
    if (rest := len(content) - stream.tell()) > _MAX_TAG_BYTES:
        raise BadRequestError(f"the sound is damaged: its last {rest} bytes cannot be read, as if files were joined")


def _open(stream: io.BytesIO, *form: object) -> SoundFile:
    try:
        return SoundFile(stream, "r", *form)
    except soundfile.SoundFileError:
        raise BadRequestError(
            "the sound is damaged, or is not WAV, FLAC, MP3 or Ogg; convert it, as with `ffmpeg -i FILE sound.flac`"
        ) from None
