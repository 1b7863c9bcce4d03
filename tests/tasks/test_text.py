"""Sampling, stop sequences, and the steps of a task."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferd import allowance
from inferd.config.schema import SpeechSettings, TextSettings
from inferd.errors import ProcessError
from inferd.modelfiles.task_specs import Sampling
from inferd.tasks import steps
from inferd.tasks.choice import performer_for
from inferd.tasks.orders import ChatMessage, Generate, Text
from inferd.tasks.performer import TaskRequest
from inferd.tasks.text.sampling import Sampler, with_defaults
from inferd.tasks.text.stops import StopSequences
from support.folders import FOLDERS, recorded
from support.models import load

CHANCES = np.array([0.1, 0.5, 0.15, 0.25, 0])
with np.errstate(divide="ignore"):
    LOGITS = np.log(CHANCES)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 2}, [0, 0.5, 0, 0.25, 0]),
        ({"top_p": 0.8}, [0, 0.5, 0.15, 0.25, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_chances(options, weights):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0, **options}))
    counts = Counter(sampler.choose(LOGITS) for _ in range(3000))
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose([counts[token] / 3000 for token in range(5)], weights / np.sum(weights), atol=0.03)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
    ],
)
def test_penalties(options, tokens):
    sampler = Sampler(Sampling(**options), prompt=[0])
    assert [sampler.choose(np.array([3.0, 2.0, -1.0])) for _ in tokens] == tokens


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ProcessError, match="not finite"):
        Sampler(Sampling()).choose(np.array([1, np.nan]))


def test_a_request_ranks_above_its_folder():
    greedy, warm = Sampling(temperature=0), Sampling(temperature=0.6, top_p=0.9)
    assert with_defaults(Sampling(seed=1), greedy) == Sampling(temperature=0, seed=1)
    assert with_defaults(Sampling(top_p=0.5), greedy) == Sampling(temperature=1, top_p=0.5)
    assert with_defaults(Sampling(top_p=0.5), warm) == Sampling(temperature=0.6, top_p=0.5)
    assert with_defaults(Sampling(temperature=0), warm) == Sampling(temperature=0, top_p=0.9)


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stop):
    stops = StopSequences([stop])
    written = "".join(stops.add(piece) for piece in pieces if not stops.is_reached)
    assert written + stops.held == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize("file", ["chat/model.onnx", "chat_pte/model.pte"])
def test_a_step_that_is_refused_memory_can_be_made_again(file, monkeypatch):
    monkeypatch.setattr(steps, "_STEP_SECONDS", 0)
    story = recorded("chat")["chats"]["story"]
    executor = load(FOLDERS / file)
    order = Generate([ChatMessage(**each) for each in story["messages"]])
    task = performer_for(executor.model).start(TaskRequest("chat", TextSettings(), SpeechSettings(), order))
    progress = task.advance(executor)
    random = np.random.default_rng(0)
    refusals = 0
    events = []

    def refuse_sometimes(size):
        if random.random() < 0.2:
            raise MemoryError

    token = allowance.listener.set(refuse_sometimes)
    try:
        while not progress.is_last:
            try:
                events += (progress := task.advance(executor)).events
            except MemoryError:
                refusals += 1
    finally:
        allowance.listener.reset(token)
    assert "".join(event.text for event in events if isinstance(event, Text)) == story["text"]
    assert refusals > 20
