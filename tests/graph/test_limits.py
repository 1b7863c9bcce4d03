"""Whatever the format, a graph past a limit is refused before it is built or run."""

import numpy as np
import pytest

from inferd.formats.composites.control import branch, loop
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, OperandError, Tensor, builder, ops
from inferd.graph.errors import ModelError
from inferd.graph.limits import MAX_ELEMENTS, MAX_NESTING
from support.graphs import build, executor_of, real

FLAG = Tensor(ElementType.BOOL, ())


def nested(b, depth):
    if not depth:
        return [b.unary(ops.UnaryFunction.NOT, FLAG)]
    return branch(b, FLAG, lambda inner: nested(inner, depth - 1), lambda _: [FLAG])


def test_nesting():
    graph = build(lambda b, _: nested(b, MAX_NESTING)[0], FLAG)
    assert not executor_of(graph).run("forward", [np.array(True)])[0]
    with pytest.raises(ModelError, match=f"nested deeper than the limit of {MAX_NESTING}"):
        build(lambda b, _: nested(b, MAX_NESTING + 1)[0], FLAG)


def test_the_nodes_of_bodies_count(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 5)
    build(lambda b, _: nested(b, 4)[0], FLAG)
    with pytest.raises(ModelError, match="more operations than the limit of 5"):
        build(lambda b, _: nested(b, 5)[0], FLAG)


def test_a_tensor_that_the_model_or_a_request_makes_too_large():
    message = f"over the limit of {MAX_ELEMENTS} elements"
    with pytest.raises(OperandError, match=message):
        build(lambda b, x: b.broadcast(x, [MAX_ELEMENTS + 1]), real(1))
    executor = executor_of(build(lambda b, *xs: b.add(ops.Broadcast(), *xs), real(1), Tensor(ElementType.INT64, (2,))))
    with pytest.raises(OperandError, match=message):
        executor.run("forward", [np.float32([1]), np.array([MAX_ELEMENTS, 2])])


def test_the_warm_up_gives_up_on_a_loop_that_zeros_never_leave_and_a_request_does_not():
    def count_up(b, step):
        def turn(inner, carried):
            total = Expr(inner, carried[1]) + step
            return [(total < 1500).tensor, total.tensor]

        return loop(b, [Tensor.constant(True), step], turn)[1]

    executor = executor_of(build(count_up, real()))
    executor.warm_up()
    assert executor.run("forward", [np.array(1, np.float32)])[0] == 1500
