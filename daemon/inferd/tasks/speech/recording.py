"""A client's sound as one channel at a model's rate. It is decoded as it is needed, so its length costs no memory."""

from collections.abc import Iterator

import numpy as np
import soundfile
import soxr

from inferd.allowance import reserve_memory
from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.tasks.orders import Pcm
from inferd.tasks.speech.sound_files import open_parts

_MIN_RATE = 1000
_MAX_RATE = 768_000
#: A block has about so many samples, of all channels together.
_BLOCK_SAMPLES = 2**16
_MAX_MARGIN = 2**13


class Recording:
    """It is read from the front. Its methods raise `BadRequestError` for a file that cannot be decoded."""

    def __init__(self, content: Array | None, pcm: Pcm | None, rate: int) -> None:
        """It copies `content`."""
        reserve_memory(0 if content is None else content.nbytes)
        self._content = b"" if content is None else content.tobytes()
        self._pcm = pcm
        self.rate = rate
        self.rewind()

    def rewind(self) -> None:
        #: So many samples have been skipped.
        self.position = 0
        self._behind = self._ahead = np.empty(0, np.float32)
        self._blocks = (block for part in open_parts(self._content, self._pcm) for block in _blocks(part, self.rate))

    @property
    def seconds(self) -> float:
        """The time that has been skipped."""
        return self.position / self.rate

    def peek(self, count: int) -> Array:
        """Gives the next samples, which are fewer only at the end."""
        parts = [self._ahead]
        lacking = count - len(self._ahead)
        while lacking > 0 and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            lacking -= len(block)
        self._ahead = np.concatenate(parts)
        return self._ahead[:count]

    def peek_with_margins(self, count: int, margin: int) -> Array:
        """Also gives the samples on both sides of those. At its two ends, the sound is mirrored."""
        ahead = self.peek(count + margin)
        behind = self._behind[-margin:]
        lacking = margin - len(behind), min(count, len(ahead)) + margin - len(ahead)
        return np.pad(np.concatenate([behind, ahead]), lacking, "reflect")

    def skip(self, count: int) -> None:
        """These samples must have been peeked at."""
        self._behind = np.concatenate([self._behind, self._ahead[:count][-_MAX_MARGIN:]])[-_MAX_MARGIN:]
        self._ahead = self._ahead[count:]
        self.position += count


def _blocks(file: soundfile.SoundFile, rate: int) -> Iterator[Array]:
    if not _MIN_RATE <= file.samplerate <= _MAX_RATE:
        raise BadRequestError(f"the sound's rate is {file.samplerate} Hz, and must be {_MIN_RATE} to {_MAX_RATE}")
    resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
    frames = min(_BLOCK_SAMPLES // file.channels, file.samplerate)
    left = file.frames
    is_last = False
    while not is_last:
        try:
            # A read past the end would take in the start of the next part.
            block = file.read(min(frames, left), "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise BadRequestError(f"the sound is damaged: {error.error_string}") from None
        left -= len(block)
        is_last = not len(block)
        mono = np.clip(np.nan_to_num(block), -1, 1).mean(axis=1)
        yield resampler.resample_chunk(mono, is_last) if resampler else mono
