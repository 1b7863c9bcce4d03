"""When an executor answers in half precision. A stand-in plays that part, so that any processor can run this."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from inferd.driver import DeclinedError
from inferd.graph import ops
from inferd.planning.verdict import SECONDS_BETWEEN_CHECKS
from inferd.runtime import executor as executors
from inferd.runtime import preparations
from inferd_xnnpack.driver import XnnpackDriver
from support.graphs import build, constant, executor_of, real, run

GRAPH = build(lambda builder, x: builder.add(ops.FullyConnected(), x, constant(8, 8)), real(2, 8))
X = constant(2, 8).value


@pytest.fixture
def half(monkeypatch):
    """Its results are the right ones times `factor`. By its clock a run takes 1, and one in half `seconds`."""
    state = SimpleNamespace(factor=1.001, seconds=0.5, overflows=False, runs=0, now=0.0)
    prepare = XnnpackDriver.prepare

    def in_full(driver, graph):
        program = prepare(driver, graph)

        def timed(inputs):
            state.now += 1
            return program.run(inputs)

        return SimpleNamespace(run=timed)

    def in_half(driver, graph):
        program = prepare(driver, graph)

        def scaled(inputs):
            state.runs += 1
            state.now += state.seconds
            if state.overflows:
                raise DeclinedError(inputs)
            return [y * np.float32(state.factor) for y in program.run(inputs)]

        return SimpleNamespace(run=scaled)

    monkeypatch.setattr(XnnpackDriver, "prepare", in_full)
    monkeypatch.setattr(XnnpackDriver, "prepare_in_half", in_half)
    clock = SimpleNamespace(perf_counter=lambda: state.now, monotonic=lambda: state.now)
    for module in (executors, preparations):
        assert module.time is time
        monkeypatch.setattr(module, "time", clock)
    state.executor = executor_of(GRAPH)
    state.full = state.executor.trial_run("forward", [X])[0].copy()
    return state


def answers_in_half(half, requests=1):
    return [not np.array_equal(half.executor.run("forward", [X])[0], half.full) for _ in range(requests)]


def test_it_answers_once_three_real_requests_have_agreed(half):
    for _ in range(5):
        half.executor.trial_run("forward", [X])
    assert half.executor.half_precision.cause == "checking"
    assert answers_in_half(half, 5) == [False, False, False, True, True]
    assert str(half.executor.half_precision).endswith("3 real requests agreed with float32, and took 50% of its time")


@pytest.mark.parametrize(
    ("change", "cause"), [({"seconds": 0.95}, "slower"), ({"factor": 1.2}, "wrong"), ({"overflows": True}, "failed")]
)
def test_it_never_answers_unless_it_is_right_and_faster(half, change, cause):
    vars(half).update(change)
    assert not any(answers_in_half(half, 3))
    runs = half.runs
    assert not any(answers_in_half(half, 3))
    assert (half.executor.half_precision.cause, half.runs) == (cause, runs)


def test_a_request_that_overflows_gets_the_answer_in_float32_and_so_do_all_after_it(half):
    assert answers_in_half(half, 4)[-1]
    half.overflows = True
    assert not any(answers_in_half(half))
    half.overflows = False
    assert not any(answers_in_half(half, 4))
    assert str(half.executor.half_precision) == "not in half precision: a value overflowed"


def test_a_request_with_a_nan_is_no_overflow(half):
    assert answers_in_half(half, 4)[-1]
    bad = X.copy()
    bad[0, 0] = np.nan
    np.testing.assert_array_equal(half.executor.run("forward", [bad])[0], run(GRAPH, [bad])[0])
    assert all(answers_in_half(half))


def test_checks_go_on(half):
    assert answers_in_half(half, 4)[-1]
    half.now += SECONDS_BETWEEN_CHECKS
    assert answers_in_half(half, 2) == [False, True]
    half.now += SECONDS_BETWEEN_CHECKS
    half.factor = 1.2
    assert not any(answers_in_half(half, 2))
    assert half.executor.half_precision.cause == "wrong"
