"""The ways to see a daemon: its OpenAPI document, `inferd status`, the dashboard and the alerts."""

import json
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import jsonschema
import openapi_spec_validator
import pytest
from click import unstyle
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from inferd.cli.commands import commands
from inferd.protocols.http.routes import make_router
from support import tones
from support.daemon import put, request_of, serving
from support.folders import copy_folders, encoded, form_of
from support.heads import FORMS
from support.models import ROOT, adder
from support.vision import onnx_detector, picture, saved

HOSTILE = "<img src=x onerror=alert(1)>"
LONG = "yolov8n-seg-front-door-camera-int8"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("overview")) / "models"
    files = {"adder": adder(1), "yolo": onnx_detector(), "yunet": FORMS["yunet"][1], HOSTILE: b"no model"}
    for name, content in files.items():
        put(models / f"{name}.onnx", content)
    for version in (1, 2):
        put(models / f"{LONG}/{version}/model.onnx", adder(version))
    copy_folders(models, "embedder", "reranker", "chat", "whisper", "voice")
    with serving(models, scratch, "server.shared_memory=true") as running:
        for _ in range(3):
            running.amount("adder")
        running.infer("adder", {"inputs": []})
        yield running


def status_of(daemon, *flags, terminal_width=None):
    terminal = {"TTY_COMPATIBLE": "1" if terminal_width else "0", "COLUMNS": str(terminal_width or 80), "TERM": "xterm"}
    return unstyle(CliRunner().invoke(commands, ["status", f"127.0.0.1:{daemon.port}", *flags], env=terminal).stdout)


def test_status_as_json_and_as_a_table(daemon):
    status = partial(status_of, daemon)
    rows = {row["name"]: row for row in json.loads(status("--json"))["models"]}
    assert {"state": "READY", "drivers": ["xnnpack"], "requests": 4, "failures": 1}.items() <= rows["adder"].items()
    assert 0 < rows["adder"]["p50_seconds"] <= rows["adder"]["p99_seconds"]
    assert re.search(r"adder +1 +READY +xnnpack +4 +1 ", status())
    assert re.search(r"adder, version 1: last error at .*missing inputs", status())
    assert f"{HOSTILE}, version 1: " in status()


@pytest.mark.parametrize(("width", "tables"), [(None, 1), (80, 2), (120, 1)])
def test_status_keeps_names_and_figures_whole(daemon, width, tables):
    text = status_of(daemon, terminal_width=width)
    assert len(re.findall(rf"^{LONG} +2 ", text, re.MULTILINE)) == tables
    assert re.search(r"^adder +1 .* 4 +1 +[\d.]+ +[\d.]+ +[\d.]+ +\d+$", text, re.MULTILINE)
    assert not width or max(map(len, text.splitlines())) <= width


def test_status_tells_a_superseded_version_from_a_fault(daemon):
    rows = {(row["name"], row["version"]): row for row in daemon.get("/v1/status").json["models"]}
    assert [key for key, row in rows.items() if row["failed"]] == [(HOSTILE, "1")]
    assert rows[LONG, "1"]["state"] == "UNAVAILABLE"
    assert re.search(rf"{LONG} +1 +INACTIVE", status_of(daemon))
    assert re.search(rf"{re.escape(HOSTILE)} +1 +UNAVAILABLE", status_of(daemon))


def test_status_tells_where_to_put_the_first_model(models, tmp_path):
    with serving(models, tmp_path) as daemon:
        assert f"no model in {models}\ncopy a model's file there (.pte, .tflite, .onnx)" in status_of(daemon)


def test_status_with_no_daemon(tmp_path):
    result = CliRunner().invoke(commands, ["status", f"unix:{tmp_path}/socket"])
    assert (result.exit_code, "no daemon answers on unix:" in result.stderr) == (1, True)


def test_the_openapi_document_is_valid_and_has_exactly_the_routes(daemon):
    openapi_spec_validator.validate(document := daemon.get("/openapi.json").json)
    service = MagicMock()
    assert {path: {*map(str.upper, methods)} for path, methods in document["paths"].items()} == {
        path: set(methods) for path, methods in make_router(service, MagicMock()).routes.items()
    }


def test_every_route_answers_as_the_document_says(daemon):
    document, photo = daemon.get("/openapi.json").json, saved(picture())
    put(key := Path("/dev/shm", f"inferd-test-{os.getpid()}"), bytes(8))
    bodies = {"infer": request_of(1), "register": {"key": key.name, "byte_size": 8}}
    bodies |= dict.fromkeys(("predict", "detection", "face", "{name}"), photo)
    bodies |= {
        "/v1/embeddings": {"model": "embedder", "input": "Hello"},
        "/v1/rerank": {"model": "reranker", "query": "a", "documents": ["b"], "return_documents": True},
        "/v1/chat/completions": {"model": "chat", "messages": [{"role": "user", "content": "Hello!"}]},
        "/v1/completions": {"model": "chat", "prompt": "Hello"},
        "/v1/audio/speech": {"model": "voice", "input": "Hello"},
    }
    sound, form_type = form_of(encoded(tones.sound("hello")), model="whisper", response_format="verbose_json")
    bodies |= dict.fromkeys(("transcriptions", "translations"), sound)
    operations = [(path, *entry) for path, methods in document["paths"].items() for entry in methods.items()]

    def check(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": document["components"]})

    try:
        for path, method, operation in sorted(
            operations, key=lambda each: ("unreg" in each[0], "/register" not in each[0])
        ):
            body = bodies.get(path, bodies.get(path.rpartition("/")[2])) if method == "post" else None
            if isinstance(body, dict):
                check(body, operation["requestBody"]["content"])
            name = "yolo" if body is photo else "nothing" if path.endswith("unload") else "adder"
            name = "chat" if path == "/v1/models/{name}" else name
            headers = form_type if body is sound else None
            reply = daemon.request(method.upper(), path.format(name=name, version=1), body, headers)
            content = operation["responses"]["200"]["content"]
            assert (reply.status, reply.headers.get_content_type() in content) == (200, True), (path, reply.body)
            if "application/json" in content:
                check(reply.json, content)
            if "{version}" in path:
                refusal = daemon.request(method.upper(), path.format(name=name, version=9), body)
                check(refusal.json, operation["responses"]["default"]["content"])
    finally:
        key.unlink()


@pytest.mark.parametrize("file", ["monitoring/grafana.json", "monitoring/alerts.yml", "docs/metrics.md"])
def test_the_metrics_that_are_named_exist(daemon, file):
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_bucket", "_sum", "_count"]}
    families = [*text_string_to_metric_families(daemon.get("/metrics").body.decode())]
    named = set(re.findall(r"inferd_\w+", (ROOT / file).read_text()))
    assert named
    assert named <= {family.name + suffix for family in families for suffix in suffixes[family.type]}
    if file.startswith("docs"):
        assert len(named) == len(families)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_prometheus_takes_the_metrics_the_alerts_and_the_dashboard_s_queries(daemon, tmp_path):
    panels = json.loads((ROOT / "monitoring/grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    put(tmp_path / "queries.yml", json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}).encode())
    subprocess.run(["promtool", "check", "rules", ROOT / "monitoring/alerts.yml", tmp_path / "queries.yml"], check=True)
    subprocess.run(["promtool", "check", "metrics"], input=daemon.get("/metrics").body, check=True)
