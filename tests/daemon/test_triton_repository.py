"""The layouts and the keys that Triton documents, through its own client."""

import json
import subprocess

import numpy as np
import pytest
import tritonclient.http as triton
from onnx import helper
from tritonclient.utils import InferenceServerException

from support.daemon import INFERD, eventually, put, request_of, serving
from support.models import adder, onnx_model
from support.versions import two_files


def negator(shape):
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Abs", ["x"], ["z"])]
    return onnx_model(nodes, {"x": shape}, ["y", "z"]).SerializeToString()


FILES = {
    **{f"folder/1/model.onnx/{name}": content for name, content in two_files(1, 10).items()},
    "named/config.pbtxt": b'default_model_filename: "small.onnx"',
    "named/1/model.onnx": adder(1),
    "named/1/small.onnx": adder(2),
    "named/2/model.onnx": adder(3),
    "named folder/config.pbtxt": b'default_model_filename: "net"',
    "named folder/1/net/model.onnx": adder(4),
    "reshaped/config.pbtxt": b"""
        max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 format: FORMAT_NHWC dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
        output { name: "y" data_type: TYPE_FP32 dims: [-1, 1, 4] reshape { shape: [-1, 2, 2] } }
        parameters { key: "colourOrder" value { string_value: "BGR" } }
    """,
    "reshaped/1/model.onnx": negator(["n", "t", 2, 2]),
    "misshapen/config.pbtxt": b'input { name: "x" dims: [6] reshape { shape: [2, 3] } }',
    "misshapen/1/model.onnx": negator([3, 2]),
    "automatic/1/model.onnx": negator(["n", 3]),
    "automatic/config.pbtxt": b'output { name: "y" label_filename: "labels.txt" }',
    "automatic/labels.txt": b"1 euro\n0 euro\n",
    "unbatched/1/model.onnx": negator(["n", 3]),
    "unbatched/config.pbtxt": b'max_batch_size: 0 input { name: "x" dims: [2, 3] } output { name: "y" dims: [2, 3] }',
    "pipeline/config.pbtxt": b'platform: "ensemble" ensemble_scheduling { step [ { model_name: "named" } ] }',
    "pipeline/1/.keep": b"",
    "scripted/config.pbtxt": b'backend: "python"',
    "scripted/1/model.py": b"",
    "scripted/1/model.onnx": adder(1),
}
ROWS = np.float32([[3, 1, 2], [7, 9, 5]])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("triton_repository")
    for name, content in FILES.items():
        put(scratch / "models" / name, content)
    with serving(scratch / "models", scratch) as running:
        yield running


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as connected:
        yield connected


def infer(client, model, x, **options):
    return client.infer(model, [triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)], **options)


def classes(client, model):
    result = infer(client, model, ROWS, outputs=[triton.InferRequestedOutput("y", class_count=2)])
    return np.char.decode(result.as_numpy("y").astype(bytes)).tolist()


def test_the_file_that_triton_would_load_is_served(daemon):
    assert [daemon.amount(name) for name in ("folder", "named", "named folder")] == [11, 2, 4]
    assert "names named/2/small.onnx, which does not exist" in daemon.entry("named", "UNAVAILABLE")["reason"]


def test_load_returns_with_the_file_that_its_config_names(daemon, client):
    put(daemon.models / "switched/1/model.onnx", adder(1))
    put(daemon.models / "switched/1/other.onnx", adder(2))
    for config, amount in ((None, 1), ('{"defaultModelFilename": "other.onnx"}', 2), (None, 1)):
        client.load_model("switched", config=config)
        assert daemon.amount("switched") == amount


def test_reshape(daemon, client):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    result = infer(client, "reshaped", x)
    assert [output["name"] for output in result.get_response()["outputs"]] == ["y"]
    np.testing.assert_array_equal(result.as_numpy("y"), -x.reshape(2, 3, 1, 4), strict=True)
    metadata = client.get_model_metadata("reshaped")
    assert [port["shape"] for port in metadata["inputs"] + metadata["outputs"]] == [[-1, -1, 4], [-1, -1, 1, 4]]
    with pytest.raises(InferenceServerException, match=r"expected shape \[-1, -1, 4\]"):
        infer(client, "reshaped", x.reshape(2, 3, 2, 2))
    assert "its shape is [3, 2], not [2, 3]" in daemon.entry("misshapen", "UNAVAILABLE")["reason"]


def test_the_command_answers_as_the_daemon_does(daemon, tmp_path):
    request = request_of(1, 2, 3, 4, shape=[1, 1, 4])
    put(tmp_path / "request.json", json.dumps(request).encode())
    command = [INFERD, "run", daemon.models / "reshaped/1/model.onnx", tmp_path / "request.json"]
    assert json.loads(subprocess.check_output(command)) == daemon.infer("reshaped", request).json


def test_the_configuration_is_handed_back_and_can_be_loaded_again(client):
    config = client.get_model_config("reshaped")
    assert config["parameters"] == {"colourOrder": {"string_value": "BGR"}}
    assert config["input"] == [
        {
            "name": "x",
            "data_type": "TYPE_FP32",
            "format": "FORMAT_NHWC",
            "dims": [-1, 4],
            "reshape": {"shape": [-1, 2, 2]},
        }
    ]
    config["parameters"]["colourOrder"]["string_value"] = "RGB"
    client.load_model("reshaped", config=json.dumps(config))
    assert client.get_model_config("reshaped") == config


def test_a_free_first_axis_is_a_batch_unless_a_complete_configuration_denies_it(client):
    assert client.get_model_config("automatic")["max_batch_size"] == 4
    assert classes(client, "automatic") == [
        ["-1.000000:1:0 euro", "-2.000000:2"],
        ["-5.000000:2", "-7.000000:0:1 euro"],
    ]
    assert client.get_model_config("unbatched")["input"][0]["dims"] == [2, 3]
    assert classes(client, "unbatched") == ["-1.000000:1", "-2.000000:2"]


def test_what_triton_would_answer_otherwise_is_refused_by_name(daemon):
    assert "ensemble_scheduling" in daemon.infer("pipeline", request_of(0)).error[1]
    assert "the backend 'python'" in daemon.infer("scripted", request_of(0)).error[1]


@pytest.mark.parametrize(
    "config",
    [
        {"output": [{"name": "y", "label_filename": "a\ud800.txt"}]},
        {"default_model_filename": "\udc80.onnx"},
        {"default_model_filename": "a\0.onnx"},
        {"default_model_filename": "x" * 5000},
        {"output": [{"name": "y", "label_filename": "x" * 5000}]},
        {"output": [{"name": "y", "label_filename": "a\0"}]},
        {"\ud800": 1},
        {"input": [[[]]]},
        {"version_policy": {"specific": {"versions": []}}},
    ],
    ids=lambda config: ascii(config)[:48],
)
def test_a_load_with_a_bad_config_changes_nothing(daemon, client, config):
    put(daemon.models / "steady/1/model.onnx", adder(1))
    client.load_model("steady")
    with pytest.raises(InferenceServerException, match=r"\[400\]"):
        client.load_model("steady", config=json.dumps(config))
    assert daemon.amount("steady") == 1
    eventually(lambda: "reason" not in daemon.entry("steady", "READY"))
