"""Whisper's input: the logarithm of a mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from inferd.graph import Array
from inferd.modelfiles.task_specs import WhisperSpec
from inferd.tasks.speech.recording import Recording
from inferd.tasks.steps import Steps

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
    """Gives the features of one window, as Whisper's makers do for a short sound and for a long one."""

    def __init__(self, spec: WhisperSpec) -> None:
        self._spec = spec
        self._margin = spec.fft_size // 2
        self._taper = np.hanning(spec.fft_size + 1)[:-1]
        self._filters = _mel_filters(spec).astype(np.float32)

    def of_short(self, samples: Array) -> Array:
        """The sound counts as followed by silence."""
        padded = np.pad(samples, (0, self._spec.window_samples - len(samples)))
        logs = self._logs(np.pad(padded, self._margin, "reflect"))
        return _scaled(logs, float(logs.max()))

    def peak_of_long(self, recording: Recording) -> Steps[float]:
        """Reads all of the sound for the level that `of_long` needs, and rewinds it."""
        peak = -np.inf
        while length := len(recording.peek(self._spec.window_samples)):
            peak = max(peak, self._next_logs(recording).max(initial=-np.inf))
            recording.skip(length)
            yield None
        recording.rewind()
        return float(peak)

    def of_long(self, recording: Recording, peak: float) -> Array:
        """Takes the recording's next window. Past the sound's end, the features are 0."""
        features = _scaled(self._next_logs(recording), peak)
        lacking = self._spec.window_samples // self._spec.hop - features.shape[-1]
        return np.pad(features, [(0, 0), (0, 0), (0, lacking)])

    def _next_logs(self, recording: Recording) -> Array:
        return self._logs(recording.peek_with_margins(self._spec.window_samples, self._margin))

    def _logs(self, samples: Array) -> Array:
        """Takes samples with a margin on each side. Frames of nothing but zeros cost no transform."""
        spec = self._spec
        frames = sliding_window_view(samples, spec.fft_size)[:: spec.hop][:-1]
        powers = np.zeros((spec.mel_bins, len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            if samples[start * spec.hop :][: _FRAMES_AT_ONCE * spec.hop + spec.fft_size].any():
                part = slice(start, start + _FRAMES_AT_ONCE)
                spectra = np.fft.rfft(frames[part] * self._taper)
                powers[:, part] = self._filters @ (spectra.real**2 + spectra.imag**2).astype(np.float32).T
        return np.asarray(np.log10(np.maximum(powers, _MIN_POWER)))


def _scaled(logs: Array, peak: float) -> Array:
    return np.asarray((np.maximum(logs, peak - _RANGE) + 4) / 4)[None]


def _mel_filters(spec: WhisperSpec) -> Array:
    """Gives triangles of equal area, whose corners are evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(_TOP_HERTZ / _KNEE_HERTZ), spec.mel_bins + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
    bins = np.fft.rfftfreq(spec.fft_size, 1 / spec.sample_rate)
    triangles = np.array([np.interp(bins, each, [0, 1, 0]) for each in sliding_window_view(corners, 3)])
    return np.asarray(triangles * 2 / (corners[2:] - corners[:-2])[:, None])
