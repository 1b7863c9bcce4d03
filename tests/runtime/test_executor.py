import numpy as np
import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.driver import Driver, DriverError, OptionsMap
from inferd.files import ModelFiles
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.errors import ModelError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.registry import open_driver
from inferd_xnnpack import XnnpackDriver
from support.graphs import build, constant, executor_of, real
from support.models import assert_close, load, model_file, recorded_cases


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("pte_free_dimensions", [np.full((1, 2), 12)], "index 12 is out of range for a size of 12"),
        ("pte_free_dimensions", [np.full((1, 2), -1)], "index -1 is out of range"),
        ("pte_free_dimensions", [np.zeros((4, 2), int)], "input_0: axis 0 is 4, and this model takes at most 3"),
        ("pte_free_dimensions", [np.zeros((1, 2), np.int32)], "expected int64, got int32"),
        ("pte_free_dimensions", [np.zeros((1, 0), int)], "index -1 is out of range for a size of 0"),
        ("pte_scalar_input", [np.zeros(3, np.float32), np.array(4)], "exported for 3 only, got 4"),
    ],
)
def test_inputs_that_the_model_rejects(name, inputs, message):
    with pytest.raises(OperandError, match=message):
        load(model_file(name)).run("forward", inputs)


def test_a_failed_run_leaves_state_as_it_was():
    executor, state, (tolerance, cases) = load(model_file("pte_state")), {}, recorded_cases("pte_state")
    for _, inputs, outputs in cases:
        with pytest.raises(OperandError, match="index 9"):
            executor.run("forward", [inputs[0], np.array([9])], state)
        assert_close(executor.run("forward", inputs, state), outputs, tolerance)
    assert_close(executor.run("forward", cases[0][1]), cases[0][2], tolerance)


def test_an_empty_batch_gives_an_empty_answer():
    def function(b, x):
        y = b.add(ops.FullyConnected(), x, constant(3, 4))
        return y, b.add(ops.Reduce(ops.Reduction.SUM, (0,)), y)

    got = executor_of(build(function, real(None, 4))).run("forward", [np.zeros((0, 4), np.float32)])
    assert_close(got, [np.zeros((0, 3), np.float32), np.zeros(3, np.float32)], 0)


def fibonacci(b, limit):
    def below(builder, x, limit):
        return builder.add(ops.Compare(ops.Comparison.LESS), x, limit)

    def step(inner, flag, older, newer, limit):
        total = inner.binary(BinaryFunction.ADD, older, newer)
        return below(inner, total, limit), newer, total

    one = Tensor.constant(np.float32(1))
    body = build(step, real(dtype=ElementType.BOOL), real(), real(), real())
    return b.add_node(ops.While(3), (below(b, one, limit), one, one, limit), [body])[1:]


@pytest.mark.parametrize(("limit", "want"), [(0, [1, 1]), (100, [89, 144])])
def test_a_loop_can_carry_one_result_past_the_next(limit, want):
    graph, inputs = build(fibonacci, real()), [np.array(limit, np.float32)]
    assert executor_of(graph, placement="ordered").run("forward", inputs) == want
    assert open_driver("reference", OptionsMap()).prepare(graph).run(inputs) == want


def test_multiply_adds_follow_the_shapes_and_cover_both_sides_of_a_branch():
    steps = load(model_file("pte_branches")).report("forward")
    assert {step.within: step.macs for step in steps if step.macs} == {("then", "then"): 32, ("then", "else"): 32}
    executor = load(model_file("pte_free_dimensions"))
    assert sum(step.macs for step in executor.report("forward", [(2, 5)])) == 2 * 5 * 8 * 8 + 2 * 2 * 5 * 5 * 4


def test_multiply_adds_that_depend_on_data_are_those_of_the_last_run():
    executor = load(model_file("pte_data_dependent"))
    executor.run("forward", [np.zeros((6, 4), np.float32), np.array([5])])
    assert sum(step.macs for step in executor.report("forward")) == 5 * 4 * 3


@pytest.fixture
def fixed_shapes_only(monkeypatch):
    monkeypatch.setattr(XnnpackDriver, "prepare_resizable", Driver.prepare_resizable)


def test_large_shapes_do_not_all_stay_prepared(fixed_shapes_only):
    executor = executor_of(build(lambda builder, x: builder.binary(BinaryFunction.ADD, x, 1), real(None)))
    executor.run("forward", [np.zeros(5, np.float32)])
    for size, is_new in ((6, True), (5, False), (2**23, True), (2**23 + 1, True), (2**23 + 1, False), (2**23, True)):
        before = executor.preparations
        executor.run("forward", [np.zeros(size, np.float32)])
        assert executor.preparations == before + is_new


def test_what_stays_prepared_is_bounded_for_all_steps_together_with_their_folded_constants(fixed_shapes_only):
    def function(b, x):
        """Each of two steps gets a table of 34 MiB for a size of 3,000, which follows from that size alone."""
        for _ in range(2):
            table = b.broadcast(Tensor.constant(np.float32(1)), [b.size(x, 0)] * 2)
            x = b.unary(UnaryFunction.ATAN, b.reshape(b.add(ops.Matmul(), table, b.unsqueeze(x, [1])), [-1]))
        return x

    executor = executor_of(build(function, real(None)), placement="ordered")
    for size in (3000, 3001):
        executor.run("forward", [np.zeros(size, np.float32)])
    before = executor.preparations
    executor.run("forward", [np.zeros(3000, np.float32)])
    assert executor.preparations > before


def test_a_model_that_needs_more_than_one_pixel_is_tried_at_a_larger_size():
    executor = executor_of(build(lambda b, x: b.add(ops.Conv(), x, constant(1, 40, 40, 1)), real(None, None, None, 1)))
    executor.warm_up()
    assert executor.warm_shapes == {"forward": [(1, 224, 224, 1)]}


def test_a_driver_that_fails_its_trial_is_passed_over(monkeypatch):
    def fail(self, graph):
        raise DriverError("out of device memory")

    monkeypatch.setattr(XnnpackDriver, "prepare", fail)
    _, executor = Compiler(ModelFiles(model_file("pte_conv")), ModelSettings()).compile()
    assert executor.description.passed_over["xnnpack"] == "it failed a trial run: out of device memory"
    assert {step.driver for step in executor.report("forward")} == {"reference"}
    with pytest.raises(ModelError, match="xnnpack: it failed a trial run"):
        load(model_file("pte_conv"), drivers=("xnnpack",))
