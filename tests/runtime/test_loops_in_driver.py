"""Loops whose turns the driver runs, many in one call."""

import numpy as np
import pytest

from inferd.formats.composites.control import loop, scan
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.ops import UnaryFunction
from inferd_xnnpack.runtime.loops import LoopingProgram
from support.graphs import build, constant, executor_of, real
from support.models import assert_close

INT64 = ElementType.INT64


@pytest.fixture
def calls(monkeypatch):
    """The names of the programs' methods that have been called."""
    names = []
    for name in ("run", "run_turns", "run_while"):
        method = getattr(LoopingProgram, name)

        def counted(*arguments, name=name, method=method):
            names.append(name)
            return method(*arguments)

        monkeypatch.setattr(LoopingProgram, name, counted)
    return names


def counting(change):
    """A loop of `limit` turns. It carries a counter, `x`, and a value that stays; and it stacks the first two."""

    def function(builder, limit, x):
        def turn(inner, values):
            _, count, own, kept = (Expr(inner, value) for value in values)
            own, count = change(own, kept, count), count + 1
            return [each.tensor for each in (count < Expr(inner, limit), count, own, kept, count * 2, -own)]

        return tuple(loop(builder, [(Expr(builder, limit) > 0).tensor, Tensor.constant(0), x, x], turn)[1:])

    return build(function, real(dtype=INT64), real(None, 3))


def mixed(x, kept, count):
    return (x.add(ops.FullyConnected(), constant(3, 3)) * 0.2 + kept).apply(UnaryFunction.TANH)


def check(graph, *requests):
    ours, theirs = executor_of(graph, placement="ordered"), executor_of(graph, drivers=("reference",))
    for inputs in requests:
        assert_close(ours.run("forward", inputs), theirs.run("forward", inputs), 1e-5)


def request(turns, rows=2):
    return [np.array(turns), constant(rows, 3).value]


def test_any_number_of_turns_at_any_size():
    check(counting(mixed), *(request(*each) for each in ((1, 2), (16, 1), (17, 5), (3, 0), (48, 2), (0, 2), (50, 1))))


def test_many_turns_are_few_calls(calls):
    check(counting(mixed), request(500))
    assert calls.count("run_while") == 6  # of 16, 32, 64, 128 and 256 turns, and the rest
    assert calls.count("run") < 3


def test_a_value_that_grows_is_left_to_the_caller():
    def grow(builder, limit, x):
        def turn(inner, values):
            longer = Expr(inner, values[1]).add(ops.Concat(0), x)
            return [(longer.reduce(ops.Reduction.SUM, [0]) < Expr(inner, limit)).tensor, longer.tensor]

        return loop(builder, [Tensor.constant(True), x], turn)[1]

    check(build(grow, real(), real(None)), [np.array(20, np.float32), np.float32([1, 2])])


def test_a_turn_that_is_declined_starts_the_loop_again():
    def overflowing(x, kept, count):
        return (x * 4).add(ops.Softmax(1)) * 0 + x * x + 1.01

    check(counting(overflowing), [np.array(40), np.full((1, 3), 0, np.float32)])


def test_a_declined_loop_counts_each_turn_of_a_trial_once():
    def late_nan(x, kept, count):
        return mixed(x + (899 - count).to(ElementType.FLOAT32).apply(UnaryFunction.SQRT), kept, count)

    outputs = executor_of(counting(late_nan), placement="ordered").trial_run("forward", request(910))
    assert outputs[0] == 910
    assert np.isnan(outputs[1]).all()


def test_a_rejection_in_a_late_turn_ends_the_request():
    graph = counting(lambda x, kept, count: x + Expr(x.builder, constant(30)).add(ops.Gather(0), count))
    executor = executor_of(graph, placement="ordered")
    with pytest.raises(OperandError, match="index 30 is out of range for a size of 30"):
        executor.run("forward", request(31))
    assert executor.run("forward", request(30))[0] == 30


def test_a_trial_has_a_limit_on_turns(calls):
    executor = executor_of(counting(mixed), placement="ordered")
    assert executor.trial_run("forward", request(1000))[0] == 1000
    for turns in (1001, 2**62):
        with pytest.raises(OperandError, match="too many turns"):
            executor.trial_run("forward", request(turns))
    assert calls.count("run") < 9


def test_a_scan_of_any_length_and_size_is_one_call(calls):
    def function(builder, rows):
        def turn(inner, values):
            total = mixed(*(Expr(inner, value) for value in values), None)
            return [total.tensor, (total * 2).tensor]

        return tuple(scan(builder, [Expr(builder, rows).take(0, 0).tensor], [rows], turn))

    check(build(function, real(None, None, 3)), *([constant(*sizes, 3).value] for sizes in ((9, 2), (1, 7), (40, 1))))
    assert calls.count("run_turns") == 3
    assert calls.count("run") == 3  # the step that takes the first row
