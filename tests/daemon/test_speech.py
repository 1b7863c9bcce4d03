"""Transcription and speech, through OpenAI's own client."""

import io
import json
import unicodedata
import wave
from itertools import pairwise

import numpy as np
import openai
import pytest
import soundfile

from support import tones
from support.daemon import serving
from support.folders import FOLDERS, client_of, copy_folders, edit_json, encoded, form_of, needs_espeak, recorded

WHISPER = recorded("whisper")
SHORT = ["hello", "lights", "two", "german"]
LIGHTS = tones.RECORDINGS["lights"].text
THREE_SENTENCES = recorded("voice")["cases"][2]
NOISE = np.random.default_rng(0).normal(0, 0.05, 80_000).astype(np.float32)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("speech")) / "models"
    copy_folders(models, "whisper", "moonshine", "voice", "voices", pair="whisper", german="whisper", mute="voice")
    (models / "pair/decoder_model_merged.onnx").unlink()
    edit_json(models / "mute/en_US-tiny-low.onnx.json", espeak={"voice": "xq"})
    with serving(models, scratch, "models.german.speech.language=de", "log.level=verbose") as running:
        yield running


@pytest.fixture(scope="module")
def client(daemon):
    return client_of(daemon)


def transcribe(client, sound, model="whisper", **options):
    content = encoded(tones.sound(sound)) if isinstance(sound, str) else sound
    return client.audio.transcriptions.create(model=model, file=content, **options)


def speak(client, text, model="voice", **options):
    return client.audio.speech.create(model=model, input=text, **{"voice": "alloy", **options}).content


def samples_of(content):
    """It reads in blocks, since a streamed file states no length."""

    class Stream(soundfile.SoundFile):
        def seekable(self):
            return False

    with Stream(io.BytesIO(content)) as file:
        return file.read(10**6), file.samplerate


def said(client, text, model="voice"):
    return tones.phoneme_ids(*samples_of(speak(client, text, model, response_format="wav")))


def ids_of(case):
    return [each for sentence in case["sentences"] for each in sentence["ids"]]


@pytest.mark.parametrize("model", ["whisper", "pair"])
@pytest.mark.parametrize("name", [*SHORT, "long"])
def test_whisper_gives_transformers_tokens_times_and_language(client, model, name):
    maker = WHISPER[name]
    reply = transcribe(client, name, model, response_format="verbose_json")
    words = [[token for token in each["ids"] if token < 336] for each in maker["segments"]]
    assert [segment.tokens for segment in reply.segments] == words
    assert [(each.start, each.end) for each in reply.segments] == [each[:2] for each in tones.RECORDINGS[name].segments]
    assert (reply.language, reply.duration) == (maker["language"], tones.RECORDINGS[name].seconds)
    assert transcribe(client, name, model).text == reply.text == tones.RECORDINGS[name].text


@pytest.mark.parametrize("name", SHORT)
def test_moonshine_gives_transformers_tokens(client, name):
    maker = recorded("moonshine")[name]
    (segment,) = transcribe(client, name, "moonshine", response_format="verbose_json").segments
    assert (segment.tokens, segment.text.strip()) == (maker["ids"][:-1], tones.RECORDINGS[name].text)


def test_moonshine_cuts_a_long_sound_at_its_pauses(client):
    pause = np.zeros(16000 * 6, np.float32)
    sound = np.concatenate([tones.sound("hello"), pause] * 6)
    segments = transcribe(client, encoded(sound), "moonshine", response_format="verbose_json").segments
    assert len(segments) == 6
    assert all(each.start <= 8 * number and 8 * number + 1.5 <= each.end for number, each in enumerate(segments))


def test_a_language_a_prompt_and_a_translation(client):
    assert (
        transcribe(client, "german", language="en-US").text == WHISPER["german_told_english"]["plain"]["text"].strip()
    )
    assert transcribe(client, "hello", "german", response_format="verbose_json").language == "de"
    assert transcribe(client, "lights", prompt=WHISPER["lights_prompted"]["prompt"]).text == LIGHTS
    translation = client.audio.translations.create(model="whisper", file=encoded(tones.sound("german")))
    assert translation.text == tones.TRANSLATION


def test_text_and_subtitles(client):
    assert transcribe(client, "two", response_format="text") == "The door is open. Please close it.\n"
    assert transcribe(client, "two", response_format="srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nThe door is open.\n\n2\n00:00:02,000 --> 00:00:03,500\nPlease close it.\n\n"
    )
    assert transcribe(client, "german", response_format="vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\nSchöne Grüße aus Köln.\n\n"
    )


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "ULAW", 8000, 1),
        ("WAV", "FLOAT", 192_000, 2),
        ("WAVEX", "PCM_24", 48_000, 6),
        ("FLAC", "PCM_16", 11_025, 1),
        ("MP3", None, 44_100, 2),
        ("OGG", "VORBIS", 22_050, 2),
        ("OGG", "OPUS", 48_000, 1),
    ],
)
def test_any_format_rate_and_channels(client, kind, subtype, rate, channels):
    sound = np.tile(tones.sound("lights", rate)[:, None], channels)
    assert transcribe(client, encoded(sound, rate, kind, subtype)).text == LIGHTS


@pytest.mark.parametrize("model", ["whisper", "moonshine"])
@pytest.mark.parametrize(
    "sound",
    [
        np.zeros(16000),
        NOISE,
        np.sin(np.arange(80_000) / 51) / 9,
        np.full(9000, 0.3),
        NOISE[:100],
        NOISE * np.nan,
        np.pad(NOISE, 16_400),
    ],
    ids=["zeros", "hiss", "hum", "offset", "click", "nan", "passing hiss"],
)
def test_silence_gives_no_text(client, model, sound):
    assert transcribe(client, encoded(sound, subtype="FLOAT"), model).text == ""


def test_whisper_s_own_verdict_of_no_speech_counts(client):
    swelling = tones.sound("noise") * np.linspace(0.5, 1, 32_000, dtype=np.float32)
    assert transcribe(client, encoded(swelling)).text == ""


def test_an_hour_with_one_sentence_at_its_end(client):
    sound = np.concatenate([np.zeros(8000 * 3600, np.float32), tones.sound("lights", 8000)])
    content = encoded(sound, 8000, "FLAC")
    assert transcribe(client, content, response_format="srt") == f"1\n01:00:00,500 --> 01:00:02,500\n{LIGHTS}\n\n"


def test_a_wav_with_no_samples_or_with_its_end_cut_off(client):
    whole = encoded(np.concatenate([tones.sound("lights"), np.zeros(16000)]))
    assert transcribe(client, whole[:44]).text == ""
    assert transcribe(client, whole[:-32_001]).text == LIGHTS


def damaged_flac():
    content = encoded(tones.sound("long"), kind="FLAC")
    return content[:9000] + bytes(5000) + content[14_000:]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "the file is empty"),
        (b"RIFF", {}, "is not WAV, FLAC, MP3 or Ogg"),
        (b"\x1aE\xdf\xa3 webm" * 99, {}, "is not WAV, FLAC, MP3 or Ogg"),
        (damaged_flac(), {}, "the sound is damaged"),
        (encoded(NOISE[:50], 1), {}, "rate is 1 Hz"),
        ("hello", {"language": "fr"}, "expected one of de, en"),
        ("hello", {"model": "moonshine", "language": "de"}, "expected one of en,"),
        ("hello", {"model": "moonshine", "prompt": "a"}, "takes no prompt"),
        ("hello", {"timestamp_granularities": ["word"]}, "timestamp_granularities.*is not implemented"),
        ("hello", {"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities.*is not implemented"),
        ("hello", {"stream": True}, "stream.*is not implemented"),
        ("hello", {"temperature": 7}, "temperature"),
        ("hello", {"model": "voice"}, "is for speech"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_transcription_is_refused(client, content, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(client, content, **options)


def test_a_request_that_is_no_form_or_has_no_file(daemon):
    path = "/v1/audio/transcriptions"
    assert "expected a form" in daemon.request("POST", path, b"RIFF").error[1]["message"]
    body, headers = form_of(b"RIFF", model="whisper")
    refusal = daemon.request("POST", path, body.replace(b'name="file"', b'name="prompt"'), headers).error[1]
    assert "one field called file" in refusal["message"]


@needs_espeak
@pytest.mark.parametrize("model", ["voice", "voices"])
def test_a_voice_gets_piper_s_ids(client, model):
    """Releases of espeak-ng differ in some vowels, so only the marks and pads of the longer texts must be equal."""
    (file,) = (FOLDERS / model).glob("*.json")
    table = json.loads(file.read_text())["phoneme_id_map"]
    marks = {table[mark][0] for mark in "^$ .,:;!?"}
    first, *others = recorded(model)["cases"]
    assert said(client, first["text"], model) == ids_of(first)
    for case in others:
        ids = said(client, case["text"], model)
        assert [each for each in ids if each in marks] == [each for each in ids_of(case) if each in marks]
        assert all((one == 0) != (other == 0) or one == table["$"][0] for one, other in pairwise(ids))


@needs_espeak
@pytest.mark.parametrize("kind", [openai.omit, "opus", "flac", "pcm"])
def test_each_format_of_speech(client, kind):
    content = speak(client, THREE_SENTENCES["text"], response_format=kind)
    samples, rate = (np.frombuffer(content, "<i2"), 24_000) if kind == "pcm" else samples_of(content)
    assert tones.phoneme_ids(samples, rate) == said(client, THREE_SENTENCES["text"])


@needs_espeak
def test_one_sentence_has_its_length_in_its_header(client):
    for speed, frames in ((1, 4800), (2, 2400)):
        with wave.open(io.BytesIO(speak(client, "Hello", response_format="wav", speed=speed))) as file:
            assert (file.getnframes(), file.getframerate()) == (frames, 16000)


@needs_espeak
@pytest.mark.parametrize("kind", ["mp3", "wav", "flac", "opus"])
def test_streamed_speech_can_be_transcribed_to_its_end(client, kind):
    seconds = 9 * sum(each["samples"] for each in THREE_SENTENCES["sentences"]) / 16000
    content = speak(client, f"{THREE_SENTENCES['text']} " * 9, response_format=kind)
    assert transcribe(client, content).usage.seconds == pytest.approx(seconds, abs=0.2)


@needs_espeak
def test_speakers(client):
    for voice, speaker in (("alloy", 0), ("high", 1), ("1", 1), ({"id": "high"}, 1)):
        assert tones.speakers(*samples_of(speak(client, "Hallo", "voices", voice=voice, response_format="wav"))) == {
            speaker
        }
    with pytest.raises(openai.BadRequestError, match="speakers: low, high"):
        speak(client, "Hallo", "voices", voice="middle")


@needs_espeak
def test_text_is_never_taken_for_a_command(client):
    assert said(client, "[[mnnmnnm]], hello") == said(client, "[ [mnnmnnm]], hello")
    assert said(client, "\x0150S hello\x00\nworld") == said(client, "50S hello world")
    assert said(client, "--help") == said(client, "help")


@needs_espeak
def test_an_accent_may_be_a_character_of_its_own(client):
    text = "A naïve café in Köln"
    assert said(client, unicodedata.normalize("NFD", text)) == said(client, text)


@needs_espeak
@pytest.mark.parametrize("text", ["...", " ", "a" * 3000, "word " * 500], ids=["dots", "space", "word", "unpunctuated"])
def test_odd_texts_give_a_valid_sound(client, text):
    samples, rate = samples_of(speak(client, text, response_format="wav"))
    assert (len(samples) > rate) == any(map(str.isalpha, text))


@needs_espeak
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "input: Expected str of length >= 1"),
        ("Hello", {"response_format": "aac"}, "response_format.*aac"),
        ("Hello", {"instructions": "Whisper it."}, "instructions.*is not implemented"),
        ("Hello", {"speed": 9}, "speed"),
        ("Hello", {"model": "mute"}, "may lack the voice.*xq"),
    ],
)
def test_bad_speech_is_refused(client, text, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        speak(client, text, **options)


def test_the_tensor_routes_reach_each_graph(daemon):
    assert daemon.get("/v2/models/whisper/plan").json["methods"] == ["forward", "decoder_model_merged"]
    assert daemon.get("/v2/models/pair/plan").json["methods"] == ["forward", "decoder_model", "decoder_with_past_model"]
    width = daemon.get("/v2/models/pair").json["outputs"][0]["shape"][-1]
    inputs = [
        {"name": "input_ids", "datatype": "INT64", "shape": [1, 2], "data": [337, 338]},
        {"name": "encoder_hidden_states", "datatype": "FP32", "shape": [1, 3, width], "data": [0.0] * 3 * width},
    ]
    assert daemon.infer("pair:decoder_model", {"inputs": inputs}).json["outputs"][0]["shape"][:2] == [1, 2]
    assert not [row for row in daemon.get("/v1/status").json["models"] if row["failed"]]


@needs_espeak
def test_the_metrics_and_the_log(daemon, client):
    before = daemon.metric("audio_seconds_total", model="german")
    transcribe(client, "german", "german", prompt="confidential")
    speak(client, "confidential")
    assert daemon.metric("audio_seconds_total", model="german") == before + 2.5
    assert daemon.metric("real_time_factor", model="voice") > 0
    assert not any(word in daemon.log for word in ("confidential", "Köln"))
