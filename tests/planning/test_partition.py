import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferd.driver import DriverError, DriverOptions, Host
from inferd.graph import ElementType, ops
from inferd.graph.errors import ModelError
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd_reference import ReferenceDriver
from support.graphs import build, compile_graph, constant, executor_of, labels, random_inputs, real, run
from support.models import assert_close


def chain(*names):
    """XNNPACK has no `atan`."""

    def function(b, x):
        for name in names:
            x = b.add(ops.FullyConnected(), x, constant(8, 8)) if name == "linear" else b.unary(UnaryFunction(name), x)
        return x

    return build(function, real(4, 8))


def steps(graph, instances=None, **settings):
    return compile_graph(graph, instances, **settings)[0].plans["forward"].steps


def layout(graph, **settings):
    return [(step.driver, *labels(step.graph)) for step in steps(graph, **settings)]


def test_each_operation_goes_to_the_first_driver_that_takes_it_and_says_why():
    first, second, _ = steps(chain("linear", "atan", "linear"))
    assert (first.driver, first.placements[0].reason) == ("xnnpack", "the first driver that supports it")
    assert (second.driver, second.placements[0].reason) == ("reference", "not on xnnpack: it has no atan")


def test_a_small_island_joins_its_neighbours():
    (step,) = steps(chain("atan", "abs", "atan"))
    assert "an island there would cost more" in {p.operation: p.reason for p in step.placements}["abs"]


@pytest.mark.parametrize(("middle", "placement"), [("abs", "ordered"), ("linear", "auto"), ("gelu", "auto")])
def test_an_island_stays_if_it_is_heavy_or_the_order_is_binding(middle, placement):
    assert [step.driver for step in steps(chain("atan", middle, "atan"), placement=placement)] == [
        "reference",
        "xnnpack",
        "reference",
    ]


def test_independent_operations_are_gathered_into_few_steps():
    def function(b, x):
        return tuple(b.unary(UnaryFunction.ATAN, b.unary(name, x)) for name in (UnaryFunction.EXP, UnaryFunction.TANH))

    assert layout(build(function, real(9))) == [("xnnpack", "exp", "tanh"), ("reference", "atan", "atan")]


def test_shape_arithmetic_does_not_cut_a_step():
    def function(b, x):
        y = b.unary(UnaryFunction.EXP, x)
        return b.unary(UnaryFunction.TANH, b.reshape(y, [b.product(b.sizes(y))])), b.pack(b.sizes(y))

    graph, x = build(function, real(None, None)), constant(2, 3).value
    assert [step.driver for step in steps(graph)] == ["xnnpack", None]
    assert_close(executor_of(graph).run("forward", [x]), [np.tanh(np.exp(x)).ravel(), np.array([2, 3])], 1e-6)


def test_all_operations_without_a_driver_are_named():
    with pytest.raises(ModelError, match=r"no listed driver runs atan \(not on xnnpack: it has no atan\), sinh"):
        steps(chain("atan", "abs", "sinh"), drivers=("xnnpack",))


class Spy(ReferenceDriver):
    feature_level = 1

    def __init__(self, answer):
        super().__init__(DriverOptions(), Host())
        self.answer, self.shown = answer, []

    def refusals(self, graph):
        self.shown += labels(graph)
        return self.answer(graph)


def with_spy(spy):
    graph = build(lambda b, x: b.convert(b.unary(UnaryFunction.EXP, x), ElementType.FLOAT16), real(4))
    return steps(graph, {"spy": spy, "reference": ReferenceDriver(DriverOptions(), Host())})


def test_a_driver_is_asked_only_about_its_slice():
    spy = Spy(lambda graph: [None])
    assert [step.driver for step in with_spy(spy)] == ["spy", "reference"]
    assert spy.shown == ["exp"]


def broken(graph):
    raise DriverError("the device is gone")


@pytest.mark.parametrize(
    ("answer", "reason"), [(broken, "the device is gone"), (lambda graph: [], "it gave 0 answers for 1 operations")]
)
def test_a_driver_that_cannot_answer_supports_nothing(answer, reason):
    (step,) = with_spy(Spy(answer))
    assert (step.driver, step.placements[0].reason) == ("reference", f"not on spy: {reason}")


@given(
    recipe=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=14),
    kept=st.lists(st.integers(0, 99), min_size=1, max_size=4),
    placement=st.sampled_from(["auto", "ordered"]),
    is_free=st.booleans(),
)
def test_any_graph_gives_the_same_answers_however_it_is_cut(recipe, kept, placement, is_free):
    def function(b, *inputs):
        tensors = [*inputs]
        for kind, first, second in recipe:
            x, y = tensors[first % len(tensors)], tensors[second % len(tensors)]
            makers = (
                lambda x=x: b.unary(UnaryFunction.ERF, x),
                lambda x=x: b.unary(UnaryFunction.TANH, x),
                lambda x=x: b.transpose(x, (1, 0)),
                lambda x=x, y=y: b.binary(BinaryFunction.ADD, x, y),
                lambda x=x, y=y: b.reshape(b.reshape(x, [-1]), b.sizes(y)),
                lambda x=x, y=y: b.add(ops.Matmul(), x, b.unary(UnaryFunction.ERF, y)),
                lambda x=x: b.broadcast(constant(1), b.sizes(x)),
            )
            tensors.append(makers[kind]())
        return tuple(tensors[-1 - index % len(tensors)] for index in kept)

    fixed = build(function, real(3, 3), real(3, 3))
    graph = build(function, real(None, None), real(3, None)) if is_free else fixed
    inputs = random_inputs(fixed)
    for got, want in zip(
        executor_of(graph, placement=placement).run("forward", inputs), run(fixed, inputs), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def test_a_long_run_on_one_driver_is_cut_into_steps():
    def negated(builder, x):
        for _ in range(2001):
            x = builder.unary(UnaryFunction.NEGATE, x)
        return x

    executor = executor_of(build(negated, real(2)))
    assert [(step.driver, step.operations) for step in executor.report("forward")] == [
        ("xnnpack", 2000),
        ("xnnpack", 1),
    ]
    assert executor.run("forward", [np.float32([1, 2])])[0].tolist() == [-1, -2]
