"""Embeddings, reranking and the list of models, through OpenAI's own client."""

import json

import numpy as np
import openai
import pytest

from support.daemon import put, serving
from support.folders import client_of, copy_folders, edit_json, recorded
from support.models import adder

MAKER = recorded("embedder")
TEXTS = MAKER["texts"]
TOKEN = "s3cret-for-the-tests"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
CUT = {"truncate": True}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("embeddings")) / "models"
    copies = dict.fromkeys(["quantized", "bare", "told", "cls", "max", "lasttoken", "raw", "dense"], "embedder")
    copy_folders(models, "embedder", "embedder_export", "reranker", **copies)
    for name in ("bare", "told"):
        for file in ("modules.json", "1_Pooling/config.json"):
            (models / name / file).unlink()
    for name, key in {"cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}.items():
        put(models / name / "1_Pooling/config.json", json.dumps({f"pooling_mode_{key}": True}).encode())
    modules = json.loads((models / "raw/modules.json").read_text())
    put(models / "raw/modules.json", json.dumps(modules[:2]).encode())
    put(models / "dense/modules.json", json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]).encode())
    edit_json(models / "embedder_export/tokenizer_config.json", model_max_length=32)
    put(models / "adder.onnx", adder(1))
    put(scratch / "token", TOKEN.encode())
    settings = ["models.quantized.variant=quantized", "models.told.text.pooling=mean", "models.told.text.truncate=true"]
    with serving(models, scratch, *settings, f"server.token_file={scratch}/token", "log.level=verbose") as running:
        yield running


@pytest.fixture(scope="module")
def client(daemon):
    return client_of(daemon, TOKEN)


def embed(client, model, texts, **options):
    reply = client.embeddings.create(model=model, input=texts, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def rerank(client, **body):
    return client.post("/rerank", body={"model": "reranker", **body}, cast_to=object)


@pytest.mark.parametrize(
    ("model", "pooling"),
    [("embedder", "mean"), ("embedder_export", "mean"), *((name, name) for name in ("cls", "max", "lasttoken"))],
)
def test_the_vectors_are_sentence_transformers(client, model, pooling):
    np.testing.assert_allclose(embed(client, model, TEXTS, extra_body=CUT), MAKER["vectors"][pooling], atol=1e-5)


def test_the_config_says_what_the_folder_does_not(client):
    with pytest.raises(openai.BadRequestError, match=r"set models\.bare\.text\.pooling"):
        embed(client, "bare", "cat")
    np.testing.assert_allclose(embed(client, "told", TEXTS), MAKER["vectors"]["mean"], atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="over the model's limit"):
        embed(client, "told", TEXTS, extra_body={"truncate": False})


def test_only_a_folder_that_normalises_gives_a_length_of_one(client):
    (raw,) = embed(client, "raw", TEXTS[1])
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    np.testing.assert_allclose(raw / np.linalg.norm(raw), MAKER["vectors"]["mean"][1], atol=1e-5)


def test_a_module_that_is_not_in_the_graph_is_not_passed_over(client):
    with pytest.raises(openai.BadRequestError, match="a module 'Dense', which is not in the graph"):
        embed(client, "dense", "cat")


def test_a_variant_is_chosen_by_the_config(client):
    vectors = embed(client, "quantized", TEXTS, extra_body=CUT)
    error, distance = (np.abs(vectors - other).mean() for other in (MAKER["quantized_mean"], MAKER["vectors"]["mean"]))
    assert error < distance / 4


@pytest.mark.parametrize("model", ["embedder", "quantized"])
def test_a_vector_does_not_depend_on_its_neighbours(client, model):
    texts = ["the cat", "the dog", "the gate", "the roof", *TEXTS[:-1]]
    alone = np.concatenate([embed(client, model, text) for text in texts])
    np.testing.assert_allclose(embed(client, model, texts * 30), np.tile(alone, (30, 1)), rtol=0, atol=1e-6)


def test_floats_token_ids_dimensions_and_usage(client):
    wanted = np.array(MAKER["vectors"]["mean"][:3])
    np.testing.assert_allclose(embed(client, "embedder", TEXTS[:3], encoding_format="float"), wanted, atol=1e-5)
    np.testing.assert_allclose(embed(client, "embedder", MAKER["ids"][:3]), wanted, atol=1e-5)
    np.testing.assert_allclose(embed(client, "embedder", MAKER["ids"][1]), wanted[1:2], atol=1e-5)
    short = wanted[:, :8] / np.linalg.norm(wanted[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(client, "embedder", TEXTS[:3], dimensions=8), short, atol=1e-5)
    usage = client.embeddings.create(model="embedder", input=TEXTS[:3]).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, MAKER["ids"][:3]))


@pytest.mark.parametrize("repeats", [10, 10_000])
def test_a_long_text_is_refused_or_cut(client, repeats):
    text = f"{TEXTS[-1]} " * repeats
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is over the model's limit of 32 tokens"):
        embed(client, "embedder", ["cat", text])
    np.testing.assert_allclose(
        embed(client, "embedder", text, extra_body=CUT)[0], MAKER["vectors"]["mean"][-1], atol=1e-5
    )


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": []}, 400, "empty list"),
        ({"input": ["a", 1]}, 400, "not both"),
        ({"input": [[10**6]]}, 400, "not in the model's vocabulary"),
        ({"input": [-1]}, 400, "not in the model's vocabulary"),
        ({"input": [2**70]}, 400, "not in the model's vocabulary"),
        ({"input": ["a"] * 2049}, 400, "over the limit of 2048"),
        ({"input": {"a": 1}}, 400, "input: Expected"),
        ({"input": None}, 400, "missing required field input"),
        ({"dimensions": 33}, 400, "the model's vectors have 32"),
        ({"encoding_format": "int8"}, 400, "encoding_format"),
        ({"input_type": "query"}, 400, "'input_type' is not implemented"),
        ({"model": "text-embedding-3-small"}, 404, "the models for embeddings are: cls, embedder, "),
        ({"model": "reranker"}, 400, "is for rerank, and not for embeddings"),
        ({"model": "adder"}, 400, "is for tensors"),
        ({"input": [[]] * 200_000}, 400, "over 250000 commas and brackets"),
        ({"input": "a" * 2**22}, 413, "the limit for text"),
        (b'{"model": "embedder", "input": "\xe9"}', 400, "UTF-8"),
        (b'{"model": "embedder", "input": "\\ud800"}', 400, "not a JSON object"),
        (b"[" * 10**5, 400, "not a JSON object"),
        (b"", 400, "not a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_in_openai_s_shape(daemon, body, status, message):
    body = {"model": "embedder", "input": "cat"} | body if isinstance(body, dict) else body
    got, error = daemon.request("POST", "/v1/embeddings", body, AUTHORIZED).error
    assert (got, error["type"]) == (status, "invalid_request_error")
    assert message in error["message"]


def test_the_token_applies(daemon):
    stranger = client_of(daemon, "wrong")
    for ask in (stranger.models.list, lambda: embed(stranger, "embedder", "cat")):
        with pytest.raises(openai.AuthenticationError) as refusal:
            ask()
        assert refusal.value.type == "authentication_error"


def test_the_ranking_is_the_cross_encoder_s(client):
    maker = recorded("reranker")
    results = rerank(client, query=maker["query"], documents=maker["documents"], truncate=True)["results"]
    assert [result["index"] for result in results] == np.argsort(maker["scores"])[::-1].tolist()
    np.testing.assert_allclose([each["relevance_score"] for each in results], sorted(maker["scores"])[::-1], atol=1e-5)

    documents = [{"text": text} for text in maker["documents"]]
    best = rerank(client, query=maker["query"], documents=documents, top_n=1, return_documents=True, truncate=True)
    assert best["results"] == [results[0] | {"document": documents[results[0]["index"]]}]
    assert rerank(client, query="a", documents=[])["results"] == []
    with pytest.raises(openai.BadRequestError, match=r"the query with documents\[1\] is over"):
        rerank(client, query="a", documents=["b", "cat " * 1000])


def test_the_list_has_the_models_for_text(client):
    tasks = {model.id: model.task for model in client.models.list()}
    assert (tasks["embedder"], tasks["reranker"], "adder" in tasks) == ("embeddings", "rerank", False)
    assert client.models.retrieve("reranker").owned_by == "inferd"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("adder")


def test_no_text_is_logged_or_shown(daemon, client):
    embed(client, "embedder", "confidential")
    with pytest.raises(openai.BadRequestError):
        embed(client, "embedder", "confidential " * 99)
    status = daemon.request("GET", "/v1/status", None, AUTHORIZED).body.decode()
    assert "over the model's limit" in status
    assert "confidential" not in daemon.log + status
