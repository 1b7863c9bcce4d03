"""The ways to see a daemon: its OpenAPI document, `inferd status`, the page, the dashboard and the alerts."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest.mock import MagicMock

import jsonschema
import openapi_spec_validator
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from inferd.cli.commands import commands
from inferd.protocols.http.routes import make_router
from support.browser import chromium_page
from support.daemon import put, request_of, serving
from support.models import ROOT, adder
from support.vision import NAMES, onnx_detector, picture, saved

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("overview")) / "models"
    for name, content in {"adder": adder(1), "yolo": onnx_detector(), HOSTILE: b"no model"}.items():
        put(models / f"{name}.onnx", content)
    with serving(models, scratch, "server.shared_memory=true") as running:
        for _ in range(3):
            running.amount("adder")
        running.infer("adder", {"inputs": []})
        yield running


def test_status_as_json_and_as_a_table(daemon):
    def status(*flags):
        return CliRunner().invoke(commands, ["status", f"127.0.0.1:{daemon.port}", *flags]).stdout

    rows = {row["name"]: row for row in json.loads(status("--json"))["models"]}
    assert {"state": "READY", "drivers": ["xnnpack"], "requests": 4, "failures": 1}.items() <= rows["adder"].items()
    assert 0 < rows["adder"]["p50_seconds"] <= rows["adder"]["p99_seconds"]
    assert re.search(r"adder +1 +READY +xnnpack +4 +1 ", status())
    assert re.search(r"adder, version 1: last error at .*missing inputs", status())
    assert f"{HOSTILE}, version 1: " in status()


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
    bodies |= dict.fromkeys(("predict", "detection", "{name}"), photo)
    operations = [(path, *entry) for path, methods in document["paths"].items() for entry in methods.items()]

    def check(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": document["components"]})

    try:
        for path, method, operation in sorted(
            operations, key=lambda each: ("unreg" in each[0], "/register" not in each[0])
        ):
            body = bodies.get(path.rpartition("/")[2]) if method == "post" else None
            if isinstance(body, dict):
                check(body, operation["requestBody"]["content"])
            name = "yolo" if body is photo else "nothing" if path.endswith("unload") else "adder"
            reply = daemon.request(method.upper(), path.format(name=name, version=1), body)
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


@pytest.fixture
def page():
    with chromium_page() as opened:
        yield opened


def test_the_page_is_live_and_shows_a_photo_s_result(daemon, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address := f"http://127.0.0.1:{daemon.port}/")
    expect(page.locator("tbody tr", has_text=HOSTILE)).to_contain_text("UNAVAILABLE")
    put(daemon.models / "later.onnx", adder(1))
    expect(page.locator("tbody tr", has_text="later")).to_contain_text("READY")

    page.get_by_role("button", name="yolo").click()
    expect(page.locator("#plan")).to_contain_text("xnnpack")
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture())})
    expect(page.locator("#found li")).to_have_text([f"{NAMES[1]}: 0.90", f"{NAMES[0]}: 0.60"])
    expect(page.locator("#picture")).to_be_visible()
    expect(page.locator("#plot .p50")).to_have_attribute("points", re.compile(r"\d"))
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.locator("#outcome")).to_contain_text("expected a JPEG")
    assert all(url.startswith(address) for url in asked)


def test_the_page_asks_for_the_token(models, tmp_path, page):
    put(models / "adder.onnx", adder(1))
    put(tmp_path / "token", b"sesame")
    with serving(models, tmp_path, "server.token_file=token") as daemon:
        page.goto(f"http://127.0.0.1:{daemon.port}/")
        for token, result in (("barley", "that token is wrong"), ("sesame", "1 of 1 versions served")):
            page.fill("#token", token)
            page.get_by_role("button", name="Connect").click()
            expect(page.locator("#summary")).to_contain_text(result)
