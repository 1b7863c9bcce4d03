"""State that the driver updates where it lies. It must behave as if each request made new arrays."""

import numpy as np
import pytest

from inferd.config import ModelSettings
from inferd.driver import StateBuffer
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.model import Method, Model, Port, Signature
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd.planning.planner import plan_model
from inferd.registry import open_driver
from inferd.runtime.executor import Executor
from support.graphs import build, constant, real
from support.models import assert_close

INT64 = ElementType.INT64
ROWS = 3000  # so that a driver reads such a table where it lies


def executor_with(graphs, initial, drivers=("xnnpack", "reference")):
    """Each graph's last inputs and outputs are all of the state."""
    methods = {}
    for name, graph in graphs.items():
        sides = (side[: -len(initial)] for side in (graph.inputs, graph.outputs))
        ports = (tuple(Port.of(str(at), x) for at, x in enumerate(side)) for side in sides)
        methods[name] = Method(Signature(*ports, tuple(initial)), graph)
    settings = ModelSettings(drivers=drivers, placement="ordered")
    instances = {name: open_driver(name, settings.options_map) for name in drivers}
    return Executor(plan_model(Model("test", methods, initial), instances, {}, settings), settings)


def appended(builder, cache, x, at):
    return builder.add(ops.Concat(2), cache, x)


def updated(builder, cache, x, at):
    length = builder.compute_size(BinaryFunction.ADD, builder.size(cache, 2), 1)
    return builder.add(ops.UpdateCache(), cache, x, builder.broadcast(at, [1]), builder.pack([length]))


def scattered(builder, table, x, at):
    place = builder.add(ops.Concat(0), Tensor.constant(np.array([0, 1])), builder.reshape(at, [1]))
    return builder.add(ops.ScatterNd(), table, place, builder.reshape(builder.slice(x, 1, 0, 1), [3]))


def graph_with(update):
    """After the update, `early` may be rejected in its own step, and `late` in a later one."""

    def function(builder, x, at, early, late, state):
        state = update(builder, state, x, at)
        y = builder.add(ops.Gather(0), builder.add(ops.Reduce(Reduction.MAX, (0, 2)), state), early)
        return builder.add(ops.Gather(0), builder.unary(UnaryFunction.ATAN, y), late), state

    indices = (real(dtype=INT64) for _ in range(3))
    return build(function, real(1, 2, 1, 3), *indices, real(1, 2, ROWS if update is scattered else None, 3))


class Pair:
    """A model in the XNNPACK driver, and the same in the reference driver, which never updates in place."""

    def __init__(self, update):
        initial = {"h": np.zeros((1, 2, ROWS * (update is scattered), 3), np.float32)}
        methods = {"forward": graph_with(update), "peek": build(lambda builder, h: (h, h), real(1, 2, None, 3))}
        methods["other"] = graph_with(update)
        self.ours, self.theirs = (executor_with(methods, initial, *each) for each in ((), [("reference",)]))
        self._seed = 0

    def request(self, at, early=1, late=0):
        self._seed += 1
        return [constant(1, 2, 1, 3, seed=self._seed).value, *map(np.array, (at, early, late))]

    def check(self, inputs, state, wanted, method="forward"):
        assert_close(self.ours.run(method, inputs, state), self.theirs.run(method, inputs, wanted), 1e-6)
        np.testing.assert_array_equal(state["h"], wanted["h"], strict=True)

    def after(self, turns):
        states = {}, {}
        for at in range(turns):
            self.check(self.request(at), *states)
        return states


@pytest.fixture(params=[appended, updated, scattered])
def pair(request):
    return Pair(request.param)


def test_state_stays_in_its_memory_and_grows(pair):
    state, wanted, buffers = {}, {}, []
    for at in range(140):
        pair.check(pair.request(at), state, wanted)
        buffers += [] if buffers and buffers[-1] is state["h"].base else [state["h"].base]
        if at == 0:
            preparations = pair.ours.preparations
    assert all(isinstance(buffer, StateBuffer) for buffer in buffers)
    assert len(buffers) == (1 if state["h"].shape[2] == ROWS else 3)
    assert pair.ours.preparations == preparations


def refuse(outputs):
    raise MemoryError


@pytest.mark.parametrize("fault", ["early", "late", "deliver"])
def test_a_request_that_fails_changes_nothing(pair, fault):
    state, wanted = pair.after(3)
    for at in (3, 1):
        inputs = pair.request(at, **({} if fault == "deliver" else {fault: 9}))
        with pytest.raises(MemoryError if fault == "deliver" else OperandError):
            pair.ours.run("forward", inputs, state, refuse if fault == "deliver" else None)
        np.testing.assert_array_equal(state["h"], wanted["h"], strict=True)
        pair.check(pair.request(at), state, wanted)


def test_a_request_of_no_sequence_may_fail_at_its_delivery(pair):
    with pytest.raises(MemoryError):
        pair.ours.run("forward", pair.request(0), None, refuse)
    pair.after(1)


def test_a_declined_run_updates_the_state_once(pair):
    state, wanted = pair.after(3)
    inputs = pair.request(3)
    inputs[0] = np.full_like(inputs[0], np.nan)
    with pytest.raises(OperandError):
        pair.ours.run("forward", [*inputs[:3], np.array(9)], state)
    np.testing.assert_array_equal(state["h"], wanted["h"], strict=True)
    pair.check(inputs, state, wanted)
    pair.check(pair.request(2), state, wanted)


def test_a_shallow_copy_forks_a_sequence(pair):
    first = pair.after(3)
    second, third = ([*map(dict, first)] for _ in range(2))
    for states, at in ((first, 3), (second, 3), (first, 4), (third, 1), (second, 0), (third, 2)):
        pair.check(pair.request(at), *states)
        for state, wanted in (first, second, third):
            np.testing.assert_array_equal(state["h"], wanted["h"], strict=True)


def test_a_view_of_old_state_keeps_its_values(pair):
    state, wanted = pair.after(3)
    view, values = state["h"][0, 1], wanted["h"][0, 1].copy()
    pair.check(pair.request(1), state, wanted)
    np.testing.assert_array_equal(view, values)


def test_sequences_and_methods_take_turns(pair):
    sequences = pair.after(1), pair.after(4)
    buffers = [state["h"].base for state, _ in sequences]
    for turn, method in enumerate(["forward", "other", "other", "forward"]):
        for (state, wanted), start in zip(sequences, (1, 4), strict=True):
            pair.check(pair.request(start + turn), state, wanted, method)
            pair.check([], state, wanted, "peek")
    assert all(state["h"].base is buffer for (state, _), buffer in zip(sequences, buffers, strict=True))


@pytest.mark.parametrize("given", [np.zeros((1, 2, ROWS, 3), np.int8), np.zeros((1, 1, ROWS, 3), np.float32)])
def test_state_of_another_type_or_shape_is_never_run(pair, given):
    with pytest.raises(OperandError, match="the sequence's state does not fit the model: input 'h': expected"):
        pair.ours.run("forward", pair.request(0), {"h": given})


def scatter_into(builder, table, at, x):
    return builder.add(ops.ScatterNd(), table, builder.reshape(at, [1]), x)


def check_turns(graph, initial, request):
    """`request` gives the inputs for a turn, and may use or change the state."""
    results = []
    for drivers in (("xnnpack", "reference"), ("reference",)):
        executor, state = executor_with({"forward": graph}, initial, drivers), {}
        turns = ([*executor.run("forward", request(turn, state), state), *state.values()] for turn in range(4))
        results.append([x.copy() for values in turns for x in values])
    assert_close(*results, 0)


TABLE = np.zeros((ROWS, 3), np.float32)


def row_at(turn, state=None):
    return [np.array(turn), np.full(3, turn + 1, np.float32)]


def test_state_may_also_be_given_as_an_input():
    def function(builder, at, x, old, table):
        table = scatter_into(builder, table, at, x)
        return builder.binary(BinaryFunction.SUBTRACT, table, old), table

    graph = build(function, real(dtype=INT64), real(3), real(ROWS, 3), real(ROWS, 3))
    check_turns(graph, {"h": TABLE}, lambda turn, state: [*row_at(turn), state.get("h", TABLE)])


def test_one_array_may_be_given_as_two_states():
    def function(builder, at, x, first, second):
        return (
            x,
            scatter_into(builder, first, at, x),
            scatter_into(builder, second, at, builder.unary(UnaryFunction.NEGATE, x)),
        )

    def request(turn, state):
        state.update({"b": state["a"]} if state else {})
        return row_at(turn)

    check_turns(
        build(function, real(dtype=INT64), real(3), real(ROWS, 3), real(ROWS, 3)), {"a": TABLE, "b": TABLE}, request
    )


def test_the_old_state_may_be_an_output_by_way_of_a_node_that_does_nothing():
    def function(builder, at, x, table):
        same = builder.add(ops.Slice((0,), (1,)), table, builder.pack([0]), builder.pack([2**62]))
        return same, scatter_into(builder, table, at, x)

    check_turns(build(function, real(dtype=INT64), real(3), real(ROWS, 3)), {"h": TABLE}, row_at)


def test_rows_that_were_written_twice_are_put_back():
    def function(builder, places, rows, late, table):
        table = builder.add(ops.ScatterNd(), table, places, rows)
        return builder.add(ops.Gather(0), table, late), table

    graph = build(function, real(None, 1, dtype=INT64), real(None, 3), real(dtype=INT64), real(ROWS, 3))
    executor, state, places = executor_with({"forward": graph}, {"h": TABLE}), {}, np.array([[2], [5], [2]])
    executor.run("forward", [places[:1], np.ones((1, 3), np.float32), np.array(0)], state)
    with pytest.raises(OperandError):
        executor.run("forward", [places, constant(3, 3).value, np.array(ROWS)], state)
    assert np.argwhere(state["h"]).tolist() == [[2, 0], [2, 1], [2, 2]]
    assert state["h"].sum() == 3
