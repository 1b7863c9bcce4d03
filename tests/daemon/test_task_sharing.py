"""A long answer shares the board: with other requests, with updates, and with a client that leaves."""

import os
import signal
from contextlib import ExitStack
from itertools import islice

import openai
import pytest

from support.daemon import eventually, has_ended, put, serving
from support.folders import client_of, copy_folders, edit_json, needs_espeak
from support.models import adder

HELLO = [{"role": "user", "content": "Hello!"}]


def make_endless(folder):
    """With no token that ends it, an answer goes on for minutes."""
    edit_json(folder / "config.json", eos_token_id=None, max_position_embeddings=10**6)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token=None)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("sharing")) / "models"
    copy_folders(models, "voice", endless="chat", updated="chat")
    for name in ("endless", "updated"):
        make_endless(models / name)
    for name in ("normal", "urgent"):
        put(models / f"{name}.onnx", adder(1))
    settings = ["models.urgent.priority=1", "models.endless.max_tasks=2", "models.endless.timeout=1"]
    with serving(models, scratch, "scheduler.workers=1", *settings) as running:
        yield running


def begin(daemon, model="endless", **options):
    stream = client_of(daemon).chat.completions.create(
        model=model, messages=HELLO, stream=True, temperature=2, **options
    )
    next(stream)
    return stream


def goes_on(stream):
    return len(list(islice(stream, 300))) == 300


def left(daemon, model):
    return daemon.metric("requests_total", model=model, status="499")


def test_other_work_has_its_turn_on_one_core(daemon):
    with begin(daemon) as one, begin(daemon) as other:
        assert (daemon.amount("normal"), daemon.amount("urgent")) == (1, 1)
        assert (goes_on(one), goes_on(other)) == (True, True)


def test_a_request_past_max_tasks_waits_and_only_its_start_has_a_timeout(daemon):
    with begin(daemon) as one:
        with begin(daemon), pytest.raises(openai.InternalServerError, match="could not start within its timeout"):
            begin(daemon)
        with begin(daemon) as third:
            assert (goes_on(one), goes_on(third)) == (True, True)


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_stops_when_its_client_leaves(daemon, stream):
    before = left(daemon, "endless")
    if stream:
        begin(daemon).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            client_of(daemon).chat.completions.create(model="endless", messages=HELLO, timeout=0.3)
    eventually(lambda: left(daemon, "endless") > before)
    eventually(lambda: daemon.metric("model_resident_bytes", model="endless", use="state") == 0)
    assert daemon.metric("held_bytes") == 0


def test_a_cache_counts_in_the_account(daemon):
    client_of(daemon).completions.create(model="endless", prompt=[5] * 3000, max_tokens=1)
    assert eventually(lambda: daemon.metric("model_resident_bytes", model="endless", use="state")) > 3000 * 64


@needs_espeak
def test_speech_is_sent_before_it_is_all_made_and_its_phonemizer_ends_with_it(daemon):
    speech = client_of(daemon).audio.speech.with_streaming_response
    with speech.create(model="voice", voice="alloy", input="Hello there. " * 300_000, response_format="pcm") as reply:
        chunks = reply.iter_bytes()
        assert next(chunks)
        ours = {pid for role in ("spawner", "worker", "compiler") for pid in daemon.children(role)}
        (espeak,) = set(daemon.children()) - ours
    eventually(lambda: has_ended(espeak))
    assert left(daemon, "voice") == 1


def test_an_answer_goes_on_through_an_update(daemon):
    with begin(daemon, "updated") as stream:
        edit_json(daemon.models / "updated/generation_config.json", eos_token_id=2)
        assert daemon.request("POST", "/v2/repository/models/updated/load").status == 200
        reply = client_of(daemon).chat.completions.create(model="updated", messages=HELLO)
        assert reply.choices[0].message.content == "Hello! How can I help?"
        put(daemon.models / "later.onnx", adder(2))
        daemon.entry("later", "READY")
        assert goes_on(stream)


def test_a_worker_s_death_ends_its_streams_with_an_error(daemon):
    with ExitStack() as stack:
        streams = [stack.enter_context(begin(daemon)) for _ in range(2)]
        for worker in daemon.children("worker"):
            os.kill(worker, signal.SIGKILL)
        for stream in streams:
            with pytest.raises(openai.APIError, match="was killed by SIGKILL"):
                list(stream)
    with begin(daemon) as stream:
        assert goes_on(stream)
