"""Finds what cannot be speech. Given silence, a model invents words."""

import numpy as np

from inferd.graph import Array

_FRAME_SECONDS = 0.1
#: No frame of speech stays below this mean square, which is 70 dB under full scale.
_MIN_POWER = 1e-7
#: Syllables make the power swing by more than this factor, also in loud noise. Hiss and hum do not.
_MIN_SWING = 2
#: A shorter sound may be one steady vowel.
_MIN_FRAMES_TO_SWING = 8


def is_silent(samples: Array, rate: int) -> bool:
    """Whether the sound is too short, too quiet or too steady to be speech."""
    frames = _frames(samples, rate)
    if not len(frames) or frames.var(axis=1).max() < _MIN_POWER:
        return True
    powers = _powers(frames)
    return len(powers) >= _MIN_FRAMES_TO_SWING and bool(powers.max() < _MIN_SWING * powers.min())


def quietest_place(samples: Array, rate: int) -> int:
    """Gives the middle of the quietest fifth of a second in the sound's second half, where a cut is least harmful."""
    half = len(samples) // 2
    frames = _frames(samples[half:], rate)
    pairs = np.convolve(_powers(frames), [1, 1], "valid")
    return half + (int(pairs.argmin()) + 1) * int(frames.shape[1])


def _frames(samples: Array, rate: int) -> Array:
    length = round(rate * _FRAME_SECONDS)
    return samples[: len(samples) // length * length].reshape(-1, length)


def _powers(frames: Array) -> Array:
    """Differences leave out an offset and a rumble, whose power wanders."""
    return np.asarray(np.diff(frames).var(axis=1))
