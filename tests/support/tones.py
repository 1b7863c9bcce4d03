"""The sounds that the tiny speech models have learnt, and a reader of the sounds that the tiny voices make.

Only NumPy is imported, since the scripts in fixtures/folders_export use this in their own environments.
"""

from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """A sentence, which sounds as its notes repeated from `start` to `end`."""

    start: float
    end: float
    text: str
    notes: tuple[int, ...]


class Recording(NamedTuple):
    seconds: float
    language: str | None
    segments: tuple[Segment, ...]

    @property
    def text(self):
        return " ".join(segment.text for segment in self.segments)


NOTE_SECONDS = 0.25
# Every note is below 4 kHz, so that it survives a telephone's sample rate.
RECORDINGS = {
    "hello": Recording(2.0, "en", (Segment(0.0, 1.5, "Hello, world.", (300, 900)),)),
    "lights": Recording(3.0, "en", (Segment(0.5, 2.5, "Turn on the kitchen lights.", (420, 1700)),)),
    "two": Recording(
        4.0,
        "en",
        (Segment(0.0, 1.5, "The door is open.", (540, 2300)), Segment(2.0, 3.5, "Please close it.", (660, 3100))),
    ),
    "german": Recording(2.5, "de", (Segment(0.0, 2.0, "Schöne Grüße aus Köln.", (780, 1300)),)),
    "noise": Recording(2.0, None, ()),
    "long": Recording(
        70.0,
        "en",
        (
            Segment(0.0, 12.0, "The tide came in.", (200, 1500)),
            Segment(12.0, 26.0, "The boats rose.", (1080, 2700)),
            Segment(26.0, 40.0, "A bell rang twice.", (1950, 3500)),
            Segment(40.0, 50.0, "Nobody answered.", (360, 2500)),
            Segment(50.0, 69.0, "Then it was night.", (600, 2100)),
        ),
    ),
}
TRANSLATION = "Kind regards from Cologne."


def sound(name, rate=16000):
    """Gives a recording as mono float32 samples, with a peak of 0.5 unless it is the quiet noise."""
    recording = RECORDINGS[name]
    times = np.arange(round(recording.seconds * rate)) / rate
    if not recording.segments:
        return np.random.default_rng(0).normal(0, 0.003, len(times)).astype(np.float32)
    samples = np.zeros(len(times), np.float32)
    for segment in recording.segments:
        inside = (segment.start <= times) & (times < segment.end)
        count, elapsed = np.divmod(times[inside] - segment.start, NOTE_SECONDS)
        pitch = np.take(segment.notes, count.astype(int), mode="wrap")
        fade = np.minimum(1, np.minimum(elapsed, NOTE_SECONDS - elapsed) / 0.02)
        samples[inside] = 0.5 * fade * np.sin(2 * np.pi * pitch * elapsed)
    return samples


# A voice says each phoneme as one beep, whose pitch is LOWEST_PITCH + PITCH_STEP * (speaker * SYMBOLS + id).
PHONEME_SECONDS = 0.02
LOWEST_PITCH = 400
PITCH_STEP = 16
SYMBOLS = 200


def phoneme_ids(samples, rate):
    """Reads back the ids that a tiny voice was given, whatever the gain, the rate or the silences between."""
    return [code % SYMBOLS for code in _codes(samples, rate)]


def speakers(samples, rate):
    """Gives the set of speaker ids that are heard."""
    return {code // SYMBOLS for code in _codes(samples, rate)}


def _codes(samples, rate):
    samples = np.pad(np.asarray(samples, float).ravel(), rate // 100)
    # Dropping the negative frequencies leaves the analytic signal, whose magnitude is the envelope.
    analytic = np.fft.ifft(np.fft.rfft(samples), len(samples))
    envelope = np.abs(analytic)
    edges = np.flatnonzero(np.diff(envelope > 0.3 * envelope.max()))
    # A lossy codec can make the envelope cross the threshold twice, which leaves a sliver.
    beeps = [analytic[start:end] for start, end in edges.reshape(-1, 2) if end - start > rate // 1000]
    pitches = [np.angle(np.vdot(beep[:-1], beep[1:])) * rate / (2 * np.pi) for beep in beeps]
    return [round((pitch - LOWEST_PITCH) / PITCH_STEP) for pitch in pitches]
