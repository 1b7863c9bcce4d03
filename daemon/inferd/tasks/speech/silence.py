"""Finds what cannot be speech. Given silence, a model invents words."""

import numpy as np

from inferd.graph import Array

_FRAME_SECONDS = 0.1
#: No frame of speech stays below this mean square, which is 70 dB under full scale.
_MIN_POWER = 1e-7
#: A voice stands out from noise in some of these bands, in hertz.
_BAND_EDGES = range(200, 4001, 200)
#: What lies this far below the strongest frequency may only have leaked from it.
_LEAKAGE = 1e-3
#: Syllables make the power swing by more than this factor, also in loud noise. Hiss and hum do not.
_MIN_SWING = 2
#: The loud part of a noise that sets in or stops swings by less than this.
_MAX_PLATEAU_SWING = 1.6
#: A shorter sound may be one steady vowel.
_MIN_STEADY_FRAMES = 8
#: So a steady sound is told from speech only if it has this length.
MIN_STEADY_SECONDS = (_MIN_STEADY_FRAMES + 2) * _FRAME_SECONDS


def is_silent(samples: Array, rate: int) -> bool:
    """Whether the sound is too short, too quiet or too steady to be speech."""
    frames = _frames(samples, rate)
    if not len(frames) or frames.var(axis=1).max() < _MIN_POWER:
        return True
    powers = _powers(frames)
    is_at_floor = powers < _MIN_SWING * powers.min()
    if is_at_floor.all():
        return len(powers) >= _MIN_STEADY_FRAMES
    # A noise may begin and end within a frame, so the first and the last loud one do not count.
    first, last = np.flatnonzero(~is_at_floor)[[0, -1]]
    plateau = powers[first + 1 : last]
    return len(plateau) >= _MIN_STEADY_FRAMES and bool(plateau.max() < _MAX_PLATEAU_SWING * plateau.min())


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
    """Each band counts in proportion to its own floor, so hiss, hum and rumble are all equally steady."""
    taper = np.sin(np.linspace(0, np.pi, frames.shape[1], dtype=np.float32))
    spectra = np.abs(np.fft.rfft(np.diff(frames, prepend=frames[:, :1]) * taper)) ** 2
    edges = np.round(np.multiply(_BAND_EDGES, _FRAME_SECONDS)).astype(int)
    bands = np.add.reduceat(spectra, edges[edges < spectra.shape[1]], axis=1)[:, :-1]
    bands += _LEAKAGE * spectra.mean(axis=0).max() + _MIN_POWER**2
    return np.asarray((bands / np.quantile(bands, 0.25, axis=0)).mean(axis=1))
