"""A version serves at once, and its tuned plan takes over."""

import numpy as np
import pytest
from onnx import helper

from support.daemon import eventually, put, serving
from support.models import assert_close, onnx_model
from support.onnx_graphs import noise, onnx_runtime


def convolution(size):
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)]
    model = onnx_model(nodes, {"x": [1, 64, size, size]}, ["y"], {"w": noise(64, 64, 3, 3)})
    model.ir_version = 10
    return model


def check_answer(daemon, model):
    x = noise(1, 64, 24, 24)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    got = np.float32(daemon.infer("m", {"inputs": [tensor]}).data)
    assert_close([got], [onnx_runtime(model)([x])[0].ravel()], 1e-5)


def plan(daemon):
    return daemon.get("/v2/models/m/plan").json


@pytest.mark.parametrize("size", [24, "free"])
def test_no_request_notices_the_swap_and_a_restart_finds_the_tuned_plan(models, tmp_path, size):
    put(models / "m.onnx", (model := convolution(size)).SerializeToString())
    with serving(models, tmp_path) as daemon:
        assert size != "free" or plan(daemon)["tuning"] == "due"  # it waits for real shapes
        eventually(lambda: check_answer(daemon, model) or plan(daemon)["tuning"] == "done")
        check_answer(daemon, model)
        assert daemon.metric("model_loads_total", model="m") == 1
    with serving(models, tmp_path) as daemon:
        assert (plan(daemon)["tuning"], "from the cache" in daemon.log) == ("done", True)
        check_answer(daemon, model)


def test_tuning_and_larger_weights_can_be_turned_off(models, tmp_path):
    for name in ("m", "plain"):
        put(models / f"{name}.onnx", convolution(24).SerializeToString())
    settings = "models.plain.options.xnnpack.tune=false", "drivers.xnnpack.enlarge_weights=false"
    with serving(models, tmp_path, *settings) as daemon:
        eventually(lambda: plan(daemon)["tuning"] == "done")
        plain = daemon.get("/v2/models/plain/plan").json
        assert plain["tuning"] == "none"
        assert plan(daemon)["memory"]["packed_weights"] < 1.1 * plain["memory"]["packed_weights"]


def test_a_tuned_plan_that_does_not_fit_the_budget_is_not_used(models, tmp_path):
    put(models / "m.onnx", (model := convolution(24)).SerializeToString())
    with serving(models, tmp_path, "drivers.xnnpack.tune=false") as daemon:
        need = int(daemon.metric("model_memory_bytes"))
    with serving(models, tmp_path, f"repository.memory_budget={need + 1000}") as daemon:
        daemon.logged("m: version 1 serves without tuning: tuned, its weights need")
        check_answer(daemon, model)
