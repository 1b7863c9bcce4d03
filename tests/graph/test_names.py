"""Nodes, tensors and dimensions keep the names that their file gives them."""

import numpy as np
import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph import OperandError, ops
from inferd.graph.errors import ModelError
from inferd.planning.cache import PlanCache
from inferd.planning.plan_file import MappedPlan
from support.models import load, model_file
from support.onnx_graphs import parsed, saved

NETWORK = """
g (float[batch, 2, height, ?] picture) => (float[batch, 1, height, ?] scores)
    <float[1, 2, 1, 1] weights = {1, 2}>
{
    [stem] features = Conv(picture, weights)
    hidden = Tanh(features)
    [head] scores = Mish(hidden)
}
"""


def mapped(path, cache):
    compiler = Compiler(ModelFiles(path), ModelSettings(drivers=("reference",)))
    with compiler.plan_file(PlanCache(cache, 2**30)).file as file:
        return MappedPlan(file.fileno()).model


def nodes_of(model):
    return [node for plan in model.plans.values() for step in plan.all_steps() for node in step.graph.nodes]


def test_names_reach_the_plan_file(tmp_path):
    model = mapped(saved(tmp_path, parsed(NETWORK)), tmp_path / "cache")
    signature, plan, nodes = model.description.methods["forward"], model.plans["forward"], nodes_of(model)
    assert [port.dim_names for port in signature.inputs + signature.outputs] == [("batch", "", "height", "")] * 2
    assert [tensor.name for tensor in plan.inputs + plan.outputs] == ["picture", "scores"]
    assert {node.name for node in nodes} == {"stem", "hidden", "head"}
    assert [node.name for node in nodes if isinstance(node.op, ops.Weighted)] == ["stem"]


@pytest.mark.parametrize("fixture", ["tflite_int8", "pte_conv", "pte_aten_layers"])
def test_every_node_of_the_other_formats_has_a_name(fixture, tmp_path):
    model = mapped(model_file(fixture), tmp_path)
    assert {bool(node.name) for node in nodes_of(model)} == {True}
    for signature in model.description.methods.values():
        assert all(port.dim_names == ("",) * len(port.shape) for port in signature.inputs)


def test_axes_of_one_name_may_differ(tmp_path):
    model = parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Concat <axis = 0> (a, b) }")
    (joined,) = load(saved(tmp_path, model)).run("forward", [np.ones(1, np.float32), np.zeros(2, np.float32)])
    assert joined.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("[sum] y = Add(a, b)", r"invalid model: Add 'sum': add\("),
        ("y = Add(a, b)", r"invalid model: Add 'y': add\("),
        ("[odd] y = Relu <colour = 1> (a)", "unsupported Relu with .*colour.*, in node 'odd'"),
    ],
)
def test_an_error_at_load_names_the_node(statement, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(saved(tmp_path, parsed(f"g (float[2] a, float[3] b) => (float[2] y) {{ {statement} }}")))


def test_an_error_in_a_run_names_the_node(tmp_path):
    model = parsed(
        "g (float[n] a, int64[m] at) => (float[m] y) { [pick] found = Gather(a, at) [sum] y = Add(found, a) }"
    )
    executor = load(saved(tmp_path, model), drivers=("reference",))
    with pytest.raises(OperandError, match=r"node 'pick': .*index 7 is out of range"):
        executor.run("forward", [np.ones(2, np.float32), np.array([0, 7])])
    with pytest.raises(OperandError, match="node 'sum'"):
        executor.run("forward", [np.ones(2, np.float32), np.array([0, 1, 1])])
