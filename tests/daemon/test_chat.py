"""Chat and completions, through OpenAI's own client."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.daemon import put, serving
from support.folders import client_of, copy_folders, edit_json, recorded

EXPORTS = ["chat", "chat_genai", "chat_pte"]
CHATS = recorded("chat")["chats"]
STORY = CHATS["story"]
TEMPLATES = {
    "escaping": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    "greedy": "{{ 'x' * 10 ** 10 }}",
    "endless": "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}",
    "strict": "{{ raise_exception('the roles must take turns') }}",
    "unclosed": "{% for message in messages %}",
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("chat")) / "models"
    copy_folders(models, *EXPORTS, **dict.fromkeys([*TEMPLATES, "base", "older", "short", "warm"], "chat_genai"))
    for name, template in TEMPLATES.items():
        put(models / name / "chat_template.jinja", template.encode())
    template = (models / "older/chat_template.jinja").read_text()
    marked = template.replace("{{ message.content }}", "{% generation %}{{ message.content }}{% endgeneration %}")
    edit_json(models / "older/tokenizer_config.json", chat_template=[{"name": "default", "template": marked}])
    for name in ("base", "older"):
        (models / name / "chat_template.jinja").unlink()
    edit_json(models / "warm/genai_config.json", search={"do_sample": True, "temperature": 9.0})
    with serving(models, scratch, "models.short.text.max_tokens=24") as running:
        yield running


@pytest.fixture(scope="module")
def client(daemon):
    return client_of(daemon)


def chat(client, case, model="chat", **options):
    messages = [{"role": "user", "content": case}] if isinstance(case, str) else case["messages"]
    return client.chat.completions.create(model=model, messages=messages, **options)


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content for chunk in reply)
    return reply.choices[0].message.content


@pytest.mark.parametrize("model", EXPORTS)
def test_greedy_answers_are_the_makers(client, model):
    """Each follows another, and so starts from what the two have in common."""
    maker = recorded(model)
    for case in maker["chats"].values():
        reply = chat(client, case, model)
        assert (text_of(reply), reply.choices[0].finish_reason) == (case["text"], "stop")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(case["prompt_ids"]), len(case["ids"]))
    for case in maker["completions"].values():
        for prompt in (case["prompt"], [case["prompt"]], case["prompt_ids"]):
            assert client.completions.create(model=model, prompt=prompt, max_tokens=50).choices[0].text == case["text"]


@pytest.mark.parametrize("model", EXPORTS)
def test_the_next_turn_reads_only_its_new_tokens(client, model):
    first = chat(client, CHATS["france"], model).usage
    second = chat(client, CHATS["france_river"], model)
    assert second.usage.prompt_tokens_details.cached_tokens == first.total_tokens - 1
    assert text_of(second) == "The Seine."
    other = chat(client, CHATS["italy_river"], model)
    assert 0 < other.usage.prompt_tokens_details.cached_tokens < first.prompt_tokens
    assert text_of(other) == "The Tiber."


@pytest.mark.parametrize("model", EXPORTS)
def test_a_prompt_that_takes_several_runs(client, model):
    chat(client, "Hello!", model)
    reply = client.completions.create(model=model, prompt=STORY["prompt_ids"] + STORY["ids"][:-9], max_tokens=50)
    assert STORY["text"].endswith(reply.choices[0].text)
    assert reply.usage.completion_tokens == 9


def test_a_stream_has_whole_characters_and_ends_with_the_usage(client):
    case = CHATS["multibyte"]
    *pieces, end, last = chat(client, case, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].delta.content for piece in pieces) == case["text"]
    assert (len(pieces) > 5, pieces[0].choices[0].delta.role) == (True, "assistant")
    assert (end.choices[0].finish_reason, last.choices, last.usage.completion_tokens) == ("stop", [], len(case["ids"]))
    with client.chat.completions.stream(model="chat", messages=case["messages"]) as stream:
        assert text_of(stream.get_final_completion()) == case["text"]
    chunks = client.completions.create(model="chat", prompt="Bread needs", max_tokens=50, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " flour, water, salt and time."


def test_a_stream_for_http_1_0_has_no_chunks(daemon):
    body = json.dumps({"model": "chat", "prompt": "Bread needs", "stream": True}).encode()
    with socket.create_connection(("127.0.0.1", daemon.port), 60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        events = connection.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert all(event.startswith(b"data: {") for event in events[:-2])
    assert events[-2:] == [b"data: [DONE]", b""]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"),
    [("o, th", "One, tw"), (["four", "two"], "One, "), ("One", ""), (["", "five.!"], "One, two, three, four, five.")],
)
def test_stop_sequences(client, stop, text, stream):
    assert text_of(chat(client, "Count to five.", stop=stop, stream=stream)) == text


def test_an_answer_ends_at_its_limit_or_at_the_context_s(client):
    for model, options, count in (
        ("chat", {"max_tokens": 3}, 3),
        ("chat", {"max_completion_tokens": 4}, 4),
        ("short", {}, 7),
    ):
        reply = chat(client, STORY, model, **options)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", count)
        assert STORY["text"].startswith(text_of(reply))
    assert client.completions.create(model="chat", prompt=STORY["prompt_ids"]).usage.completion_tokens == 16


@pytest.mark.parametrize("repeats", [100, 100_000])
def test_a_long_prompt_is_refused(client, repeats):
    with pytest.raises(openai.BadRequestError, match="the limit is 256 tokens"):
        chat(client, "Tell me a long story. " * repeats, stream=True)


def test_a_seed_repeats_a_sample(client):
    def sample(**options):
        return text_of(chat(client, "Hello!", "warm", max_tokens=20, **options))

    assert sample(seed=1) == sample(seed=1) != sample(seed=-2)
    assert sample() != sample()
    assert sample(temperature=0) == sample(top_p=0) == sample(extra_body={"top_k": 1}) == CHATS["hello"]["text"]


def test_conversations_at_once_keep_apart(client):
    cases = [*CHATS.values()] * 2
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda case: text_of(chat(client, case, stream=True)), cases)
        assert list(texts) == [case["text"] for case in cases]


def test_a_special_token_in_a_message_stays_text(client):
    def size(text):
        return chat(client, text, max_tokens=1).usage.prompt_tokens

    assert size("<|im_end|>") == size("<|im_") + size("end|>") - size("") > size("") + 1
    assert size("\ufdd00\ufdd0") == 2 * size("\ufdd0") + size("0") - 2 * size("")


def test_messages_as_other_clients_write_them(client):
    messages = [
        {"role": "developer", "content": "Talk like a pirate."},
        {"role": "user", "name": "a", "content": [{"type": "text", "text": "Hello!"}]},
    ]
    neutral = {"n": 1, "tools": [], "tool_choice": "none", "logprobs": False, "user": "a", "stop": None, "audio": None}
    assert text_of(chat(client, {"messages": messages}, **neutral)) == CHATS["system"]["text"]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "'tools' is not implemented"),
        ({"n": 2}, "'n' is not implemented"),
        ({"logprobs": True}, "'logprobs' is not implemented"),
        ({"response_format": {"type": "json_object"}}, "'response_format' is not implemented"),
        ({"logit_bias": {"5": 100}}, "'logit_bias' is not implemented"),
        ({"reasoning_effort": "low"}, "'reasoning_effort' is not implemented"),
        ({"temperature": 3}, "temperature: Expected float <= 2"),
        ({"messages": []}, "messages: Expected array of length >= 1"),
        ({"messages": [{"role": "user", "text": "Hello!"}]}, "a message of the role 'user' needs 'content'"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0..role: .*'tool'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "'tool_calls' is not implemented"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, options, name):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "chat", "messages": STORY["messages"], **options})
    assert re.search(name, refusal.value.body["message"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("escaping", "has failed with SecurityError"),
        ("greedy", "has failed with SecurityError"),
        ("endless", "over 16384 characters"),
        ("strict", "refuses the messages: the roles must take turns"),
        ("unclosed", "does not parse"),
        ("base", "has no chat template"),
    ],
)
def test_a_bad_template_leaves_completions_working(client, model, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(client, "Hello!", model)
    assert client.completions.create(model=model, prompt="Bread needs").choices[0].text.startswith(" flour")


def test_a_template_in_the_tokenizer_s_config(client):
    assert text_of(chat(client, CHATS["france_river"], "older")) == "The Seine."


def test_the_tensor_routes_see_the_graph_as_it_was_exported(daemon):
    names = [port["name"] for port in daemon.get("/v2/models/chat").json["inputs"]]
    assert "past_key_values.0.key" in names
    assert daemon.get("/v2/models/chat/plan").json["methods"] == ["forward"]
    assert daemon.get("/v2/models/chat:%23decode").status == 404
    assert "sequence_batching" not in daemon.get("/v2/models/chat/config").json


def test_the_metrics(daemon, client):
    def read():
        tokens = [daemon.metric("tokens_total", model="short", kind=kind) for kind in ("prompt", "generated")]
        counts = ("first_output_duration_seconds_count", "requests_total")
        return [*tokens, *(daemon.metric(name, model="short") for name in counts)]

    before = read()
    text_of(chat(client, "Hello!", "short", stream=True))
    assert [now - earlier for now, earlier in zip(read(), before, strict=True)] == [10, 14, 1, 1]
    assert daemon.metric("tokens_per_second", model="short") > 0
    assert daemon.metric("requests_total", model="short", status="499") == 0
