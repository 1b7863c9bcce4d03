"""Whisper's input: the logarithm of a mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inferd.graph import Array
from inferd.modelfiles.task_specs import WhisperSpec

_TOP_HERTZ = 8000
_MIN_POWER = 1e-10
#: Values are kept within so many powers of ten of the largest.
_RANGE = 8
_FRAMES_AT_ONCE = 256
#: Slaney's mel scale is linear up to this frequency, and logarithmic above.
_KNEE_HERTZ = 1000
_KNEE_MELS = 15
_MELS_PER_LOG = 27 / np.log(6.4)


class LogMel:
    """Gives the features of one window. A shorter sound counts as followed by silence."""

    def __init__(self, spec: WhisperSpec) -> None:
        self._spec = spec
        self._taper = np.hanning(spec.fft_size + 1)[:-1]
        self._filters = _mel_filters(spec).astype(np.float32)

    def __call__(self, samples: Array) -> Array:
        spec = self._spec
        half = spec.fft_size // 2
        padded = np.pad(np.pad(samples, (0, spec.window_samples - len(samples))), half, "reflect")
        frames = sliding_window_view(padded, spec.fft_size)[:: spec.hop][:-1]
        powers = np.zeros((spec.mel_bins, len(frames)), np.float32)
        with_sound = min((len(samples) + half) // spec.hop + 1, len(frames))
        for start in range(0, with_sound, _FRAMES_AT_ONCE):
            part = slice(start, min(start + _FRAMES_AT_ONCE, with_sound))
            spectra = np.fft.rfft(frames[part] * self._taper)
            powers[:, part] = self._filters @ (spectra.real**2 + spectra.imag**2).astype(np.float32).T
        logs = np.log10(np.maximum(powers, _MIN_POWER))
        return np.asarray((np.maximum(logs, logs.max() - _RANGE) + 4) / 4)[None]


def _mel_filters(spec: WhisperSpec) -> Array:
    """Gives triangles of equal area, whose corners are evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(_TOP_HERTZ / _KNEE_HERTZ), spec.mel_bins + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
    bins = np.fft.rfftfreq(spec.fft_size, 1 / spec.sample_rate)
    triangles = np.array([np.interp(bins, each, [0, 1, 0]) for each in sliding_window_view(corners, 3)])
    return np.asarray(triangles * 2 / (corners[2:] - corners[:-2])[:, None])
