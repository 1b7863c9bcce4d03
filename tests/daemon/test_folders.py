"""A folder for text or speech is one version: how it arrives, how it is updated, and how users save its files."""

import hashlib
import json
import shutil
import signal

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from inferd.cli.commands import commands
from inferd.files import Status
from inferd.repository.source.provenance import Provenance
from inferd.repository.source.snapshots import FileRecord, Snapshot
from inferd.repository.source.updates import Update
from support import tones
from support.daemon import eventually, put, serving
from support.folders import FOLDERS, client_of, copy_folders, edit_json, encoded, needs_espeak, recorded

MAKER = recorded("embedder")
TEXT = MAKER["texts"][1]
MEAN = MAKER["vectors"]["mean"][1]


def embedding(daemon, model="embedder"):
    reply = daemon.request("POST", "/v1/embeddings", {"model": model, "input": TEXT})
    return np.array(reply.json["data"][0]["embedding"]) if reply.status == 200 else reply.json["error"]["message"]


def gives(daemon, vector, model="embedder"):
    got = embedding(daemon, model)
    return not isinstance(got, str) and np.allclose(got, vector, atol=1e-5)


def reason(daemon, model="embedder"):
    return eventually(lambda: daemon.entry(model, "READY").get("reason"))


def swap_two_words(tokenizer):
    document = json.loads(tokenizer.read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    tokenizer.write_text(json.dumps(document))


def retrain(graph):
    """Only its bytes change, and so its answers show which tokenizer it has."""
    model = onnx.load(graph)
    model.doc_string += "retrained"
    onnx.save(model, graph)


def test_files_that_arrive_one_by_one(models, tmp_path):
    with serving(models, tmp_path) as daemon:

        def arrive(*files):
            for file in files:
                put(models / "whisper" / file, (FOLDERS / "whisper" / file).read_bytes())

        def answer():
            try:
                return client_of(daemon).audio.transcriptions.create(model="whisper", file=sound).text
            except Exception as error:
                return str(error)

        sound = encoded(tones.sound("hello"))
        arrive("config.json", "encoder_model.onnx")
        eventually(lambda: "neither a decoder_model_merged" in answer())
        arrive("decoder_model_merged.onnx", "generation_config.json", "preprocessor_config.json")
        eventually(lambda: "has no tokenizer.json" in answer())
        arrive("tokenizer.json")
        eventually(lambda: answer() == "Hello, world.")

        (models / "whisper/decoder_model_merged.onnx").unlink()
        arrive("decoder_model_merged.onnx")
        retrain(models / "whisper/decoder_model_merged.onnx")
        assert "encoder_model.onnx did not come with decoder_model_merged.onnx" in reason(daemon, "whisper")


def test_a_download_is_waited_for(models, tmp_path):
    copy_folders(models, "embedder")
    put(unfinished := models / "embedder/.cache/huggingface/download/onnx/x.incomplete")
    with serving(models, tmp_path) as daemon:
        assert "its download is under way" in daemon.entry("embedder", "LOADING")["reason"]
        unfinished.unlink()
        eventually(lambda: gives(daemon, MEAN))


def test_a_tokenizer_takes_over_only_with_its_graph(models, tmp_path):
    copy_folders(models, "embedder")
    folder = models / "embedder"
    with serving(models, tmp_path) as daemon:
        swap_two_words(folder / "tokenizer.json")
        assert "tokenizer.json has been replaced, and model.onnx has not" in reason(daemon)
        assert gives(daemon, MEAN)
    with serving(models, tmp_path) as daemon:
        assert gives(daemon, MEAN)
        retrain(folder / "onnx/model.onnx")
        eventually(lambda: not gives(daemon, MEAN))
        assert not isinstance(embedding(daemon), str)


def test_a_tokenizer_that_follows_its_graph_late_still_takes_over(models, tmp_path):
    copy_folders(models, "embedder")
    with serving(models, tmp_path) as daemon:
        retrain(models / "embedder/onnx/model.onnx")
        daemon.logged("version 1 is ready", 2)
        swap_two_words(models / "embedder/tokenizer.json")
        eventually(lambda: not gives(daemon, MEAN))


def test_a_tokenizer_that_comes_an_hour_after_its_graph_belongs_to_the_next_update():
    def snapshot(tokenizer, seconds, **fields):
        graph = FileRecord("graph", Status(1, 9, 10**18, 10**18))
        written = 10**18 + seconds * 10**9
        statuses = {"tokenizer.json": Status(2, 9, written, written)}
        sources = {"model.onnx": "graph", "tokenizer.json": tokenizer}
        return Snapshot(b"model.onnx", 1, sources, {"model.onnx": graph}, side_statuses=statuses, **fields)

    old = snapshot("old", -9, has_task=True, graph_came_ahead_ns=10**18)
    provenance = {"model.onnx": Provenance()}
    assert Update(old, snapshot("new", 3500), provenance).why_incomplete() is None
    assert "tokenizer.json has been replaced" in Update(old, snapshot("new", 3700), provenance).why_incomplete()


def test_a_broken_file_leaves_the_old_version_and_an_edited_one_takes_over(models, tmp_path):
    copy_folders(models, "embedder")
    pooling = models / "embedder/1_Pooling/config.json"
    put(config := tmp_path / "inferd.toml")
    with serving(models, tmp_path, f"--config={config}") as daemon:
        put(pooling, b'{"pooling_mode_cls')
        assert "its 1_Pooling/config.json cannot be read" in reason(daemon)
        assert gives(daemon, MEAN)
        put(pooling, b'{"pooling_mode": "cls"}')
        eventually(lambda: gives(daemon, MAKER["vectors"]["cls"][1]))

        put(config, b'[models.embedder]\nvariant = "quantized"\ntext.pooling = "mean"')
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: gives(daemon, MAKER["quantized_mean"][1]))


def test_folders_as_they_are_saved_linked_or_vouched_for(models, tmp_path):
    encodings = {"bom": "utf-8-sig", "wide": "utf-16"}
    copy_folders(models, **dict.fromkeys([*encodings, "vouched", "forged", "blobs"], "embedder"))
    for name, encoding in encodings.items():
        for file in (models / name).rglob("*.json"):
            file.write_text(file.read_text(), encoding, newline="\r\n")
    for name in ("vouched", "forged"):
        files = [file for file in (models / name).rglob("*.*") if "Pooling" not in str(file)]
        lines = (
            f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(models / name)}\n" for file in files
        )
        put(models / name / "onnx/model.sha256", "".join(lines).encode())
    swap_two_words(models / "forged/tokenizer.json")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted((models / "blobs").rglob("*.*"))):  # as in Hugging Face's cache
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    for name in ("one", "other"):
        shutil.copy(FOLDERS / "embedder_export/model.onnx", models / f"{name}.onnx")
    shutil.copy(FOLDERS / "embedder_export/tokenizer.json", models)

    with serving(models, tmp_path) as daemon:
        assert [name for name in (*encodings, "vouched", "blobs") if not gives(daemon, MEAN, name)] == []
        assert "tokenizer.json has the SHA-256" in embedding(daemon, "forged")
        assert "the tokenizer.json beside it may be another model's" in embedding(daemon, "one")
        assert daemon.get("/v2/models/one/ready").status == 200


def test_a_graph_is_served_whatever_lies_around_it(models, tmp_path):
    copy_folders(models, linked="embedder", looped="embedder")
    (tokenizer := models / "linked/tokenizer.json").rename(elsewhere := tmp_path / "tokenizer.json")
    tokenizer.symlink_to(elsewhere)
    (models / "looped/modules.json").unlink()
    (models / "looped/modules.json").symlink_to("modules.json")
    graph = (FOLDERS / "embedder_export/model.onnx").read_bytes()
    for name in ("model_en.onnx", "model_de.onnx", "onnx/model.onnx"):
        put(models / name, graph)
    shutil.copy(elsewhere, models)
    for file in (FOLDERS / "embedder_export").glob("*.*"):
        put(models / "triton/1" / file.name, file.read_bytes())

    with serving(models, tmp_path) as daemon:
        assert "only tensors: the model names '../tokenizer.json', which is a link" in embedding(daemon, "linked")
        assert "only tensors: cannot read ../modules.json" in embedding(daemon, "looped")
        assert "the tokenizer.json beside it may be another model's" in embedding(daemon, "model_en")
        assert "its folder has no tokenizer.json" in embedding(daemon, "onnx")
        put(models / "triton/2/model.onnx", graph)
        elsewhere.replace(tokenizer)
        eventually(lambda: daemon.get("/v2/models/triton/versions/2/ready").status == 200)
        eventually(lambda: gives(daemon, MEAN, "linked"))


def test_a_model_says_what_to_install(models, tmp_path):
    copy_folders(models, "embedder", "voice")
    put(tmp_path / "site/sitecustomize.py", b"import sys\nsys.modules['tokenizers'] = None")
    environment = {"PYTHONPATH": str(tmp_path / "site"), "PATH": str(tmp_path)}
    with serving(models, tmp_path, environment=environment) as daemon:
        assert embedding(daemon).endswith("needs tokenizers: install inferd with its extra, inferd[text]")
        refusal = daemon.request("POST", "/v1/audio/speech", {"model": "voice", "input": "Hello"}).error[1]
        assert "apt install espeak-ng" in refusal["message"]
        assert "inferd[text]" in daemon.log
        assert daemon.get("/v2/models/embedder/ready").status == 200


@pytest.fixture
def run(tmp_path, monkeypatch):
    def invoke(model, *arguments, text=None):
        flags = [f"--set=cache.dir={tmp_path}/cache"]
        result = CliRunner().invoke(commands, ["run", str(FOLDERS / model), *map(str, arguments), *flags], text)
        return result.stdout if result.exit_code == 0 else result.stderr or result.exception

    monkeypatch.setattr("inferd.compiler.model_file.confine_process", lambda cpus: None)
    monkeypatch.setattr("inferd.cli.offline.configure_logging", lambda level: None)
    return invoke


def test_the_command_runs_the_tasks_with_text(run):
    for model in ("embedder", "embedder/onnx/model.onnx"):
        data = json.loads(run(model, "see notes.json", "-", text=TEXT))["data"]
        np.testing.assert_allclose(data[1]["embedding"], MEAN, atol=1e-5)
    maker = recorded("reranker")
    results = json.loads(run("reranker", maker["query"], *maker["documents"][:2]))["results"]
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(maker["scores"][:2])[::-1], abs=1e-5)
    assert "give a query and then the documents" in run("reranker", "query")
    assert run("chat_genai", "Count to five.") == "One, two, three, four, five.\n"


@needs_espeak
def test_the_command_runs_the_tasks_with_sound(run, tmp_path):
    put(sound := tmp_path / "a.wav", encoded(tones.sound("two")))
    assert run("moonshine", sound) == "The door is open. Please close it.\n"
    assert run("whisper", sound, "--output", tmp_path / "a.srt") == ""
    assert "00:00:02,000 --> 00:00:03,500\nPlease close it." in (tmp_path / "a.srt").read_text()
    assert "--output must name a file that ends in one of .mp3" in run("voice", "Hello")
    assert run("voice", "Hello. Hello.", "--output", sound) == ""
    content = sound.read_bytes()
    assert int.from_bytes(content[40:44], "little") == len(content) - 44 > 2 * 2 * 4800


def test_the_command_says_what_a_folder_lacks(run, tmp_path):
    copy_folders(tmp_path, "chat")
    edit_json(tmp_path / "chat/config.json", max_position_embeddings=None)
    assert "set models.chat.text.max_tokens" in run(tmp_path / "chat", "Hello!")
    (tmp_path / "chat/tokenizer.json").unlink()
    assert "takes only tensors: its folder has no tokenizer.json" in run(tmp_path / "chat", "Hello!")
