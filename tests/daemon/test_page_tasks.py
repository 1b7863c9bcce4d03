"""Trying the models for text and speech on the page."""

import base64
import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.daemon import eventually, put, serving
from support.folders import copy_folders, encoded, recorded
from support.status_page import HOSTILE, PHONE, UNREADABLE, button_of, status_page, tick
from support.tones import RECORDINGS, sound

TOKEN = "sesame"
CHATS = recorded("chat")["chats"]
DROP = """([content, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (each) => each.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("tasks")) / "models"
    copy_folders(models, "embedder", "chat", "whisper", "voice", plain="chat")
    copy_folders(models, **dict.fromkeys(["reranker/1", "reranker/2", "pair/1", "pair/2"], "reranker"))
    (models / "plain/chat_template.jinja").unlink()
    put(scratch / "token", TOKEN.encode())
    with serving(models, scratch, "server.token_file=token", 'models.pair.versions="all"') as running:
        yield running


@pytest.fixture(scope="module")
def phone(daemon):
    """The tests share one page, which has been given the token."""
    with chromium() as browser, status_page(browser, daemon, **PHONE) as page:
        page.fill("#token", TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("table")).to_be_visible()
        yield page


@pytest.fixture
def page(phone):
    yield phone
    assert phone.evaluate(UNREADABLE) == []
    assert not phone.locator("#task img").count()


def choose(page, name):
    button_of(page, name).first.press("Enter")


def outcome(page):
    expect(page.locator("#task-outcome")).not_to_have_text("Running…")
    return page.inner_text("#task-outcome")


def submit(page, field, text):
    """Uses the keyboard alone."""
    page.get_by_label(field).fill(text)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    return outcome(page)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return outcome(page)


def rows(page):
    return [text.split("\n") for text in page.locator("#task-rows li").all_inner_texts()]


def turns(page):
    return page.locator("#turns li").all_text_contents()


def test_embeddings_show_the_similarity_of_each_pair(page):
    answers = recorded("embedder")
    vectors = dict(zip(answers["texts"][:4], np.array(answers["vectors"]["mean"]), strict=False))
    choose(page, "embedder")
    assert submit(page, "Texts", "\n\n".join(vectors) + "\n").startswith("4 vectors of 32 dimensions")
    expected = sorted(((vectors[a] @ vectors[b], a, b) for a, b in combinations(vectors, 2)), reverse=True)
    assert [pair for _, *pair in rows(page)] == [pair for _, *pair in expected]
    assert [float(row[0]) for row in rows(page)] == pytest.approx([row[0] for row in expected], abs=6e-4)

    assert submit(page, "Texts", f"cat\n{HOSTILE}").startswith("2 vectors")
    assert rows(page)[0][1:] == ["cat", HOSTILE]
    assert (submit(page, "Texts", "cat\n" * 9), rows(page)) == ("Type 1 to 8 lines. There are 9.", [])
    assert submit(page, "Texts", "a " * 150).startswith("input[0] is over the model's limit")


def test_documents_are_ranked_and_what_is_typed_outlives_polls_and_new_files(daemon, page):
    answers = recorded("reranker")
    documents = answers["documents"][:4]
    choose(page, "reranker")
    page.get_by_label("Query").fill(answers["query"])
    assert submit(page, "Documents", "\n".join(documents)).startswith("4 documents ranked")
    expected = [[f"{score:.3f}", text] for score, text in zip(answers["scores"], documents, strict=False)]
    page.get_by_label("Query").press("Home")
    page.keyboard.type("So: ")
    tick(page, 2)
    page.keyboard.type("tell me. ")
    assert rows(page) == sorted(expected, reverse=True)

    put(daemon.models / "reranker/labels.txt", b"relevance")
    daemon.request("POST", "/v2/repository/models/reranker/load", headers={"Authorization": f"Bearer {TOKEN}"})
    eventually(lambda: tick(page) or "loaded anew" in outcome(page))
    assert rows(page) == []
    assert page.get_by_label("Query").input_value() == f"So: tell me. {answers['query']}"
    assert page.get_by_label("Documents").input_value().split("\n") == documents


def test_a_task_is_offered_only_while_no_other_version_could_answer(page):
    choose(page, "pair")
    assert (page.is_visible("#task-withheld"), page.is_visible("#rerank")) == (True, False)
    assert button_of(page, "reranker").count() == 2
    choose(page, "reranker")
    assert (page.is_visible("#task-withheld"), page.is_visible("#rerank")) == (False, True)
    button_of(page, "reranker").last.press("Enter")
    assert (page.inner_text("#chosen"), page.is_visible("#task")) == ("reranker, version 1", False)


def test_a_chat_has_its_earlier_turns_and_loses_no_message(page):
    choose(page, "chat")
    for name in ("france_river", "italy_river", "multibyte"):
        button_of(page, "New chat").press("Enter")
        texts = [message["content"] for message in CHATS[name]["messages"]]
        outcomes = [say(page, text) for text in texts[::2]]
        assert turns(page) == [*texts, CHATS[name]["text"]]
        assert outcomes[-1] == f"{len(CHATS[name]['ids'])} tokens."

    before = turns(page)
    too_long = "\N{SNOWMAN}" * 200
    assert say(page, too_long).startswith("the prompt has")
    assert (turns(page), page.get_by_label("Message").input_value()) == (before, too_long)
    say(page, HOSTILE)
    assert turns(page)[-2] == HOSTILE


def test_a_model_with_no_chat_template_continues_each_message(page):
    choose(page, "plain")
    for case in recorded("chat")["completions"].values():
        assert "no chat template" in say(page, case["prompt"])
        assert turns(page)[-2:] == [case["prompt"], case["text"]]


def test_an_answer_streams_in_and_can_be_stopped(page):
    """A slow link spreads the answer over a quarter of a minute."""
    link = page.context.new_cdp_session(page)
    speed = {"offline": False, "latency": 0, "uploadThroughput": -1}
    choose(page, "chat")
    link.send("Network.enable")
    link.send("Network.emulateNetworkConditions", speed | {"downloadThroughput": 2000})
    page.get_by_label("Message").fill(CHATS["story"]["messages"][0]["content"])
    page.keyboard.press("Enter")
    first = eventually(lambda: turns(page)[-1])
    page.clock.run_for(500)
    eventually(lambda: turns(page)[-1] != first)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/chat/completions")):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    link.send("Network.emulateNetworkConditions", speed | {"downloadThroughput": -1})
    count, rate = re.fullmatch(r"Stopped\. About (\d+) tokens, ([\d.]+) tokens a second\.", outcome(page)).groups()
    assert 0 < float(rate) * 0.5 < int(count)
    assert CHATS["story"]["text"].startswith(turns(page)[-1])
    assert turns(page)[-1] != CHATS["story"]["text"]
    expect(page.get_by_label("Message")).to_be_focused()
    assert (page.is_visible("#send"), page.is_visible("#stop")) == (True, False)


def test_a_sound_that_is_chosen_or_dropped_gives_timed_segments(page):
    def drop(content):
        page.evaluate(DROP, [base64.b64encode(content).decode(), HOSTILE])
        return outcome(page)

    choose(page, "whisper")
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Drop a sound file").press("Enter")
    chooser.value.set_files({"name": "two.wav", "mimeType": "audio/wav", "buffer": encoded(sound("two"))})
    expect(page.locator("#task-outcome")).to_contain_text("Language: en. 2 segments from 4.0 s of sound")
    times = ["0:00.0\N{EN DASH}0:01.5", "0:02.0\N{EN DASH}0:03.5"]
    assert rows(page) == [[time, each.text] for time, each in zip(times, RECORDINGS["two"].segments, strict=True)]

    assert drop(encoded(sound("german"), kind="FLAC")).startswith("Language: de. 1 segment from")
    assert rows(page)[0][1] == RECORDINGS["german"].text
    assert drop(encoded(sound("noise"))).startswith("No speech found")
    assert (drop(b"no sound").startswith("the sound is damaged"), rows(page)) == (True, [])


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_a_text_is_spoken_and_the_player_ends_with_its_row(page):
    choose(page, "voice")
    assert submit(page, "Text to say", "Hi. Bye.").startswith("Spoken")
    player = page.locator("audio")
    expect(player).to_have_js_property("ended", True)
    assert player.evaluate("(player) => player.currentTime") > 0.2
    assert page.evaluate(UNREADABLE) == []
    choose(page, "chat")
    assert (player.count(), outcome(page)) == (0, "")
