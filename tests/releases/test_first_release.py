"""What was written to release 0.1.0 keeps working: its examples, routes, metrics, flags, Python API and driver."""

import importlib
import json
import os
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from releases.frozen import DIGITS, FIRST, MANUAL, SEVEN, WEIGHTS, assert_keeps, table
from support.daemon import put, request_of
from support.example_driver import conformance
from support.models import assert_close, recorded_cases
from support.vision import NAMES, box_of, saved

README = MANUAL["readme"]
PLAN = json.loads(MANUAL["http"]["plan"])
ROUTES = table("routes.toml")
SEVEN_PIXELS = np.float32(json.loads(SEVEN)["inputs"][0]["data"]).reshape(1, 8, 8)


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client:
        yield client


def probabilities(image):
    return onnxruntime.InferenceSession(DIGITS).run(["probabilities"], {"image": image})[0]


def best_class(client, model):
    image = triton.InferInput("image", [1, 8, 8], "FP32").set_data_from_numpy(SEVEN_PIXELS)
    wanted = triton.InferRequestedOutput("probabilities", class_count=1)
    return client.infer(model, [image], outputs=[wanted]).as_numpy("probabilities")


def step_of_counter(daemon, inputs, **parameters):
    tensors = [
        {"name": f"input_{index}", "datatype": datatype, "shape": x.shape, "data": x.tolist()}
        for index, (datatype, x) in enumerate(zip(("FP32", "INT64"), inputs, strict=True))
    ]
    return daemon.infer("counter", {"inputs": tensors, "parameters": parameters})


def test_the_readme_s_request_and_run_print_its_answer(shell):
    assert shell(README["infer"]) == README["answer"]
    assert json.loads(shell(README["run"])) == json.loads(README["answer"])


def test_the_readme_s_status_and_explain(shell, daemon):
    assert re.search(r"digits +1 +READY +xnnpack", shell(f"{README['status']} 127.0.0.1:{daemon.port}"))
    assert re.search(r"reference[\s\S]*no\s+arg_max", shell(README["explain"]))


def test_the_json_of_the_commands(shell, daemon):
    rows = json.loads(shell(f"inferd status 127.0.0.1:{daemon.port} --json"))["models"]
    counts = ("requests", "failures", "requests_per_second", "p50_seconds", "p99_seconds", "last_error")
    row = {"version": "1", "state": "READY", "reason": None, "drivers": ["xnnpack"], "takes_pictures": True}
    assert_keeps(row | dict.fromkeys(counts, "*"), next(row for row in rows if row["name"] == "detector"))

    explained = json.loads(shell(f"{README['explain']} --json --profile --method forward"))
    assert_keeps({key: value for key, value in PLAN.items() if key != "version"}, explained)
    assert sum(row["macs"] for row in explained["profile"]) == 4736

    measured = json.loads(shell("inferd bench examples/models/digits.onnx --seconds 0.01 --json"))
    assert measured["shapes"] == [[1, 8, 8]]
    times = {"threads": "*", "runs": "*", "runs_per_second": "*", "seconds": dict.fromkeys(("p50", "p90", "p99"), "*")}
    assert_keeps(times, next(row for row in measured["drivers"] if row["driver"] == "xnnpack"))


def test_run_takes_and_saves_arrays(shell, home):
    np.save(home / "seven.npy", SEVEN_PIXELS)
    shell("inferd run examples/models/digits.onnx image=seven.npy --output outputs.npz")
    with np.load(home / "outputs.npz") as outputs:
        assert_close([outputs["probabilities"]], [probabilities(SEVEN_PIXELS)], 1e-5)


@pytest.mark.parametrize(("command", "flags"), table("flags.toml").items())
def test_a_command_has_its_flags(shell, command, flags):
    assert {*flags} <= {*re.findall(r"(?m)^  (--[\w-]+)", shell(f"inferd {command} --help"))}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_answers_as_it_did(daemon, home, route):
    method, path = route.split()
    old = ROUTES[route]
    body = (home / old["body"]).read_bytes() if "body" in old else None
    for each in {path, re.sub(r"/models/(digits|detector)", r"\g<0>/versions/1", path)}:
        reply = daemon.request(method, each, body)
        assert reply.status == old.get("status", 200), reply.body
        assert_keeps(old["reply"], reply.json)


def test_the_plan_is_the_documented_one(daemon):
    assert_keeps(PLAN, daemon.get("/v2/models/digits/plan").json)


def test_the_status_page_and_the_extensions(daemon):
    assert daemon.get("/").headers.get_content_type() == "text/html"
    extensions = {"binary_tensor_data", "classification", "logging", "model_configuration", "model_repository"}
    extensions |= {"schedule_policy", "sequence", "sequence(string_id)", "statistics", "system_shared_memory"}
    assert extensions <= {*daemon.get("/v2").json["extensions"]}


def test_the_repository_routes_and_the_set_on_the_config_page(daemon, client):
    client.unload_model("bert")
    assert daemon.entry("bert", "UNAVAILABLE")["reason"]
    client.load_model("bert")
    assert {"name": "bert", "version": "1", "state": "READY"} in client.get_model_repository_index()
    assert daemon.amount("bert") == 1
    assert [step["driver"] for step in daemon.get("/v2/models/bert/plan").json["steps"]] == ["reference"]


def test_the_log_settings_can_be_changed(client):
    assert client.update_log_settings({"log_verbose_level": 1})["log_verbose_level"] == 1
    assert client.update_log_settings({"log_verbose_level": 0})["log_verbose_level"] == 0


def test_an_input_in_shared_memory(client):
    put(segment := Path("/dev/shm", f"inferd-release-{os.getpid()}"), SEVEN_PIXELS.tobytes())
    try:
        client.register_system_shared_memory("seven", f"/{segment.name}", SEVEN_PIXELS.nbytes)
        assert [region["name"] for region in client.get_system_shared_memory_status()] == ["seven"]
        image = triton.InferInput("image", [1, 8, 8], "FP32").set_shared_memory("seven", SEVEN_PIXELS.nbytes)
        assert client.infer("digits", [image]).as_numpy("digit").tolist() == [7]
        client.unregister_system_shared_memory("seven")
        assert client.get_system_shared_memory_status() == []
    finally:
        segment.unlink()


def test_the_example_for_tritonclient(daemon):
    source = (FIRST / "tritonclient_example.py").read_text().replace("127.0.0.1:8000", f"127.0.0.1:{daemon.port}")
    printed = []
    exec(source, {"print": printed.append})
    assert_close(printed, [probabilities(np.eye(8, dtype=np.float32)[None])], 1e-5)


def test_the_example_for_python(shell):
    inputs, digit = shell(f"{sys.executable} {FIRST / 'embedded_example.py'}").splitlines()
    assert re.search(r"name='image'.*float32.*shape=\(None, 8, 8\)", inputs)
    assert digit == "[1]"


@pytest.mark.parametrize(("module", "names"), table("python_names.toml").items())
def test_a_module_has_its_public_names(module, names):
    found = importlib.import_module(module)
    assert names.keys() <= {*found.__all__}
    for name, members in names.items():
        value = getattr(found, name)
        fields = {field for base in getattr(value, "__mro__", ()) for field in getattr(base, "__annotations__", ())}
        assert [each for each in members if not hasattr(value, each) and each not in fields] == [], name


def test_the_examples_for_pictures(shell, home):
    served = json.loads(shell(MANUAL["pictures"]["predict"]))["predictions"]
    assert [(each["label"], box_of(each)) for each in served] == [(NAMES[i], (200, 80, 440, 280)) for i in (1, 0)]
    assert json.loads(shell(MANUAL["pictures"]["run"]))["predictions"] == served
    with Image.open(home / "boxes.png") as drawn, Image.open(home / "street.jpg") as photo:
        assert drawn.getpixel((320, 279)) != photo.getpixel((320, 279))
        assert drawn.getpixel((320, 200)) == photo.getpixel((320, 200))


def test_numbered_labels(daemon):
    best, *_ = daemon.predict("colours", saved(Image.new("RGB", (8, 8), "blue"))).predictions
    assert best == {"label": "blue", "index": 2, "confidence": 1}


def test_a_model_with_external_data_and_checksums(daemon):
    assert daemon.infer("summed", request_of(1, 1, shape=[1, 2])).data == [5, 7, 9]


def test_a_config_pbtxt_keeps_its_meaning(shell, client):
    assert client.get_model_metadata("triton")["versions"] == ["2", "3"]
    assert client.get_model_config("triton")["max_batch_size"] == 8
    settings = tomllib.loads(shell("inferd check-config inferd.toml --set repository.path=models"))["models"]
    assert_keeps({"max_batch": 8, "batch_delay": pytest.approx(100e-6)}, settings["triton"])
    assert best_class(client, "triton").item().endswith(b":7:seven")


def test_upgrade_step_a_config_pbtxt_keeps_one_list_of_classes(daemon, client):
    """CHANGELOG.md records that a model whose tensors all have a free first axis now gives a list for each row."""
    assert best_class(client, "digits").shape == (1, 1)
    step = b"""
        max_batch_size: 0
        input [{ name: "image" data_type: TYPE_FP32 dims: [-1, 8, 8] }]
        output [{ name: "digit" data_type: TYPE_INT64 dims: [-1] }]
        output [{ name: "probabilities" data_type: TYPE_FP32 dims: [-1, 10] }]
    """
    put(daemon.models / "upgraded/config.pbtxt", step)
    put(daemon.models / "upgraded/model.onnx", DIGITS.read_bytes())
    client.load_model("upgraded")
    (only,) = best_class(client, "upgraded")
    assert only.endswith(b":7")
    assert_keeps({"max_batch_size": 0, "input": [{"dims": [-1, 8, 8]}]}, client.get_model_config("upgraded"))


def test_upgrade_step_a_sequence_begins_with_sequence_start(daemon):
    """CHANGELOG.md records that a first request without it, which used to start the sequence, is now a 400."""
    tolerance, cases = recorded_cases("pte_state")
    status, error = step_of_counter(daemon, cases[0][1], sequence_id="door").error
    assert (status, "sequence_start" in error) == (400, True)
    for index, (_, inputs, wanted) in enumerate(cases):
        start = {"sequence_start": True} if index == 0 else {}
        reply = step_of_counter(daemon, inputs, sequence_id="door", sequence_end=index == len(cases) - 1, **start)
        assert_close([np.float32(reply.data)], [wanted[0].ravel()], tolerance)


def test_the_metrics_have_their_names_types_and_labels(daemon):
    inputs = recorded_cases("pte_state")[1][0][1]
    assert step_of_counter(daemon, inputs, sequence_id=1, sequence_start=True).status == 200
    assert step_of_counter(daemon, inputs, sequence_id=2, sequence_start=True).status == 503
    text = daemon.get("/metrics").body.decode()
    assert step_of_counter(daemon, inputs, sequence_id=1, sequence_end=True).status == 200

    old = table("metrics.toml")
    types = dict(re.findall(r"(?m)^# TYPE (\w+) (\w+)", text))
    assert_keeps({name: metric["type"] for name, metric in old.items()}, types)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    labels = {sample.name.removesuffix("_count"): {*sample.labels} for sample in samples}
    only_after_faults = {"inferd_fallbacks_total", "inferd_worker_deaths_total"}
    assert_keeps({name: {*old[name]["labels"]} for name in old.keys() - only_after_faults}, labels)


def test_the_example_driver_computes_through_the_daemon(daemon):
    x = np.float32([2, -1])
    assert daemon.infer("dense", request_of(*x.tolist(), shape=[1, 2])).data == np.maximum(x @ WEIGHTS, 0).tolist()
    assert [step["driver"] for step in daemon.get("/v2/models/dense/plan").json["steps"]] == ["example"]


def test_the_example_driver_passes_today_s_cases(site):
    status, right, wrong = conformance(site)
    assert (status, wrong, right >= 9) == (0, 0, True)


def test_the_example_driver_shares_a_model_with_xnnpack(shell):
    steps = json.loads(shell(f"{MANUAL['drivers']['explain']} --json"))["steps"]
    assert {step["driver"] for step in steps} == {"example", "xnnpack"}
