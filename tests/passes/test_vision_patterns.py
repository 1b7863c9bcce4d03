"""The rewrites for today's vision networks change no answer of ONNX Runtime's."""

import numpy as np
import pytest
from onnx import helper

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from support.graphs import labels
from support.models import assert_close, load, onnx_model
from support.onnx_graphs import ints, noise, onnx_runtime, saved


def optimized(folder, text, inputs, constants):
    """Each line of the text is `outputs = Kind inputs`, and perhaps attributes. Returns the graph after all passes."""
    nodes = []
    for outputs, kind, names, *attributes in text:
        nodes.append(helper.make_node(kind, names.split(), outputs.split(), **(attributes or [{}])[0]))
    model = onnx_model(nodes, {name: list(x.shape) for name, x in inputs.items()}, ["y"], constants)
    model.ir_version = 10
    path, values = saved(folder, model), list(inputs.values())
    for drivers in (("xnnpack", "reference"), ("reference",)):
        assert_close(load(path, drivers=drivers).run("forward", values), onnx_runtime(model)(values), 1e-5)
    return Compiler(ModelFiles(path), ModelSettings()).model.methods["forward"].graph


@pytest.mark.parametrize(
    ("parts", "slices"), [("a b c x", 0), ("x a b c", 0), ("b a c", 3), ("a b x c", 3), ("a b", 2)]
)
def test_the_parts_of_a_split_are_rejoined_only_if_all_follow_in_order(tmp_path, parts, slices):
    text = [("t", "Abs", "x"), ("a b c", "Split", "t sizes", {"axis": 1}), ("y", "Concat", parts, {"axis": 1})]
    graph = optimized(tmp_path, text, {"x": noise(2, 6, 3)}, {"sizes": ints(1, 2, 3)})
    assert labels(graph).count("slice") == slices


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("parts", ["up skip", "skip up"])
def test_a_pyramid_convolves_before_it_upsamples(tmp_path, mode, parts):
    text = [
        ("small", "Conv", "x first", {"strides": [2, 2]}),
        ("skip", "Conv", "x second"),
        ("up", "Resize", "small nothing scales", {"mode": mode}),
        ("both", "Concat", parts, {"axis": 1}),
        ("sums", "Conv", "both weights bias"),
        ("y", "Relu", "sums"),
    ]
    constants = {
        "first": noise(7, 3, 1, 1),
        "second": noise(4, 3, 1, 1),
        "weights": noise(5, 11, 1, 1),
        "bias": noise(5),
    }
    constants |= {"scales": np.float32([1, 1, 2, 2]), "nothing": np.float32([])}
    graph = optimized(tmp_path, text, {"x": noise(2, 3, 6, 8)}, constants)
    assert "concat" not in labels(graph)
    assert [node.output.shape for node in graph.nodes if node.op.label == "resize"] == [(2, 6, 8, 5)]


def test_attention_whose_last_product_is_transposed(tmp_path):
    text = [
        ("rows", "Transpose", "q", {"perm": [0, 2, 1]}),
        ("scores", "MatMul", "rows k"),
        ("shares", "Softmax", "scores"),
        ("columns", "Transpose", "shares", {"perm": [0, 2, 1]}),
        ("y", "MatMul", "v columns"),
    ]
    graph = optimized(tmp_path, text, {"q": noise(2, 4, 9), "k": noise(2, 4, 7), "v": noise(2, 5, 7)}, {})
    assert set(labels(graph)) == {"transpose", "attention"}


def test_flattened_tokens_get_their_shape_back_before_the_layer(tmp_path):
    text = [
        ("rows", "Reshape", "x flat"),
        ("sums", "Gemm", "rows w b"),
        ("tokens", "Reshape", "sums whole"),
        ("y", "Add", "x tokens"),
    ]
    constants = {"flat": ints(6, 4), "whole": ints(2, 3, 4), "w": noise(4, 4), "b": noise(4)}
    assert labels(optimized(tmp_path, text, {"x": noise(2, 3, 4)}, constants)) == ["fully_connected", "add"]


def test_transposes_pass_a_stack(tmp_path):
    text = [
        *((f"{name}_first", "Transpose", name, {"perm": [0, 3, 1, 2]}) for name in "ab"),
        *((f"{name}_deeper", "Unsqueeze", f"{name}_first axis") for name in "ab"),
        ("stack", "Concat", "a_deeper b_deeper", {"axis": 3}),
        ("terms", "Reshape", "stack flat"),
        ("y", "ReduceSum", "terms axis", {"keepdims": 0}),
    ]
    inputs = {"a": noise(2, 3, 4, 5), "b": noise(2, 3, 4, 5)}
    graph = optimized(tmp_path, text, inputs, {"axis": ints(3), "flat": ints(2, 5, 3, 8)})
    assert labels(graph)[-2:] == ["reduce_sum", "transpose"]
    assert labels(graph).count("transpose") == 1
