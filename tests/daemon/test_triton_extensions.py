"""Triton's extensions and its model repository, through the unmodified clients."""

import asyncio
import json
import os
import uuid
from pathlib import Path

import kserve
import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException, shared_memory

from support.daemon import eventually, put, serving
from support.models import adder
from support.vision import colour_classifier

CONFIG = """\ufeff# As Triton's own examples have it.
name: "colours"
platform: "onnxruntime_onnx"
max_batch_size: 4
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, 8, 8 ] } ]
output [
  {
    name: "y"
    data_type: TYPE_FP32
    dims: [ 3 ]
    label_filename: "colour names.txt"
  }
]
version_policy: { specific: { versions: [1, 2] } }
dynamic_batching { max_queue_delay_microseconds: 100 preferred_batch_size: [ 2, 4 ] }
instance_group [ { count: 2, kind: KIND_CPU } ]
""".replace("\n", "\r\n")
COLOURS = np.float32([[1, 3, 2], [9, 8, 7]])[..., None, None] * np.ones((8, 8), np.float32)
X = np.float32([5, 7, 6])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("triton")) / "models"
    for version in (1, 2, 3):
        put(models / f"colours/{version}/model.onnx", colour_classifier())
    put(models / "colours/config.pbtxt", CONFIG.encode())
    put(models / "colours/colour names.txt", b"red\ngreen\nblue\n")
    put(models / "adder.onnx", adder(1))
    with serving(models, scratch, "server.shared_memory=true") as running:
        yield running


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as connected:
        yield connected


@pytest.fixture
def region(client):
    key = f"/inferd-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("region", key, 64)
    client.register_system_shared_memory("region", key, 56, offset=8)
    yield handle, key
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def tensor(x):
    return [triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)]


def add_in_region(client, offset=0, output_size=12):
    x, y = triton.InferInput("x", [3], "FP32"), triton.InferRequestedOutput("y")
    x.set_shared_memory("region", 12, offset)
    y.set_shared_memory("region", output_size, 16)
    return client.infer("adder", [x], outputs=[y])


def test_a_triton_repository_serves_as_it_is(daemon, client):
    assert client.get_model_metadata("colours")["versions"] == ["1", "2"]
    config = client.get_model_config("colours")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [3, 8, 8])
    assert config["dynamic_batching"] == {"max_queue_delay_microseconds": 100}
    assert not {"dynamic_batching", "sequence_batching"} & client.get_model_config("adder").keys()
    put(daemon.models / "later.onnx", adder(1))
    daemon.entry("later", "READY")
    assert daemon.log.count("are ignored: dynamic_batching.preferred_batch_size, instance_group\n") == 1


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    def classes(model, x, count):
        result = client.infer(model, tensor(x), outputs=[triton.InferRequestedOutput("y", binary, count)])
        return np.char.decode(result.as_numpy("y").astype(bytes)).tolist()

    assert classes("colours", COLOURS, 2) == [
        ["3.000000:1:green", "2.000000:2:blue"],
        ["9.000000:0:red", "8.000000:1:green"],
    ]
    assert classes("adder", X, 9) == ["8.000000:1", "7.000000:2", "6.000000:0"]


def test_statistics_count_rows_runs_and_failures(client):
    client.infer("colours", tensor(COLOURS), "1")
    with pytest.raises(InferenceServerException):
        client.infer("colours", tensor(X), "1")
    (stats,) = client.get_inference_statistics("colours", "1")["model_stats"]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 2, 1)
    durations = stats["inference_stats"]
    assert [durations[key]["count"] for key in ("success", "fail", "queue", "compute_infer")] == [1, 1, 1, 1]
    assert 0 < durations["compute_infer"]["ns"] < durations["success"]["ns"]
    assert {"colours", "adder"} <= {each["name"] for each in client.get_inference_statistics()["model_stats"]}


def test_load_and_unload(daemon, client):
    for version in (1, 2):
        put(daemon.models / f"new/{version}/model.onnx", adder(version))
    client.load_model("new")
    assert daemon.amount("new") == 2
    client.unload_model("new")
    assert not client.is_model_ready("new")
    assert set(daemon.states("new").values()) == {"UNAVAILABLE"}
    client.load_model("new", config=json.dumps({"version_policy": {"specific": {"versions": [1]}}}))
    assert daemon.amount("new") == 1
    client.unload_model("unknown")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unknown", {}, r"\[404\] unknown model"),
        ("broken", {}, r"\[400\] model 'broken' is not loaded"),
        ("adder", {"config": "{"}, r"\[400\]"),
        ("adder", {"config": "{}", "files": {"file:1/model.onnx": b"x"}}, "cannot be uploaded"),
    ],
)
def test_a_load_that_fails_says_so(daemon, client, name, options, message):
    put(daemon.models / "broken.onnx", b"no model")
    with pytest.raises(InferenceServerException, match=message):
        client.load_model(name, **options)
    assert daemon.amount("adder") == 1


def test_a_config_that_turns_bad_is_reported_and_the_last_good_one_stays(daemon, client):
    for version in (1, 2):
        put(daemon.models / f"edited/{version}/model.onnx", adder(version))
    put(daemon.models / "edited/config.pbtxt", b"version_policy { all {} }")
    eventually(lambda: daemon.states("edited") == {1: "READY", 2: "READY"})
    put(daemon.models / "edited/config.pbtxt", b"\nversion_policy { all {}")
    daemon.logged("edited/config.pbtxt: line 2")
    assert daemon.states("edited") == {1: "READY", 2: "READY"}


def test_a_label_file_cannot_be_outside_the_model_s_folder(daemon, client):
    put(daemon.models.parent / "secret", b"a\nb\nc")
    put(daemon.models / "nosy/config.pbtxt", b'output { name: "y" label_filename: "../../secret" }')
    put(daemon.models / "nosy/1/model.onnx", adder(1))
    client.load_model("nosy")
    with pytest.raises(InferenceServerException, match="outside the model's folder"):
        client.infer("nosy", tensor(X), outputs=[triton.InferRequestedOutput("y", class_count=1)])


def test_the_raw_form(daemon):
    reply = daemon.infer("adder", X.tobytes(), {"Inference-Header-Content-Length": "0"})
    assert reply.body[int(reply.headers["Inference-Header-Content-Length"]) :] == (X + 1).tobytes()
    assert daemon.infer("adder", X.tobytes()[:-1], {"Inference-Header-Content-Length": "0"}).status == 400


def test_logging(daemon, client):
    assert client.update_log_settings({"log_info": False}) == client.get_log_settings()
    put(daemon.models / "quiet.onnx", adder(1))
    client.load_model("quiet")
    assert client.update_log_settings({"log_info": True})["log_info"]
    assert "quiet" not in daemon.log
    with pytest.raises(InferenceServerException, match="501"):
        client.update_log_settings({"log_file": "elsewhere"})


def test_shared_memory(client, region):
    handle, key = region
    assert client.get_system_shared_memory_status() == [{"name": "region", "key": key, "offset": 8, "byte_size": 56}]
    shared_memory.set_shared_memory_region(handle, [X], 8)
    assert add_in_region(client).get_output("y")["shape"] == [3]
    assert shared_memory.get_contents_as_numpy(handle, np.float32, [3], 24).tolist() == (X + 1).tolist()


def test_a_region_is_never_overrun_also_if_it_shrinks(daemon, client, region):
    for message, work in {
        "end within the 56 bytes": lambda: add_in_region(client, offset=48),
        "has 12 bytes, and its part": lambda: add_in_region(client, output_size=8),
        "registered already": lambda: client.register_system_shared_memory("region", region[1], 8),
        "its key has 64 bytes": lambda: client.register_system_shared_memory("long", region[1], 65),
        "not a name in shared memory": lambda: client.register_system_shared_memory("out", "/../null", 0),
    }.items():
        with pytest.raises(InferenceServerException, match=message):
            work()
    for size in (30, 0):
        os.truncate(Path("/dev/shm", region[1][1:]), size)
        with pytest.raises(InferenceServerException, match="has shrunk"):
            add_in_region(client)
    assert daemon.amount("adder") == 1


def test_shared_memory_is_off_by_default(models, tmp_path):
    with serving(models, tmp_path) as daemon:
        assert "system_shared_memory" not in daemon.get("/v2").json["extensions"]
        reply = daemon.request("POST", "/v2/systemsharedmemory/region/r/register", {"key": "/r", "byte_size": 1})
        assert reply.error == (400, "shared memory is turned off (server.shared_memory)")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_asyncio_client(daemon, compression):
    async def ask():
        async with tritonclient.http.aio.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client:
            assert await client.is_model_ready("adder")
            assert (await client.get_model_config("adder"))["max_batch_size"] == 0
            options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
            calls = [client.infer("adder", tensor(X * n), priority=1, timeout=10**8, **options) for n in range(9)]
            return [result.as_numpy("y").tolist() for result in await asyncio.gather(*calls)]

    assert asyncio.run(ask()) == [(X * n + 1).tolist() for n in range(9)]


@pytest.mark.parametrize("binary", [True, False])
def test_kserve_s_client(daemon, binary):
    async def ask():
        client, address = (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")),
            f"http://127.0.0.1:{daemon.port}",
        )
        assert await client.is_server_live(address)
        assert await client.is_server_ready(address)
        assert await client.is_model_ready(address, "adder")
        (x := kserve.InferInput("x", [3], "FP32")).set_data_from_numpy(X, binary)
        request = kserve.InferRequest("adder", [x], parameters={"binary_data_output": binary})
        with pytest.raises(Exception, match="unknown model 'other'"):
            await client.infer(address, request, "other")
        reply = await client.infer(address, request, "adder")
        await client.close()
        return reply.outputs[0].as_numpy().tolist()

    assert asyncio.run(ask()) == (X + 1).tolist()
