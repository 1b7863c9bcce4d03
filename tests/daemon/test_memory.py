"""The account of memory, held against what the kernel says of the real daemon."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

import cgroups
from support.daemon import eventually, put, request_of, serving
from support.models import adder, endless_counter, onnx_model
from support.stage import staged
from support.vision import colour_classifier

MIB = 2**20
LIMIT = 320 * MIB
node = helper.make_node


def self_attention():
    """Its activations grow with the square of its input."""
    nodes = [
        node("Unsqueeze", ["x", "one"], ["column"]),
        node("Transpose", ["column"], ["row"]),
        node("MatMul", ["column", "row"], ["scores"]),
        node("Tanh", ["scores"], ["weights"]),
        node("MatMul", ["weights", "x"], ["y"]),
    ]
    return onnx_model(nodes, {"x": ["n"]}, ["y"], {"one": np.int64([1])})


def spread(*rest, result="wide"):
    """The one value of its input is the length of a tensor."""
    nodes = [node("Cast", ["x"], ["n"], to=TensorProto.INT64), node("Expand", ["x", "n"], ["wide"]), *rest]
    return onnx_model(nodes, {"x": [1]}, [result])


def pooled():
    """Only XNNPACK knows of the pointers that it keeps for each window, which are far larger than the tensors."""
    nodes = [
        node("Reshape", ["x", "shape"], ["image"]),
        node("MaxPool", ["image"], ["windows"], kernel_shape=[41, 41], pads=[20] * 4),
        node("ReduceMax", ["windows"], ["y"], keepdims=0),
    ]
    constants = {"shape": np.int64([1, 1, -1, 10])}
    return onnx_model(nodes, {"x": ["n"]}, ["y"], constants)


MODELS = {
    "attention": self_attention(),
    "attention_in_numpy": self_attention(),
    "pooled": pooled(),
    "spread": spread(node("CumSum", ["wide", "n0"], ["y"]), result="y"),
    "wide": spread(),
    "stacking": endless_counter(stacks=True),
}
MODELS["spread"].graph.initializer.append(helper.make_tensor("n0", TensorProto.INT64, [], [0]))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("memory")
    for name, model in MODELS.items():
        put(scratch / f"models/{name}.onnx", model.SerializeToString())
    put(scratch / "models/colours.onnx", colour_classifier())
    settings = ('models.attention_in_numpy.drivers=["reference"]', "drivers.xnnpack.tune=false")
    settings += ("models.colours.image={mean = 0, std = 1, decoder = 'classes'}",)
    with serving(scratch / "models", scratch, f"server.memory_limit={LIMIT}", *settings) as daemon:
        yield daemon
        assert daemon.metric("worker_deaths_total") == 0


def peaks(daemon):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (daemon.process.pid, *daemon.children("worker")))
    return [int(size) * 2**10 for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status)]


@pytest.mark.parametrize(
    ("model", "usual", "large"),
    [
        ("attention", [1] * 10, [1] * 20_000),
        ("attention_in_numpy", [1] * 10, [1] * 8000),
        ("pooled", [1] * 10, [1] * 200_000),
        ("spread", [10], [1e9]),
        ("wide", [10], [1e7]),
        ("stacking", [10], [1e9]),
    ],
    ids=["activations", "temporaries", "XNNPACK's own", "a size in the data", "a reply as JSON", "a loop's stack"],
)
def test_a_request_that_cannot_fit_gets_a_413_before_it_takes_the_memory(daemon, model, usual, large):
    before = daemon.infer(model, request_of(*usual)).data
    status, text = daemon.infer(model, request_of(*large)).error
    assert status == 413
    assert re.fullmatch(r"the request needs at least .* leave of 320.0 MiB \(server.memory_limit\)", text)
    assert daemon.infer(model, request_of(*usual)).data == before
    assert max(peaks(daemon)) < LIMIT


def test_a_reply_that_is_too_large_as_json_fits_as_bytes(daemon):
    reply = daemon.infer("wide", request_of(1e7, binary_data_output=True))
    assert (reply.status, reply.body[-4 * 10**7 :]) == (200, np.full(10**7, 1e7, np.float32).tobytes())


def test_a_picture_that_cannot_fit_gets_a_413(daemon):
    def saved(size):
        Image.new("RGBA", size, "red").save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    assert daemon.predict("colours", saved((8000, 6000))).status == 413
    assert daemon.predict("colours", saved((4000, 3000))).predictions[0]["index"] == 0
    assert max(peaks(daemon)) < LIMIT


def test_requests_that_fit_only_one_at_a_time_are_all_answered(daemon):
    x = np.linspace(0, 1, 4000, dtype=np.float32)
    weights = np.tanh(np.outer(x, x))
    with ThreadPoolExecutor(4) as clients:
        replies = clients.map(daemon.infer, ["attention"] * 4, [request_of(*x.tolist())] * 4)
        for reply in replies:
            np.testing.assert_allclose(reply.data, weights @ x, rtol=1e-4)


def test_what_an_earlier_request_has_left_behind_does_not_count_against_the_next(daemon):
    assert [daemon.infer("attention", request_of(*[0] * size)).status for size in (3900, 4000, 4100)] == [200] * 3


def test_memory_comes_back_under_small_requests_and_the_status_follows_it(daemon):
    def held():
        assert daemon.infer("attention", request_of(0, 0)).data == [0, 0]
        (row,) = (row for row in daemon.get("/v1/status").json["models"] if row["name"] == "attention")
        return row["memory_bytes"]

    def keeps_large_activations():
        assert daemon.infer("attention", request_of(*[1] * 3500)).status == 200
        return held() > 4 * 3500**2

    eventually(keeps_large_activations)
    assert daemon.metric("model_resident_bytes", model="attention", use="activations") > 4 * 3500**2
    workers = daemon.children("worker")
    during = daemon.kernel_view.total("status", "RssAnon") * 2**10
    eventually(lambda: held() < 8 * MIB)
    assert daemon.kernel_view.total("status", "RssAnon") * 2**10 < during - 4 * 3500**2 * 0.9
    assert daemon.children("worker")[0] == workers[0]


def test_a_sequence_keeps_its_state_through_a_refusal_and_through_tidying(models, tmp_path):
    nodes = [node("ReduceSum", ["x"], ["sum"]), node("Add", ["before", "sum"], ["after"])]
    model = spread(*nodes, node("Mul", ["wide", "after"], ["y"]), result="y")
    model.graph.input.append(helper.make_tensor_value_info("before", TensorProto.FLOAT, [1]))
    model.graph.output.append(helper.make_empty_tensor_value_info("after"))
    put(models / "m.onnx", model.SerializeToString())
    with serving(models, tmp_path, f"server.memory_limit={LIMIT}", 'models.m.state={before="after"}') as daemon:
        assert daemon.infer("m", request_of(1, sequence_id=7, sequence_start=True)).data == [1]
        for size in (1e7, 1e9):  # The first is refused for its reply, once it has run.
            assert daemon.infer("m", request_of(size, sequence_id=7)).status == 413
        assert daemon.infer("m", request_of(2, sequence_id=7)).data == [6, 6]


def test_a_model_that_cannot_be_compiled_within_the_limit_is_refused_with_the_figures(models, tmp_path):
    weights = {"w": np.ones((4096, 4096), np.float32)}
    put(
        models / "m.onnx",
        onnx_model([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 4096]}, ["y"], weights).SerializeToString(),
    )
    put(models / "small.onnx", adder(1))
    with serving(models, tmp_path, "server.memory_limit=200MiB") as daemon:
        assert re.fullmatch(
            r"compiling it needs more than .* of 200.0 MiB \(server.memory_limit\)",
            daemon.entry("m", "UNAVAILABLE")["reason"],
        )
        assert daemon.amount("small") == 1


@pytest.mark.skipif(not cgroups.parent_folder(), reason="it needs root, and version 1 of cgroups")
def test_a_kill_by_the_kernel_is_named_and_does_not_set_the_model_aside(tmp_path):
    """The puppet takes memory that it never announces, as another maker's driver may."""
    with (
        cgroups.limited_to(256 * MIB) as cgroup,
        staged(tmp_path, "m", "defaults.max_crashes=1", prefix=cgroup.prefix) as stage,
    ):
        assert stage.daemon.metric("memory_limit_bytes") == 256 * MIB * 9 // 10
        stage.order(10, "fill")
        assert stage.send("m", 10).result().error == (
            503,
            "the worker process was killed by the kernel for lack of memory",
        )
        assert (stage.send("m", 11).result().data, cgroup.kills) == ([12], 2)
