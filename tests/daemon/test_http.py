"""The routes, byte by byte."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

LENGTH = "Inference-Header-Content-Length"


def body(data=(0,), datatype="FP32", shape=None, name="x", **rest):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}], **rest}


def binary(tail, size=None, datatype="FP32", shape=(1,), **rest):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size or len(tail)}}
    head = json.dumps({"inputs": [tensor], **rest}).encode()
    return head + tail, {LENGTH: str(len(head))}


def test_metadata(daemon):
    assert daemon.get("/v2/models/tflite_float/versions/1").json == {
        "name": "tflite_float",
        "versions": ["1"],
        "platform": "tflite",
        "inputs": [{"name": "image", "datatype": "FP32", "shape": [-1, 9, 8, 3]}],
        "outputs": [
            {"name": name, "datatype": "FP32", "shape": [-1, *shape]}
            for name, shape in zip("abcd", ([3, 3, 24], [5], [3, 3, 8], [3, 3, 8]), strict=True)
        ],
    }
    assert daemon.get("/v2/models/pte_methods:width").json["outputs"] == [
        {"name": "output_0", "datatype": "INT64", "shape": []}
    ]
    assert (daemon.get("/v2/health/live").json, daemon.get("/v2/health/ready").json) == (
        {"live": True},
        {"ready": True},
    )


def test_a_reply_names_its_model_version_and_request(daemon):
    assert daemon.infer("add one é", body([1, 2.5], id="first", model_name="ignored")).json == {
        "model_name": "add one é",
        "model_version": "1",
        "id": "first",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2], "data": [2, 3.5]}],
    }


@pytest.mark.parametrize(
    ("kind", "datatype", "data"),
    [
        ("BOOL", "BOOL", [True, False]),
        *((f"INT{bits}", f"INT{bits}", [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]) for bits in (8, 16, 32, 64)),
        *((f"UINT{bits}", f"UINT{bits}", [0, 2**bits - 1]) for bits in (8, 16, 32, 64)),
        ("FLOAT16", "FP16", [0.5, -65504]),
        ("BFLOAT16", "BF16", [0.5, -(2**100)]),
        ("FLOAT", "FP32", [math.inf, -math.inf, 0.25]),
        ("DOUBLE", "FP64", [0.1, 1e300]),
    ],
)
def test_every_datatype_survives_json(daemon, kind, datatype, data):
    (output,) = daemon.infer(f"echo_{kind}", body(data, datatype)).json["outputs"]
    assert (output["datatype"], output["data"]) == (datatype, data)


def test_nan_is_neither_refused_nor_lost(daemon):
    assert b'"data":[NaN]' in daemon.infer("echo_FLOAT", body([math.nan])).body


def test_outputs_are_chosen_ordered_and_encoded_one_by_one(daemon):
    outputs = [{"name": "probabilities"}, {"name": "digit", "parameters": {"binary_data": False}}]
    request = body(np.zeros((1, 8, 8)).tolist(), shape=[1, 8, 8], name="image", outputs=outputs)
    reply = daemon.infer("digits", request | {"parameters": {"binary_data_output": True}})
    length = int(reply.headers[LENGTH])
    first, second = json.loads(reply.body[:length])["outputs"]
    assert first["parameters"] == {"binary_data_size": 40}
    assert second["data"] == [np.frombuffer(reply.body[length:], np.float32).argmax()]


def test_large_and_small_tensors_follow_each_other(daemon):
    for count in (5_000_000, 3, 400_000, 5_000_001):
        x = np.arange(count, dtype=np.float32)
        reply = daemon.infer("add one é", *binary(x.tobytes(), shape=[count], parameters={"binary_data_output": True}))
        assert reply.body[int(reply.headers[LENGTH]) :] == (x + 1).tobytes()


def test_concurrent_requests_get_their_own_answers(daemon):
    def ask(number):
        return daemon.infer("add one é", body([number] * (number % 40 + 1))).json["outputs"][0]["data"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(200))) == [[number + 1] * (number % 40 + 1) for number in range(200)]


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ("echo_FLOAT", b"", "not valid JSON"),
        ("echo_FLOAT", b'{"inputs": [', "not valid JSON"),
        ("echo_FLOAT", b"\xff\xfe\xfd", "not valid JSON"),
        ("echo_FLOAT", b"[" * 100_000, "nested more than 64 deep"),
        ("echo_FLOAT", [], "Expected `object`, got `array`"),
        ("echo_FLOAT", {}, "missing inputs ['x']"),
        ("echo_FLOAT", {"inputs": [{"name": "x"}]}, "invalid input 'x': Object missing required field `datatype`"),
        ("echo_FLOAT", {"inputs": body()["inputs"] * 2}, "input 'x' is given twice"),
        ("echo_FLOAT", body(name="x\x1b"), "unknown input 'x\\x1b'"),
        ("echo_FLOAT", body(name="z"), "unknown input 'z': the model has ['x']"),
        ("echo_FLOAT", body(name="\ud800"), "unknown input"),
        ("echo_FLOAT", body(id="\ud800"), "the id is not valid Unicode"),
        ("echo_FLOAT", body(outputs=[{"name": "z"}]), "unknown output 'z': the model has ['y']"),
        ("echo_FLOAT", body(datatype="FP64"), "input 'x': expected datatype FP32, got FP64"),
        ("echo_FLOAT", body(shape=[1, 1]), "input 'x': expected shape [-1], got [1, 1]"),
        ("echo_FLOAT", body(shape=[-1]), "input 'x': expected shape [-1], got [-1]; sizes must not be negative"),
        ("echo_FLOAT", body(shape=[2**62]), "input 'x': the shape [4611686018427387904] is too large"),
        ("echo_FLOAT", body(shape=[3]), "input 'x': shape [3] has 3 elements, got 1"),
        ("echo_FLOAT", body([[1], [2]]), "input 'x': expected FP32 values, got a nested value"),
        ("echo_FLOAT", body(parameters={"\ud800": 1}), "a key is not valid Unicode"),
        ("pte_aten_attention", (bytes(4), {LENGTH: "0"}), "needs a model with one input"),
        ("echo_FLOAT", (b"{}", {"Content-Encoding": "lz4"}), "expected one of identity, gzip, deflate, got 'lz4'"),
        ("echo_FLOAT", body(["1"]), "input 'x': expected FP32 values, got \"1\""),
        ("echo_FLOAT", body([None]), "expected FP32 values, got null"),
        ("echo_FLOAT", body([True]), "expected FP32 values, got true"),
        ("echo_FLOAT", body([1, 1e39]), "input 'x': 1e+39 does not fit FP32"),
        ("echo_FLOAT", body([10**400]), "does not fit FP32"),
        ("echo_FLOAT", json.dumps(body([7])).replace("7", "1e999"), "1e999 is out of range"),
        ("echo_BFLOAT16", body([1e39], "BF16"), "does not fit BF16"),
        ("echo_UINT8", body([200, -1], "UINT8"), "input 'x': -1 does not fit UINT8"),
        ("echo_INT8", body([-128, 128], "INT8"), "input 'x': 128 does not fit INT8"),
        ("echo_INT8", body([1.5], "INT8"), "expected INT8 values, got 1.5"),
        ("echo_FLOAT", body(None, shape=[1]), "expected either 'data' or the parameter 'binary_data_size'"),
        ("echo_FLOAT", binary(bytes(3)), "input 'x': FP32[1] has 4 bytes, got 3"),
        ("echo_FLOAT", binary(bytes(3), 4), "input 'x': expected 4 bytes after the JSON, got 3"),
        ("echo_FLOAT", binary(bytes(5), 4), "1 bytes more"),
        ("echo_BOOL", binary(b"\x02", datatype="BOOL"), "must be 0 or 1, got 2"),
        ("echo_FLOAT", (b"{}", {LENGTH: "3"}), "expected at most the body's 2 bytes, got '3'"),
        ("echo_FLOAT", (b"not gzip", {"Content-Encoding": "gzip"}), "cannot read the body"),
        (
            "echo_FLOAT",
            body(outputs=[{"name": "y", "parameters": {"classification": -1}}]),
            "invalid output 'y'",
        ),
        ("echo_FLOAT", body(parameters={"priority": -1}), "Expected `int` >= 0 - at `$.parameters.priority`"),
        ("echo_FLOAT", body(parameters={"timeout": 0.5}), "Expected `int`, got `float` - at `$.parameters.timeout`"),
        ("echo_FLOAT", body(parameters={"sequence_start": True}), "need a sequence_id"),
        ("digits", body([[[0] * 8] * 4] * 2, shape=[1, 8, 8], name="image"), "nested, and not in the shape [1, 8, 8]"),
        ("pte_free_dimensions", body([1, 99], "INT64", [1, 2], "input_0"), "index 99 is out of range for a size of 12"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_that_says_what_is_wrong(daemon, model, content, message):
    status, error = daemon.infer(model, *(content if isinstance(content, tuple) else [content])).error
    assert status == 400
    assert message in error


@pytest.mark.parametrize(
    ("method", "path", "status", "message"),
    [
        ("GET", "/v2/models/nothing", 404, "unknown model 'nothing'"),
        ("GET", "/v2/models/digits/versions/2/ready", 404, "unknown model 'digits', version 2"),
        ("POST", "/v2/models/pte_methods:nothing/infer", 404, "no method 'nothing', only decode, encode, width"),
        ("GET", "/v3", 404, "Not Found: GET /v3"),
        ("GET", "/v2/models/digits/infer", 405, "Method Not Allowed"),
        ("POST", "/v2/models/pte_refused/infer", 503, "unsupported operator aten::_adaptive_avg_pool2d_backward"),
    ],
)
def test_other_errors(daemon, method, path, status, message):
    got, error = daemon.request(method, path).error
    assert got == status
    assert message in error


def test_a_body_over_the_limit(daemon):
    status, error = daemon.infer("digits", bytes(32 * 2**20 + 1)).error
    assert (status, error) == (413, "the body is over 33554432 bytes (server.max_request_size)")


def test_the_index_can_list_only_what_is_ready(daemon):
    ready = daemon.request("POST", "/v2/repository/index", {"ready": True}).json
    assert [entry["name"] for entry in daemon.index() if entry not in ready] == ["pte_refused"]


def test_the_plan_counts_at_the_shapes_of_the_last_request(daemon):
    daemon.infer("digits", body([0] * 3 * 64, shape=[3, 8, 8], name="image"))
    steps = daemon.get("/v2/models/digits/plan").json["steps"]
    assert [(step["driver"], step["operations"], step["macs"], step["reason"]) for step in steps] == [
        ("xnnpack", 4, 3 * (64 * 64 + 64 * 10), "the first driver that supports it"),
        ("reference", 1, 0, "not on xnnpack: it has no arg_max"),
    ]


def test_metrics_count_by_model_version_and_driver(daemon):
    def scrape():
        families = text_string_to_metric_families(daemon.get("/metrics").body.decode())
        return {(sample.name, *sorted(sample.labels.values())): sample.value for f in families for sample in f.samples}

    before = scrape()
    for name in ("image", "image", "wrong"):
        daemon.infer("digits", body([0] * 64, shape=[1, 8, 8], name=name))
    daemon.infer("made up", body())
    after = scrape()
    changes = {key: value - before.get(key, 0) for key, value in after.items() if value != before.get(key, 0)}
    assert {key: change for key, change in changes.items() if key[0].endswith(("_total", "_count"))} == {
        ("inferd_requests_total", "1", "200", "digits"): 2,
        ("inferd_requests_total", "1", "400", "digits"): 1,
        ("inferd_runs_total", "1", str(int(after["inferd_cores",])), "digits"): 2,
        ("inferd_request_duration_seconds_count", "1", "digits"): 2,
        ("inferd_queue_duration_seconds_count", "1", "digits"): 2,
        ("inferd_compute_duration_seconds_count", "1", "digits", "xnnpack"): 2,
        ("inferd_compute_duration_seconds_count", "1", "digits", "reference"): 2,
    }
    assert (after["inferd_model_ready", "1", "digits"], after["inferd_model_ready", "1", "pte_refused"]) == (1, 0)
