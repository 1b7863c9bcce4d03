"""What is particular to the XNNPACK driver: shared weights, threads and the GIL."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from inferd.driver import OptionsMap
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.registry import open_driver
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.weights_cache import WeightsCache
from inferd_xnnpack.tuning import AlgorithmSelector
from support.daemon import eventually
from support.graphs import build, constant, executor_of, quantized, random_inputs, real, run
from support.models import assert_close

WEIGHTS = constant(16, 3, 3, 16)


def two_layers(kind, x):
    return build(lambda builder, x: builder.add(kind(), builder.add(kind(), x, WEIGHTS), WEIGHTS), x)


@pytest.mark.parametrize("kind", [ops.Conv, ops.ConvTranspose, ops.FullyConnected])
def test_tied_quantised_weights_are_packed_for_each_layer(kind):
    shape = (4, 8) if kind is ops.FullyConnected else (4, 2, 2, 8)
    tied = Tensor.constant(np.random.default_rng(0).integers(-99, 99, shape, np.int8), Quantization.of(0.002))

    def layers(builder, a, b):
        grids = [Encoding(ElementType.INT8, Quantization.of(scale)) for scale in (0.05, 0.11)]
        return tuple(builder.add(kind(), x, tied, encoding=grid) for x in (a, b) for grid in grids)

    graph = build(layers, quantized(1, 3, 3, 8), quantized(1, 3, 3, 8, zero_point=-40))
    assert_close(run(graph, random_inputs(graph), "xnnpack"), run(graph, random_inputs(graph)), 0.01)


def test_a_quantised_layer_whose_scales_follow_the_input_channels():
    weights = Tensor.constant(np.ones((2, 3), np.int8), Quantization.of([1, 2, 4], axis=1))
    x = quantized(1, 3, scale=1, zero_point=0)
    graph = build(lambda builder, x: builder.add(ops.FullyConnected(), x, weights, encoding=x.encoding), x)
    assert run(graph, [np.int8([[1, 2, 3]])], "xnnpack")[0].tolist() == [[17, 17]]


@pytest.mark.parametrize("kind", [ops.Conv, ops.ConvTranspose])
def test_one_preparation_serves_every_size(monkeypatch, kind):
    packed, take_used = [], WeightsCache.take_used
    monkeypatch.setattr(WeightsCache, "take_used", lambda self: packed.append(take_used(self)) or packed[-1])
    graph = two_layers(kind, real(1, None, None, 16))
    executor = executor_of(graph)
    monkeypatch.setattr(AlgorithmSelector, "algorithm", lambda self, layer: Algorithm.DIRECT)
    # The larger size moves the workspace under the smaller one.
    for size in (5, 60, 5, 7, 8, 5):
        x = constant(1, size, size, 16, seed=size).value
        assert_close(executor.run("forward", [x]), run(graph, [x]), 1e-5)
    assert len(packed) == executor.preparations == 1
    assert len({array.ctypes.data for arrays in packed for array in arrays}) == 1


def test_a_pointwise_and_a_wider_convolution_quantise_one_input_each_in_its_own_way():
    def layers(builder, x):
        stored = np.random.default_rng(0).integers(-99, 99, (4, 3, 3, 8), np.int8)
        filters = (Tensor.constant(part, Quantization.of(0.01)) for part in (stored, stored[:, :1, :1]))
        return tuple(builder.add(ops.Conv(quantize_input=True), x, weights) for weights in filters)

    graph = build(layers, real(2, 5, 5, 8))
    assert_close(run(graph, random_inputs(graph), "xnnpack"), run(graph, random_inputs(graph)), 1e-5)


@pytest.mark.parametrize("kind", [ops.Conv, ops.ConvTranspose])
def test_one_preparation_gives_the_same_answer_on_any_number_of_threads(kind):
    graph = two_layers(kind, real(1, 40, 40, 16))
    executor, inputs = executor_of(graph, threads=4), random_inputs(graph)
    wanted = run(graph, inputs, "xnnpack", threads=1)
    for threads in (1, 4, 2, 3, 1):
        executor.host.threads = threads
        assert_close(executor.run("forward", inputs), wanted, 0)


def test_a_run_on_one_thread_leaves_the_others_of_its_pool_asleep():
    def turns_of_others():
        files = [path for path in Path("/proc/self/task").glob("*/schedstat") if path.parent.name in pool]
        return sum(int(path.read_text().split()[2]) for path in files)

    graph, before = two_layers(ops.Conv, real(1, 40, 40, 16)), set(os.listdir("/proc/self/task"))  # noqa: PTH208
    executor, inputs = executor_of(graph, threads=5), random_inputs(graph)
    pool = set(os.listdir("/proc/self/task")) - before  # noqa: PTH208
    assert len(pool) == 4
    eventually(lambda: all(") S " in Path(f"/proc/self/task/{thread}/stat").read_text() for thread in pool))
    asleep, executor.host.threads = turns_of_others(), 1
    executor.run("forward", inputs)
    assert turns_of_others() == asleep
    executor.host.threads = 5
    eventually(lambda: executor.run("forward", inputs) and turns_of_others() > asleep)


def test_python_runs_while_xnnpack_does(monkeypatch):
    """With no switching of threads by time, the other thread can only run if a run gives up the GIL."""
    graph = two_layers(ops.Conv, real(1, 64, 64, 16))
    executable = open_driver("xnnpack", OptionsMap()).prepare(graph)
    # NumPy would give up the GIL to copy an input.
    monkeypatch.setattr(executable, "_staged", {})
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(1000):
            if not ran:
                executable.run([])
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("width", [8, None])
def test_a_scan_is_one_call_whatever_its_length(monkeypatch, width):
    def loop(builder, a, b, rows, gain):
        inner, (x, y, row, factor) = builder.nested(), (real(2, width) for _ in range(4))
        mixed = inner.binary(ops.BinaryFunction.MULTIPLY, inner.binary(ops.BinaryFunction.SUBTRACT, x, row), factor)
        results = inner.unary(ops.UnaryFunction.TANH, y), inner.binary(ops.BinaryFunction.ADD, mixed, x)
        body = inner.finish([x, y, row, factor], [*results, mixed, results[0]])
        return builder.add_node(ops.Scan(carried=2, scanned=1), [a, b, rows, gain], [body])

    executor, runs = (
        executor_of(graph := build(loop, real(2, width), real(2, width), real(None, 2, width), real(2, width))),
        [],
    )
    monkeypatch.setattr(Program, "run", lambda self, inputs: runs.append(self))
    for turns in (5, 1, 40):
        a, b, gain = (constant(2, 8, seed=seed).value for seed in range(3))
        inputs = [a, b, constant(turns, 2, 8).value[::-1], gain]
        assert_close(executor.run("forward", inputs), run(graph, inputs), 1e-5)
    assert not runs
