"""What the cost model and tuning may choose. Neither changes the answers of a statically quantised model."""

import numpy as np
import pytest
from onnx import helper

from inferd.compiler import compiler
from inferd.driver import Host
from inferd_xnnpack import tuning
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels import epilogue, layer
from inferd_xnnpack.tuning import _Trial
from support.algorithms import computing, conv
from support.graphs import build, real
from support.models import load, model_file, onnx_model
from support.onnx_graphs import noise, saved

SHAPE = [1, 32, 20, 20]


@pytest.fixture
def own_layers(monkeypatch):
    """XNNPACK's own operators win every race. The list gets each layer that our own kernels get."""
    layers, fields = [], layer._fields

    def record(builder, fused, *others):
        layers.append(fused.head)
        return fields(builder, fused, *others)

    def seconds(trial, inputs):
        return sum(1 if stage.kernel == "segment" else 10 for stage in trial._program.stages)

    monkeypatch.setattr(_Trial, "seconds", seconds)
    monkeypatch.setattr(layer, "_fields", record)
    monkeypatch.setattr(compiler, "_is_faster", lambda *_: True)
    return layers


def network(dtype):
    """Float layers, then quantised ones with a residual, and then a float one. With no type, all are floats."""
    nodes, constants = [], {}

    def add(kind, *operands, **attributes):
        names = [x if isinstance(x, str) else f"c{len(nodes)}_{at}" for at, x in enumerate(operands)]
        constants.update((name, x) for name, x in zip(names, operands, strict=True) if not isinstance(x, str))
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def rounded(x, scale, dtype=dtype):
        if dtype is None:
            return x
        parameters = np.float32(scale / np.iinfo(dtype).max), dtype(0)
        return add("DequantizeLinear", add("QuantizeLinear", x, *parameters), *parameters)

    def layer(x, size, groups=1, weights_type=None):
        weights = noise(32, 32 // groups, size, size) / np.float32(size * (32 / groups) ** 0.5)
        if weights_type:
            weights = add("DequantizeLinear", (weights * 100).astype(weights_type), np.float32(0.01))
        return add("Conv", x, weights, noise(32) / 9, group=groups, pads=[size // 2] * 4)

    weights_type = dtype and np.int8
    first = rounded(layer(layer(layer("x", 1), 3, groups=32), 3), 4)
    x = rounded(layer(first, 3, weights_type=weights_type), 4.3)
    x = rounded(layer(x, 3, groups=32, weights_type=weights_type), 4.7)
    x = rounded(layer(x, 1, weights_type=weights_type), 5.1)
    last = layer(rounded(add("Add", x, first), 6.3), 3)
    model = onnx_model(nodes, {"x": SHAPE}, [last], constants, opset=21)
    model.ir_version = 10
    return model


def tuned_and_not(path, own_layers):
    """Whether the two plans agree bit for bit, and how many layers our own kernels compute in the tuned one."""
    settings = {"drivers": ("xnnpack", "reference")}
    first, tuned = load(path, **settings), load(path, tune_at={}, **settings)
    assert tuned.description.tuning == "done"
    own_layers.clear()
    tuned = tuned.observed(lambda *_: None)  # prepared again from the recorded choices, as in a worker
    requests = [[noise(*SHAPE)] for _ in range(5)]
    agree = all(np.array_equal(first.run("forward", x), tuned.run("forward", x)) for x in requests)
    return agree, len(set(own_layers))


@pytest.mark.parametrize(("dtype", "agree", "count"), [(np.int8, True, 2), (np.int16, True, 4), (None, False, 0)])
def test_only_exact_algorithms_are_chosen_in_a_quantised_model(dtype, agree, count, own_layers, tmp_path):
    assert tuned_and_not(saved(tmp_path, network(dtype)), own_layers) == (agree, count)


def test_a_layer_stays_with_our_kernel_if_xnnpack_rounds_otherwise(own_layers, monkeypatch, tmp_path):
    integer_bias = epilogue.integer_bias
    monkeypatch.setattr(epilogue, "integer_bias", lambda node: integer_bias(node) + 1)
    assert tuned_and_not(saved(tmp_path, network(np.int8)), own_layers) == (True, 5)


@pytest.mark.parametrize(("seconds", "takes_over"), [(0.9, True), (0.99, False), (1.5, False)])
def test_a_tuned_plan_takes_over_only_if_the_whole_model_is_faster(monkeypatch, tmp_path, seconds, takes_over):
    monkeypatch.setattr(
        _Trial, "seconds", lambda trial, inputs: 1 if trial._program.stages[0].kernel == "segment" else 10
    )
    monkeypatch.setattr(compiler, "best_times", lambda *_: {"tuned": seconds, "first": 1})
    path, x = saved(tmp_path, network(None)), [noise(*SHAPE)]
    first, tuned = load(path), load(path, tune_at={})
    assert tuned.description.tuning == "done"
    assert np.array_equal(first.run("forward", x), tuned.run("forward", x)) != takes_over


def test_the_first_plan_enlarges_weights_only_so_far_and_where_that_saves_most(monkeypatch):
    def layers(builder, large, small):
        return conv(builder, small, 64, 3), conv(builder, large, 64, 3, seed=1)

    def algorithms(**host):
        program = XnnpackDriver(XnnpackOptions(), Host(**host)).prepare(graph)
        return [bool(stage.algorithm.tile) for stage in computing(program)]

    graph = build(layers, real(1, 48, 48, 64), real(1, 24, 24, 64))
    assert algorithms() == [True, True]
    assert algorithms(is_memory_short=True) == [False, False]
    monkeypatch.setattr(tuning, "MAX_GROWTH_BYTES", 150_000)
    assert algorithms() == [False, True]


@pytest.mark.parametrize(
    ("name", "is_static"),
    [("pte_conv_int8", True), ("tflite_uint8", True), ("pte_dynamic_int8", False), ("pte_blockwise_int4", False)],
)
def test_quantised_weights_alone_make_no_model_statically_quantised(name, is_static):
    assert load(model_file(name)).description.is_statically_quantized == is_static
