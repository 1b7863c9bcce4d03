"""Buffers, transfers, tuning and half precision."""

import gc
import itertools
import linecache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferd.driver import DriverError
from inferd.graph import Tensor, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction, Window
from inferd_opencl.runtime import execution
from inferd_opencl.runtime.buffer_sharing import share_buffers
from inferd_opencl.runtime.device import open_device
from inferd_opencl.runtime.values import VirtualBuffer
from support.graphs import build, constant, random_inputs, real, run
from support.models import assert_close
from support.opencl import MemoryCache, agrees, opencl

SAME = Window(padding=((1, 1), (1, 1)))
ADD = ops.Binary(BinaryFunction.ADD, activation=(-1.0, 2.0))


def chain(depth):
    def layers(builder, x):
        for seed in range(depth):
            y = builder.add(ops.Conv(SAME), x, Tensor.constant(constant(6, 3, 3, 6, seed=seed).value / 8), constant(6))
            x = builder.add(ADD, y, x)
        return x

    return build(layers, real(1, 9, 7, 6))


@given(st.lists(st.lists(st.integers(0, 12), max_size=4), max_size=20))
def test_values_that_are_alive_together_never_share_a_buffer(numbers):
    blocks = [VirtualBuffer(1 + number * 7 % 5) for number in range(13)]
    uses = [[blocks[number] for number in use] for use in numbers]
    buffers = share_buffers(uses)
    assert sorted(map(blocks.index, itertools.chain(*buffers))) == sorted(set(itertools.chain(*numbers)))
    for sharers in buffers:
        assert sharers[0].size == max(block.size for block in sharers)
        lives = sorted([at for at, use in enumerate(uses) if block in use] for block in sharers)
        assert all(earlier[-1] < later[0] for earlier, later in itertools.pairwise(lives))


def test_a_deeper_model_needs_no_more_activations():
    def activations(depth):
        allocations = opencl().prepare(chain(depth)).allocations
        return sum(allocation.size == 9 * 7 * 8 * 4 for allocation in allocations)

    assert activations(30) == activations(3) == 2


def test_preparing_again_and_again_leaves_nothing_behind():
    driver, graph = opencl(), chain(3)
    first = driver.prepare(graph)
    held, generated = driver.device_bytes, len(linecache.cache)
    for _ in range(5):
        driver.prepare(graph)
    assert (driver.device_bytes, len(linecache.cache)) == (held, generated)
    del first
    gc.collect()
    assert driver.device_bytes == 0 < held


@pytest.mark.parametrize("shares_memory", [True, False])
def test_tensors_are_mapped_or_copied(shares_memory, monkeypatch):
    monkeypatch.setattr(open_device("", True), "shares_memory", shares_memory)
    agrees(graph := chain(30))
    executable, (x,) = opencl().prepare(graph), random_inputs(graph)
    assert_close(executable.run(executable.run([x])), run(graph, run(graph, [x])), 1e-4)  # as in a loop


def test_tuning_changes_no_answer_and_is_cached(monkeypatch):
    agrees(graph := chain(2), opencl(cache := MemoryCache(), tuning=True))
    monkeypatch.delattr(execution, "by_measurement")
    agrees(graph, opencl(cache, tuning=True))
    with pytest.raises(NameError):
        opencl(tuning=True).prepare(graph)


def test_half_precision_is_close_and_takes_less_memory():
    agrees(graph := chain(4), half := opencl(precision="float16"), 4e-3)
    kept = [half.prepare(graph), (single := opencl()).prepare(graph)]
    assert len(kept[0].allocations) == len(kept[1].allocations)
    assert half.device_bytes < 0.7 * single.device_bytes


@pytest.mark.parametrize("shares_memory", [True, False])
def test_an_overflow_of_half_precision_is_an_error_even_if_a_clamp_would_hide_it(shares_memory, monkeypatch):
    def hidden(builder, x):
        return builder.add(ops.Clamp((0.0, 6.0)), builder.add(ops.Unary(UnaryFunction.SQUARE), x))

    monkeypatch.setattr(open_device("", True), "shares_memory", shares_memory)
    executable = opencl(precision="float16").prepare(build(hidden, real(2)))
    with pytest.raises(DriverError, match="overflowed half precision"):
        executable.run([np.float32([1, 300])])
    assert executable.run([np.float32([1, 2])])[0].tolist() == [1, 4]


def test_a_weight_that_overflows_half_precision_is_an_error():
    large = Tensor.constant(np.full((2, 2), 1e5, np.float32))
    with pytest.raises(DriverError, match="overflows half precision"):
        opencl(precision="float16").prepare(build(lambda b, x: b.add(ops.FullyConnected(), x, large), real(1, 2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "Mali"}, "no OpenCL device matches 'Mali'; there are: .*Portable Computing Language"),
        ({"device": "PORTABLE", "allow_cpu_device": False}, "is the CPU .* and allow_cpu_device is not set"),
    ],
)
def test_a_device_that_cannot_be_had_gives_the_reason(options, message):
    with pytest.raises(DriverError, match=message):
        opencl(**options)
