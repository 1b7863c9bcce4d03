"""`examples/driver`, installed as a package of its own."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.daemon import INFERD, put, request_of, serving
from support.example_driver import conformance, environment_with, install
from support.models import ROOT, onnx_model
from support.packaging import call


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(ROOT / "examples/driver", tmp_path_factory.mktemp("site"))


def test_it_passes_the_cases_that_it_claims(site):
    status, right, wrong = conformance(site)
    assert (status, wrong, right >= 9) == (0, 0, True)


def test_a_driver_that_forgets_an_activation_fails_them(site, tmp_path):
    source = (site / "inferd_example.py").read_text()
    put(tmp_path / "inferd_example.py", source.replace("np.clip(result, *op.activation)", "result").encode())
    status, _, wrong = conformance(tmp_path, site)
    assert (status, wrong > 0) == (1, True)


def test_it_serves_its_part_and_is_asked_only_about_its_slice(site, tmp_path):
    nodes = [
        helper.make_node("Gemm", ["x", "w"], ["dense"]),
        helper.make_node("Sigmoid", ["dense"], ["squashed"]),
        helper.make_node("Cast", ["squashed"], ["double"], to=TensorProto.DOUBLE),
        helper.make_node("Mul", ["double", "double"], ["y"]),
    ]
    weights = np.arange(6, dtype=np.float32).reshape(2, 3) / 10
    put(tmp_path / "models/m.onnx", onnx_model(nodes, {"x": [1, 2]}, ["y"], {"w": weights}).SerializeToString())
    settings = ('defaults.drivers=["example", "reference"]', "defaults.placement=ordered", "log.level=verbose")
    with serving(tmp_path / "models", tmp_path, *settings, environment=environment_with(site)) as daemon:
        wanted = (1 + np.exp(-np.array([1, -2]) @ weights)) ** -2
        np.testing.assert_allclose(daemon.infer("m", request_of(1, -2, shape=[1, 2])).data, wanted, rtol=1e-5)
        own, rest = daemon.get("/v2/models/m/plan").json["steps"]
        (asked,) = re.findall(r"example is asked about (.*)", daemon.log)
    assert (own["driver"], own["macs"]) == ("example", 6)
    assert (re.findall(r"(\w+)\(", asked), "float64" in asked) == (["fully_connected", "sigmoid"], False)
    reasons = {each["operation"]: each["reason"] for each in rest["placements"]}
    assert reasons["sigmoid"] == "not on example: it has no sigmoid"
    assert reasons["square"] == "not on example: float64 needs feature level 2, and it is at level 1"


def test_the_commands_know_its_options(site):
    report = call(INFERD, "doctor", "--set", "drivers.example.max_weights=1", environment=environment_with(site))
    assert re.search(r"example +ok +build example 1", report)
