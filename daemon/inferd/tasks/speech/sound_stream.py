"""Encodes a sound that is sent while it is still being made."""

import io
import struct

import numpy as np
import soundfile
import soxr

from inferd.graph import Array
from inferd.tasks.orders import AudioFormat

#: Opus takes only a few rates, and so does MP3. Any other becomes the last of these.
_RATES = {"opus": (8000, 12_000, 16_000, 24_000), "mp3": (16_000, 22_050, 32_000, 44_100, 48_000, 24_000)}
#: With a constant bit rate, a player needs no header to tell an MP3's length.
_OPTIONS: dict[str, dict[str, object]] = {
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.6},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "flac": {"format": "FLAC"},
    "wav": {"format": "WAV"},
    "pcm": {"format": "RAW", "subtype": "PCM_16", "endian": "LITTLE"},
}
#: A WAV file has its two sizes at these offsets. Players take the largest for "until the end".
_WAV_SIZES = (4, 40)
_UNKNOWN_SIZE = struct.pack("<I", 2**32 - 1)


class _Tail(io.RawIOBase):
    """A file of which only the part that has not been taken yet is kept. What is written before that part is lost."""

    def __init__(self) -> None:
        self.taken = 0
        self._rest = bytearray()
        self._position = 0

    def take(self) -> bytearray:
        rest = self._rest
        self._rest = bytearray()
        self.taken += len(rest)
        return rest

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.taken + len(self._rest))[whence]
        return self._position

    def write(self, content: bytes) -> int:  # type: ignore[override]
        start = self._position - self.taken
        kept = content[max(0, -start) :]
        self._rest[max(0, start) : max(0, start) + len(kept)] = kept
        self._position += len(content)
        return len(content)


class SoundStream:
    """A file's header states its length only if none of it is taken before its end."""

    def __init__(self, kind: AudioFormat, source_rate: int, rate: int | None) -> None:
        """With no `rate`, the sound keeps its own if the format takes that."""
        rate = rate or source_rate
        if rate not in _RATES.get(kind, [rate]):
            rate = _RATES[kind][-1]
        self._kind = kind
        self._resampler = soxr.ResampleStream(source_rate, rate, 1) if rate != source_rate else None
        self._tail = _Tail()
        self._file = soundfile.SoundFile(self._tail, "w", rate, 1, **_OPTIONS[kind])

    def add(self, samples: Array, is_last: bool) -> None:
        """Takes float32."""
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, is_last)
        self._file.write(np.clip(samples, -1, 1))
        if is_last:
            self.close()

    def take(self) -> bytes:
        """Gives the bytes that are ready."""
        has_header = not self._tail.taken
        content = self._tail.take()
        for offset in _WAV_SIZES if self._kind == "wav" and has_header and not self._file.closed else ():
            content[offset : offset + len(_UNKNOWN_SIZE)] = _UNKNOWN_SIZE
        return bytes(content)

    def close(self) -> None:
        self._file.close()
