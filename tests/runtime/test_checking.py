"""The comparison of a device with the CPU catches small faults, and passes right kernels on a model that rounds."""

import numpy as np
import pytest

from inferd.graph import Tensor, ops
from inferd.runtime.checking import MismatchError, ReferenceResult
from inferd_opencl.kernels.library import PACKAGED
from support.driver_cases import grid, weights
from support.graphs import build, constant, integers, quantized, random_inputs, real
from support.opencl import opencl, tampered


def deep(builder, x):
    """It amplifies each difference."""
    for depth in range(12):
        x = builder.add(ops.FullyConnected(), x, weights(32, 32), encoding=grid(0.1013 + depth / 997))
    return x


FLOAT = build(lambda builder, x: builder.add(ops.FullyConnected(), x, constant(8, 8)), real(16, 8))
QUANTIZED = build(deep, quantized(64, 32))


def check(graph, driver):
    inputs = random_inputs(graph)
    ReferenceResult(graph, inputs, driver).check(driver.prepare(graph).run(inputs))


@pytest.mark.parametrize(
    ("graph", "fault", "message"),
    [
        (FLOAT, "if (row == 7 && slice == 1) value.y += 0.1f;", "off by up to"),
        (FLOAT, "if (row == 7) value.y = NAN;", "not finite"),
        (QUANTIZED, "if (row == 7 && slice == 1) value.y += 0.3f;", "of its fully_connected is off by up to"),
    ],
)
def test_one_wrong_element_is_caught(tmp_path, graph, fault, message):
    check(graph, opencl())
    with pytest.raises(MismatchError, match=message):
        check(graph, opencl(kernel_path=tampered(tmp_path, fault)))


def test_a_neighbouring_step_is_no_fault_however_far_it_spreads(tmp_path):
    other = opencl(kernel_path=tampered(tmp_path, "if (row < 4 && value.y > 0.0f) value.y -= after_bias.s2;"))
    inputs = random_inputs(QUANTIZED)
    ours, theirs = (driver.prepare(QUANTIZED).run(inputs)[0].astype(int) for driver in (opencl(), other))
    assert np.abs(ours - theirs).max() > 25
    check(QUANTIZED, other)


def best_rows(builder, x):
    """The scores are equal but for their last bits."""
    scores = builder.add(ops.FullyConnected(), x, Tensor.constant(np.zeros((1, 8), np.float32)), constant(1))
    return builder.add(ops.Gather(0), x, builder.add(ops.TopK(0), scores, integers(8)))


def test_another_order_of_close_scores_is_no_fault(tmp_path):
    graph = build(best_rows, real(16, 8))
    other = opencl(kernel_path=tampered(tmp_path, "value.x += row * 1e-6f;"))
    (x,) = random_inputs(graph)
    assert np.array_equal(other.prepare(graph).run([x])[0][:, 0], x[:7:-1])
    check(graph, other)


def test_a_fault_before_a_choice_or_in_it_is_caught(tmp_path):
    graph = build(best_rows, real(16, 8))
    check(graph, opencl())
    with pytest.raises(MismatchError, match="of its fully_connected is off by up to"):
        check(graph, opencl(kernel_path=tampered(tmp_path / "layer", "if (row == 7) value.x += 0.1f;")))
    (tmp_path / "sort.cl").write_text((PACKAGED / "sort.cl").read_text().replace("middle < entry", "middle > entry"))
    with pytest.raises(MismatchError, match="top_k chose other indices"):
        check(graph, opencl(kernel_path=str(tmp_path)))


def test_the_run_that_serves_must_agree_with_the_one_that_was_judged():
    inputs = random_inputs(QUANTIZED)
    (result,) = opencl().prepare(QUANTIZED).run(inputs)
    with pytest.raises(MismatchError, match="on average"):
        ReferenceResult(QUANTIZED, inputs, opencl()).check([result[::-1]])
    with pytest.raises(MismatchError, match=r"it gave int8\[1, 32\]"):
        ReferenceResult(QUANTIZED, inputs, opencl()).check([result[:1]])
