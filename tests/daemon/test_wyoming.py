"""Home Assistant's voice protocol, with the client that Home Assistant uses."""

import ctypes
import json
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import read_event, write_event
from wyoming.info import Describe
from wyoming.ping import Ping, Pong
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeStopped, SynthesizeVoice
from wyoming.wake import Detect

from inferd.protocols.wyoming.text_stream import TextStream
from inferd.tasks.speech.sentences import sentences
from support import tones
from support.daemon import INFERD, eventually, put, serving
from support.folders import client_of, copy_folders
from support.models import adder
from support.wyoming_client import ON_A_FREE_PORT, connected, port_of, recording

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")

MAX_SIZE = 2**21
CLONE_NEWNET = 0x40000000
#: No log may have this word.
SECRET = "xyzzy"
CONFIG = f"""
[server]
max_request_size = {MAX_SIZE}
[models.british.speech]
language = "en_GB"
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wyoming")
    models = scratch / "models"
    copy_folders(models, all_round="whisper", english="moonshine", british="voice", us="voice", zwei="voices")
    put(models / "adder.onnx", adder(1))
    put(scratch / "inferd.toml", CONFIG.encode())
    with serving(models, scratch, ON_A_FREE_PORT, "--config=inferd.toml", "log.level=verbose", wait=False) as running:
        yield running
        eventually(lambda: running.metric("held_bytes") == 0)
        for text in (SECRET, "kitchen"):
            assert text not in running.log


@pytest.fixture
def client(daemon):
    eventually(lambda: daemon.get("/v2/health/ready").status == 200)
    with connected(port_of(daemon)) as client:
        yield client


@contextmanager
def reloaded(daemon, lines):
    def reload(text):
        count = daemon.log.count("the config is reloaded")
        put(daemon.log_file.with_name("inferd.toml"), text.encode())
        daemon.process.send_signal(signal.SIGHUP)
        daemon.logged("the config is reloaded", count + 1)

    reload(CONFIG.replace("[server]", f"[server]\n{lines}"))
    try:
        yield
    finally:
        reload(CONFIG)


@contextmanager
def stopped(processes):
    for each in processes:
        os.kill(each, signal.SIGSTOP)
    try:
        yield
    finally:
        for each in processes:
            os.kill(each, signal.SIGCONT)


@contextmanager
def raw_stream(port, host="127.0.0.1", source=None):
    with socket.create_connection((host, port), 60, source and (source, 0)) as raw:
        stream = raw.makefile("rwb")
        try:
            yield stream
        finally:
            with suppress(ConnectionError):
                stream.close()


def line(kind, **fields):
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def spoken(name):
    return recording((tones.sound(name) * 32767).astype("<i2").tobytes())


def count(daemon, model, status=200):
    return daemon.metric("requests_total", model=model, status=str(status))


@needs_espeak
def test_describe_lists_the_speech_models(client):
    info = client.describe()
    (asr,), (tts,) = info.asr, info.tts
    assert {model.name: sorted(model.languages) for model in asr.models} == {
        "all_round": ["de", "en"],
        "english": ["en"],
    }
    assert {voice.name: (voice.languages, [each.name for each in voice.speakers or ()]) for voice in tts.voices} == {
        "british": (["en_GB"], []),
        "us": (["en_US"], []),
        "zwei": (["de_DE"], ["low", "high"]),
    }
    assert all(each.installed for each in (asr, tts, *asr.models, *tts.voices))
    assert all(voice.description == voice.name for voice in tts.voices)
    assert tts.supports_synthesize_streaming


@pytest.mark.parametrize(
    ("wanted", "name", "model"),
    [
        ({"language": "en"}, "lights", "english"),
        ({"language": "EN-us"}, "two", "english"),
        ({"language": "de"}, "german", "all_round"),
        ({}, "german", "all_round"),
        ({"name": "all_round", "language": "en"}, "lights", "all_round"),
        ({"name": "english"}, "hello", "english"),
    ],
)
def test_the_model_is_chosen_by_name_or_else_by_language(daemon, client, wanted, name, model):
    before = count(daemon, model), daemon.metric("audio_seconds_total", model=model)
    want = tones.RECORDINGS[name]
    assert client.transcribe(spoken(name), **wanted) == Transcript(want.text, language=want.language)
    assert count(daemon, model) == before[0] + 1
    assert daemon.metric("audio_seconds_total", model=model) == before[1] + want.seconds


@pytest.mark.parametrize(("rate", "width", "channels"), [(8000, 1, 1), (44100, 3, 2), (48000, 4, 1)])
def test_other_formats_in_chunks_that_split_samples(client, rate, width, channels):
    whole = np.repeat((tones.sound("hello", rate) * 2**31).astype("<i4"), channels)
    samples = whole.view(np.uint8).reshape(-1, 4)[:, -width:] ^ (0x80 if width == 1 else 0)
    events = recording(samples.tobytes(), rate, width, channels, chunk=10_001)
    assert client.transcribe(events, language="en").text == "Hello, world."


def test_one_connection_serves_many_requests_with_other_events_between(client):
    start, *chunks, stop = spoken("hello")
    client.send(Detect(), start, chunks[0], Ping("é"), Detect(), *chunks[1:], stop)
    assert client.expect(Pong).text == "é"
    assert client.expect(Transcript).text == "Hello, world."
    client.send(*chunks, stop)
    assert client.expect(Transcript).text == "Hello, world."
    assert client.transcribe([start, stop]).text == ""


@needs_espeak
@pytest.mark.parametrize(
    ("voice", "model", "speaker"),
    [
        ({}, "british", 0),
        ({"language": "en"}, "british", 0),
        ({"language": "en-us"}, "us", 0),
        ({"language": "de_CH"}, "zwei", 0),
        ({"name": "zwei", "speaker": "high"}, "zwei", 1),
        ({"name": "us", "language": "de"}, "us", 0),
    ],
)
def test_a_voice_says_what_it_says_over_http(daemon, client, voice, model, speaker):
    text = f"Hello there. The word is {SECRET}!"
    before = count(daemon, model)
    sound = client.synthesize(text, **voice)
    assert count(daemon, model) == before + 1
    assert tones.speakers(*sound) == {speaker}
    reply = client_of(daemon).audio.speech.create(model=model, voice="alloy", input=text, response_format="pcm")
    assert tones.phoneme_ids(*sound) == tones.phoneme_ids(np.frombuffer(reply.content, "<i2"), 24000)


@needs_espeak
def test_a_stream_is_spoken_sentence_by_sentence_and_only_once(client):
    pieces = ["The do", "or is open, e.g.", " now.", " Plea", "se close it"]
    voice = SynthesizeVoice("us")
    client.send(SynthesizeStart(voice), *map(SynthesizeChunk, pieces[:-1]))
    first = tones.phoneme_ids(*client.sound())
    client.send(SynthesizeChunk(pieces[-1]), Synthesize("".join(pieces), voice), SynthesizeStop())
    second = tones.phoneme_ids(*client.sound())
    client.expect(SynthesizeStopped)
    assert first == tones.phoneme_ids(*client.synthesize("The door is open, e.g. now.", name="us"))
    assert first + second == tones.phoneme_ids(*client.synthesize("".join(pieces), name="us"))

    client.send(SynthesizeStart(), SynthesizeStop())
    samples, _ = client.sound()
    assert (len(samples) > 0, samples.any()) == (True, False)
    client.expect(SynthesizeStopped)


def test_a_stream_is_cut_only_where_a_voice_ends_a_sentence():
    generator = random.Random(0)
    marks = ["", "", *".!?,:…", "...", "?!", '."', "!)", ',"', "。3"]
    choices = (["Ab", "cd", "3"], marks, ["", " ", " ", "  ", "\n", "\n\n", " \n \n"])
    cuts = 0
    for _ in range(1000):
        text = "".join(generator.choice(each) for each in choices * 8)
        edges = [0, *sorted(generator.sample(range(len(text)), len(text) // 2)), len(text)]
        pieces = [text[start:end] for start, end in pairwise(edges)]
        stream = TextStream()
        parts = [*filter(None, map(stream.add, pieces)), stream.pending]
        cuts += len(parts) - 1
        assert "".join(parts) == text
        in_parts = [each for part in parts for each in sentences(part, str) if each]
        assert in_parts == [*filter(None, sentences(text, str))], parts
    assert cuts > 1000


@pytest.mark.parametrize(("piece", "want"), [("word " * 300 + "wo", "wo"), ("x" * 2000, "")])
def test_a_stream_with_no_end_of_a_sentence_does_not_pile_up(piece, want):
    stream = TextStream()
    assert (stream.add(piece), stream.pending) == (piece.removesuffix(want), want)


def test_a_client_that_resets_before_it_is_accepted_is_not_called_a_stranger(daemon, client):
    with stopped([daemon.process.pid]), socket.create_connection(("127.0.0.1", port_of(daemon))) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raw.close()
    with connected(port_of(daemon)) as later:
        later.describe()
    assert "allowed_peers" not in daemon.log


MONO = AudioStart(16000, 2, 1)


@pytest.mark.parametrize(
    ("messages", "status", "text"),
    [
        ([Transcribe(SECRET), *spoken("hello")], 404, "the models for transcription are: all_round, english"),
        ([Transcribe(language=SECRET)], 404, "has that language; they have: de, en"),
        ([Transcribe("english", SECRET)], 400, "'english' does not have that language; it has: en"),
        ([Transcribe("adder")], 400, "is for tensors, and not for transcription"),
        ([MONO, AudioChunk(8000, 2, 1, b"ab")], 400, "must stay the same"),
        ([MONO, Synthesize(SECRET)], 400, "expected audio-chunk or audio-stop, got synthesize"),
        ([AudioStop()], 400, "expected the start of a request, got audio-stop"),
        (recording(bytes(MAX_SIZE + 2), chunk=2**19), 413, f"over {MAX_SIZE} bytes (server.max_request_size)"),
        ([Synthesize(SECRET, SynthesizeVoice("english"))], 400, "is for transcription, and not for speech"),
        pytest.param(
            [Synthesize(SECRET, SynthesizeVoice("zwei", speaker=SECRET))], 400, "low, high", marks=needs_espeak
        ),
    ],
)
def test_a_refusal_is_sent_and_logged(daemon, client, messages, status, text):
    code, message = client.refusal(*messages)
    assert (code, text in message) == (status, True), message
    assert f"Wyoming has refused 127.0.0.1: {message}" in daemon.log


FORMAT = {"rate": 16000, "width": 2, "channels": 1}
MALFORMED = {
    "a browser": (b"POST / HTTP/1.1\r\n\r\n" + line("describe"), "cannot read the first line"),
    "an empty line": (b"\n", "cannot read the first line"),
    "a list": (b"[]\n", "Expected `object`, got `array`"),
    "no type": (b"{}\n", "missing required field `type`"),
    "a number for a type": (line(5), "$.type"),
    "a negative length": (line("ping", data_length=-1), "$.data_length"),
    "a text for a length": (line("ping", payload_length=SECRET), "$.payload_length"),
    "a long line": (b" " * 2**17, "first line of an event is over 65536 bytes"),
    "long data": (line("ping", data_length=2**20 + 1), "data of an event is over 1048576 bytes"),
    "a long payload": (line("audio-chunk", data=FORMAT, payload_length=2**62), "server.max_request_size"),
    "a list for data": (line("ping", data=[SECRET]), "got `array`"),
    "broken data": (line("ping", data_length=5) + SECRET.encode(), "cannot read the data of ping"),
    "deep data": (line("ping", data_length=50_005) + b'{"a":' + b"[" * 50_000, "cannot read the data of ping"),
    "no text": (line("synthesize"), "missing required field `text`"),
    "a list for a text": (line("synthesize", data={"text": [SECRET]}), "$.text"),
    "a text for a voice": (line("synthesize-start", data={"voice": SECRET}), "$.voice"),
    "markup": (line("synthesize", data={"text": SECRET, "text_format": "ssml"}), "text_format"),
    "an escaped surrogate": (line("synthesize", data={"text": SECRET + "\ud800"}), "cannot read"),
    "a low surrogate": (line("transcribe", data={"language": "\udc00"}), "cannot read"),
    "an encoded surrogate": (line("synthesize", data_length=14) + b'{"text":"\xed\xa0\x80"}', "UTF-8"),
    "Latin-1": (b'{"type":"\xe9"}\n', "UTF-8"),
    **{
        f"{key} {value}": (line("audio-start", data=FORMAT | {key: value}), f"$.{key}")
        for key in FORMAT
        for value in (0, 10**30, 1.5, True, None)
    },
}


@pytest.mark.parametrize(("content", "text"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_event_is_refused(daemon, content, text):
    with raw_stream(port_of(daemon)) as stream:
        stream.write(content)
        stream.flush()
        error = Error.from_event(read_event(stream))
        assert (error.code != "500", text in error.text, SECRET in error.text) == (True, True, False), error
        assert read_event(stream) is None


def test_the_log_is_throttled(daemon):
    before = daemon.log.count("Wyoming has refused")
    for _ in range(10):
        with connected(port_of(daemon)) as client:
            client.refusal(SynthesizeStop())
    assert daemon.log.count("Wyoming has refused") <= before + 2


def test_a_client_that_has_closed_its_side_gets_its_description(daemon, client):
    with socket.create_connection(("127.0.0.1", port_of(daemon)), 60) as raw, raw.makefile("rb") as stream:
        raw.sendall(line("other", payload_length=3) + b"abc" + line("describe"))
        raw.shutdown(socket.SHUT_WR)
        assert (read_event(stream).type, read_event(stream)) == ("info", None)


def test_sound_is_counted_and_work_stops_when_its_client_leaves(daemon, client):
    client.transcribe(spoken("hello"), name="english")
    before = count(daemon, "english", 499)
    *events, stop = spoken("hello")
    with connected(port_of(daemon)) as leaving:
        leaving.send(Transcribe("english"), *events)
        eventually(lambda: daemon.metric("held_bytes") == 64_000)
    eventually(lambda: count(daemon, "english", 499) == before + 1)
    with stopped(daemon.children("worker")):
        with connected(port_of(daemon)) as leaving:
            leaving.send(Transcribe("english"), *events, Ping(), stop)
            leaving.expect(Pong)
        eventually(lambda: count(daemon, "english", 499) == before + 2)
    eventually(lambda: daemon.metric("held_bytes") == 0)


@needs_espeak
def test_slow_clients_are_cut_off_and_idle_ones_are_not(daemon, client):
    port = port_of(daemon)
    with reloaded(daemon, "client_timeout = 0.3"), raw_stream(port) as stalled, raw_stream(port) as deaf:
        stalled.write(b'{"type"')
        stalled.flush()
        write_event(Synthesize("This goes on and on. " * 500, SynthesizeVoice("us")).event(), deaf)
        before = count(daemon, "english", 408)
        with raw_stream(port) as trickling, suppress(ConnectionError):
            write_event(Transcribe("english").event(), trickling)
            for _ in range(300):
                if count(daemon, "english", 408) > before:
                    break
                write_event(AudioChunk(16000, 2, 1, b"ab").event(), trickling)
                time.sleep(0.2)
        assert count(daemon, "english", 408) == before + 1
        assert "server.client_timeout" in Error.from_event(read_event(stalled)).text
        eventually(lambda: count(daemon, "us", 408) == 1)
        eventually(lambda: daemon.metric("held_bytes") == 0)
        assert client.describe().asr


def test_past_the_limit_on_connections_an_idle_one_makes_room(daemon, client):
    port = port_of(daemon)
    client.describe()
    with reloaded(daemon, "max_connections = 1"), connected(port) as busy:
        busy.send(MONO, Ping())
        busy.expect(Pong)
        assert client.read() is None
        with connected(port) as third:
            assert third.refusal(Describe()) == (503, "1 connections are busy (server.max_connections)")
        busy.send(AudioStop())
        busy.expect(Transcript)


def test_a_start_a_missing_program_and_a_stop(daemon, client, models, tmp_path):
    shutil.copytree(daemon.log_file.with_name("cache"), tmp_path / "cache")  # The plans need not be made again.
    copy_folders(models, "moonshine", "voice")
    without_espeak = {"PATH": str(tmp_path)}
    with serving(models, tmp_path, ON_A_FREE_PORT, wait=False, environment=without_espeak) as daemon:
        port = port_of(daemon)
        with connected(port) as early, connected(port) as busy:
            info = early.describe()
            assert ([model.name for model in info.asr[0].models], info.tts) == (["moonshine"], [])
            assert "Wyoming leaves out a model: model 'voice' needs the program espeak-ng" in daemon.log

            start, *rest = spoken("hello")
            busy.send(start, Ping())
            busy.expect(Pong)
            daemon.process.terminate()
            daemon.logged("stopping")
            time.sleep(1.2)  # A daemon with nothing under way is gone by now.
            busy.send(*rest)
            assert busy.expect(Transcript).text == "Hello, world."
            assert (busy.read(), early.read(), daemon.process.wait(60)) == (None, None, 0)


def test_no_list_is_given_while_the_first_models_are_loading(models, tmp_path):
    copy_folders(models, "whisper")
    with (
        serving(models, tmp_path, ON_A_FREE_PORT, "server.client_timeout=0.2", wait=False) as daemon,
        stopped(eventually(lambda: daemon.children("compiler"))),
    ):
        for request in (Describe(), Transcribe(language="en")):
            with connected(port_of(daemon)) as client:
                assert client.refusal(request) == (503, "the daemon is still loading its models")


WITHOUT_THE_PACKAGE = (
    "import runpy, sys; sys.modules['wyoming'] = None; runpy.run_module('inferd', run_name='__main__')"
)


@pytest.mark.parametrize(
    ("program", "address", "message"),
    [
        ([INFERD], "0.0.0.0:10300", "list the machines that run Home Assistant in wyoming.allowed_peers"),
        ([sys.executable, "-c", WITHOUT_THE_PACKAGE], "127.0.0.1:0", "install inferd with its extra, inferd[speech]"),
    ],
)
def test_what_stops_a_start_is_named(models, program, address, message):
    for command in (["serve", models, "--listen=127.0.0.1:0"], ["check-config", "/dev/null"]):
        arguments = [*program, *command, f"--set=wyoming.listen={address}"]
        result = subprocess.run(arguments, capture_output=True, text=True, check=False, timeout=60)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_nothing_of_it_is_imported_while_it_is_off(models, tmp_path):
    with serving(models, tmp_path, wait=False, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as daemon:
        imported = [each.rpartition("|")[2] for each in daemon.log.splitlines() if each.startswith("import time:")]
        assert any("protocols.installed" in each for each in imported)
        assert not any("wyoming" in each for each in imported)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="a network of its own needs root and iproute2")
def test_only_listed_peers_get_in_and_a_reload_can_take_one_off_the_list(models, tmp_path):
    def configure(port, peer):
        put(tmp_path / "inferd.toml", f'[wyoming]\nlisten = "0.0.0.0:{port}"\nallowed_peers = [{peer}]'.encode())

    def answer(stream):
        write_event(Describe().event(), stream)
        return read_event(stream)

    def in_a_network_of_its_own():
        if ctypes.CDLL(None).unshare(CLONE_NEWNET):
            pytest.skip("network namespaces are not allowed here")
        for command in ("link set lo up", "address add 192.0.2.1/24 dev lo"):
            subprocess.run(["ip", *command.split()], check=True)
        configure(10300, '"192.0.2.7"')
        with serving(models, tmp_path, "--config=inferd.toml") as daemon:
            with raw_stream(10300, "192.0.2.1", "192.0.2.8") as stranger:
                assert "wyoming.allowed_peers" in Error.from_event(answer(stranger)).text
            with raw_stream(10300, "192.0.2.1", "192.0.2.7") as listed:
                configure(10300, "")
                daemon.process.send_signal(signal.SIGHUP)
                daemon.logged("the old one stays in force: others can reach 0.0.0.0:10300")
                assert answer(listed).type == "info"
                configure(10301, '"192.0.2.8"')
                daemon.process.send_signal(signal.SIGHUP)
                assert read_event(listed) is None
            daemon.logged("wyoming.listen stays 0.0.0.0:10300")
            with raw_stream(10300, "192.0.2.1", "192.0.2.8") as listed:
                assert answer(listed).type == "info"

    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_a_network_of_its_own).result()
