"""Sentences, timestamps and subtitles."""

import numpy as np
import pytest
from msgspec.structs import replace

from inferd.errors import BadRequestError
from inferd.protocols.http.openai.transcripts import encode_transcript
from inferd.tasks.orders import Pcm, Segment, Summary
from inferd.tasks.speech.recording import Recording
from inferd.tasks.speech.sentences import sentences
from inferd.tasks.speech.silence import is_silent
from inferd.tasks.speech.timestamps import rule_out_misplaced, stretches
from support.folders import FOLDERS, encoded
from support.models import load


@pytest.fixture(scope="module")
def spec():
    """Its words are 0 to 2, 3 ends the text, and the timestamps begin at 5."""
    whole = load(FOLDERS / "whisper/encoder_model.onnx").description.task
    return replace(whole, eos_id=3, no_timestamps_id=4, max_initial_timestamp=1)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("One, two. Three!  Four?", ["One, two.", "Three!", "Four?"]),
        ("It is 3.14, e.g. at 14:30 on example.org.", ["It is 3.14, e.g. at 14:30 on example.org."]),
        ('He said "go." She went', ['He said "go.', "She went"]),
        ("A title\r\n\r\nIts\r\ntext", ["A title", "Its text"]),
        ("好\N{FULLWIDTH COMMA}的。wifi", ["好, 的.", "wifi"]),
        ("Wait \N{EM DASH} what?! Go!!!", ["Wait; what?", "Go!"]),
        ("é", ["e\N{COMBINING ACUTE ACCENT}"]),
        (" \n\n ", []),
    ],
)
def test_sentences(text, wanted):
    assert [*filter(None, sentences(text, str))] == wanted


def test_a_long_sentence_is_cut_and_loses_no_word():
    parts = list(sentences(text := "several words, " * 40 + "word " * 400, str))
    assert max(map(len, parts)) < 450
    assert " ".join(parts).split() == text.split()


def test_numbers_are_cut_by_their_phonemes():
    parts = list(sentences("7 " * 120, lambda clause: clause.replace("7", "seventeen")))
    assert max(map(len, parts)) <= 300
    assert " ".join(parts).split() == ["seventeen"] * 120


def test_clauses_with_nothing_to_say_give_control_back():
    spelled = []
    next(sentences("-. " * 1000, lambda clause: spelled.append(clause) or ""))
    assert len(spelled) == 1


def noise(colour, seconds=30):
    """A `colour` of 0 gives hiss, and one of 1 a rumble."""
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=seconds * 16000))
    samples = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1).clip(20 * seconds) ** colour)
    return (samples / samples.std() / 20).astype(np.float32)


@pytest.mark.parametrize("colour", [0, 0.5, 1])
def test_a_voice_is_found_in_noise_as_loud_as_itself(colour):
    times = np.arange(3 * 16000) / 16000
    vowel = sum(np.sin(2 * np.pi * 120 * harmonic * times) / harmonic for harmonic in range(1, 25))
    voice = vowel * np.maximum(np.sin(2 * np.pi * 2 * times), 0)
    assert not is_silent(noise(colour, 3) + voice / voice.std() / 20, 16000)
    assert is_silent(noise(colour), 16000)
    assert is_silent(noise(colour) * (np.arange(480_000) > 99_999), 16000)


@pytest.mark.parametrize("hertz", [49.7, 60.3, 441.3])
def test_a_hum_is_silence(hertz):
    assert is_silent(0.3 + np.sin(2 * np.pi * hertz * np.arange(160_000) / 16000) / 4, 16000)


@pytest.mark.parametrize(
    ("tokens", "allowed"),
    [
        ([], [5, 6]),
        ([6], [0, 1, 2, 3]),
        ([6, 0], [0, 1, 2, 3, 7, 8]),
        ([5, 0, 7], [3, 7, 8]),
        ([5, 0, 7, 7], [0, 1, 2, 3]),
    ],
)
def test_timestamps_come_in_pairs_and_in_order(spec, tokens, allowed):
    logits = np.array([5.0] * 5 + [0.0] * 4)
    rule_out_misplaced(spec, logits, tokens)
    assert np.flatnonzero(np.isfinite(logits)).tolist() == allowed


def test_timestamps_win_by_their_sum(spec):
    logits = np.array([0.5] * 5 + [0.0] * 4)
    rule_out_misplaced(spec, logits, [5, 0])
    assert np.flatnonzero(np.isfinite(logits)).tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        ([5, 0, 55], [(0, 1, [0])]),
        ([5, 0, 55, 105, 1, 2], [(0, 1, [0]), (2, None, [1, 2])]),
        ([5, 0, 55, 55], [(0, 1, [0]), (1, None, [])]),
        ([55], []),
    ],
)
def test_stretches(spec, tokens, wanted):
    assert stretches(spec, tokens) == wanted


def test_a_subtitle_s_text_stays_text():
    segment = Segment(3661.0015, 3662, " a\n\n2 --> <b>&", [], 0, 0, 0, 0)
    assert encode_transcript("srt", [segment], Summary()).endswith(b" --> 01:01:02,000\na 2 - -> <b>&\n\n")
    assert encode_transcript("vtt", [segment], Summary()).endswith(b"\na 2 --&gt; &lt;b&gt;&amp;\n\n")


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_recording_read_in_windows_is_whole(is_bare):
    wave = np.sin(np.arange(44_100 * 5) * 2 * np.pi * 440 / 44_100) / 2
    content = encoded(np.stack([wave * 1.5, wave / 2], axis=1), 44_100)
    pcm = Pcm(44_100, 2, 2) if is_bare else None
    recording = Recording(np.frombuffer(content[44 * is_bare :], np.uint8), pcm, 16000)
    parts = []
    while len(window := recording.peek(9000)):
        parts.append(window[:7000])
        recording.skip(len(parts[-1]))
    wanted = np.sin(np.arange(80_000) * 2 * np.pi * 440 / 16000) / 2
    np.testing.assert_allclose(np.concatenate(parts)[99:-99], wanted[99:-99], atol=1e-3)


def seconds_of(content):
    recording = Recording(np.frombuffer(content, np.uint8), None, 16000)
    while len(window := recording.peek(50_000)):
        recording.skip(len(window))
    return recording.seconds


#: Its first frames are its largest, so a length that is estimated from them is too short.
FADING = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 48_000), np.zeros(112_000)])


def without_first_frame(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]


@pytest.mark.parametrize(
    ("kind", "saved", "seconds"),
    [
        ("WAV", lambda wav: wav[:4] + b"$\0\0\0" + wav[8:40] + bytes(4) + wav[44:], 10),
        ("MP3", without_first_frame, 10),
        ("MP3", lambda mp3: mp3 + b"TAG".ljust(128) + mp3 + without_first_frame(mp3), 30),
        ("MP3", lambda mp3: mp3 + b"APETAGEX".ljust(999), 10),
        ("OGG", lambda ogg: ogg + encoded(FADING, 8000, "OGG", "OPUS"), 30),
    ],
    ids=["unfinished wav", "piped mp3", "joined mp3", "tagged mp3", "chained ogg"],
)
def test_a_file_whose_header_understates_it_is_read_to_its_end(kind, saved, seconds):
    assert seconds_of(saved(encoded(FADING, kind=kind))) == pytest.approx(seconds, abs=0.2)


def test_a_rest_that_cannot_be_read_is_not_dropped_in_silence():
    flac = encoded(FADING, kind="FLAC")
    for content in (flac * 2, encoded(FADING, kind="MP3") + b"x" * 99_000):
        with pytest.raises(BadRequestError, match="bytes cannot be read"):
            seconds_of(content)
