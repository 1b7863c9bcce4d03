"""Free sizes are read where they first appear, and only where that is the same size for every request."""

import numpy as np
import pytest

from inferd.formats.composites.arranging import pad_axis
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import UnaryFunction
from inferd.passes.pipeline import optimize
from inferd.registry import evaluate
from support.graphs import build, constant, integers, labels, real, run
from support.models import assert_close


def shape(x):
    return x.add(ops.ShapeOf())


def heavy(x):
    return x.add(ops.FullyConnected(), constant(6, 4)).apply(UnaryFunction.TANH).transpose((1, 0))


def expanded(x, y):
    """As PyTorch exports `expand`."""
    wanted = shape(y).take(0, Expr(x.builder, integers(0))).add(ops.Concat(0), integers(-1))
    return Expr(x.builder, integers(1, 1)).where(wanted.equal(-1), wanted)


def unless_zero(x):
    """As a size in an ONNX reshape is read."""
    size = shape(x).take(0, 0)
    return shape(heavy(x)).take(0, 1).where(size.equal(0), size)


TRACED = {
    "through a scalar selection": lambda x, y: unless_zero(x),
    "through layers": lambda x, y: shape(heavy(x)),
    "through a reshape": lambda x, y: shape(heavy(x).reshape([2, -1, 3])),
    "through a range": lambda x, y: shape(Expr(x.builder, 0).add(ops.Range(), shape(heavy(x)).take(0, 1), 1)),
    "through a selection": lambda x, y: shape(x.take(0, 0).add(ops.Broadcast(), expanded(x, y))),
}
NOT_TRACED = {
    "either may be 1": lambda x, y: shape(x + y),
    "a slice is clamped": lambda x, y: shape(
        Expr(x.builder, x.builder.slice(x.tensor, 0, 0, y.builder.size(y.tensor, 0)))
    ),
    "so is a constant one": lambda x, y: shape(Expr(x.builder, x.builder.slice(x.tensor, 0, 0, 2))),
    "a computed target": lambda x, y: shape(x.add(ops.Broadcast(), shape(y).maximum(1))),
    "sizes as truth": lambda x, y: shape(x).to(ElementType.BOOL).to(ElementType.INT64),
    "a product": lambda x, y: shape(x.reshape([-1])),
}


def optimized(function):
    original = build(lambda b, *xs: function(*(Expr(b, x) for x in xs)).tensor, real(None, 4), real(None, 4))
    graph = optimize(original, OptimizationLevel.BASIC, evaluate)
    for sizes in ((1, 3), (3, 1), (3, 3), (1, 1)):
        inputs = [np.ones((size, 4), np.float32) for size in sizes]
        assert_close(run(graph, inputs), run(original, inputs), 0)
    return graph


@pytest.mark.parametrize("name", TRACED)
def test_nothing_is_computed_for_its_shape_alone(name):
    graph = optimized(TRACED[name])
    assert all(node.inputs[0] in graph.inputs for node in graph.nodes if isinstance(node.op, ops.ShapeOf))
    assert set(labels(graph)) <= {"shape_of", "gather", "reshape", "concat", "multiply"}


@pytest.mark.parametrize("name", NOT_TRACED)
def test_a_size_that_differs_for_some_request_is_not_confused(name):
    assert "shape_of" in labels(optimized(NOT_TRACED[name]))


def rows(x):
    return shape(x).take(0, 0)


def sliced(x, stop):
    return Expr(x.builder, x.builder.slice(x.tensor, 0, 0, stop))


IDLE = {
    "a slice to the end": lambda x, y: sliced(x, 2**63 - 1),
    "a slice to its length": lambda x, y: sliced(x, shape(heavy(x)).take(0, 1).size),
    "a reshape and back": lambda x, y: x.reshape([-1]).reshape([rows(x).size, -1]),
    "a broadcast": lambda x, y: x.add(ops.Broadcast(), shape(-x)),
    "no padding": lambda x, y: Expr(x.builder, pad_axis(x.builder, x.tensor, 0, 0, (rows(x) - rows(-x)).size)),
    "a check that holds": lambda x, y: x.checked(rows(x) >= 0, "it cannot be"),
}


@pytest.mark.parametrize("name", IDLE)
def test_a_move_that_changes_nothing_for_any_size_goes(name):
    assert not optimized(IDLE[name]).nodes


def test_an_inferred_size_that_is_a_number_is_stated():
    assert optimized(lambda x, y: x.reshape([rows(x).size, 2, -1])).outputs[0].shape == (None, 2, 2)


def test_so_is_one_that_a_layer_demands():
    graph = optimized(lambda x, y: heavy((x + y).reshape([rows(x + y + 1).maximum(1).size, -1])))
    assert [node.inputs[0].shape for node in graph.nodes if node.op.label == "fully_connected"] == [(None, 4)]


def pooled(x):
    return x.reshape([1, rows(x).size, 1, 4]).add(ops.MaxPool((3, 1)))


#: Each refuses 2 rows in `x` with 3 in `y`, and takes 3 in both.
REFUSING = {
    "a check of a size": lambda x, y: sliced(x, rows(x).checked(rows(x) > 2, "it is too short").size),
    "a check of what is a number": lambda x, y: x.reshape([-1, Expr(x.builder, 4).checked(rows(x) > 2, "no").size]),
    "a reshape to another's size": lambda x, y: x.reshape([rows(y).size, 4]).reshape([-1, 4]),
    "zeros of another's shape": lambda x, y: (
        x + Expr(x.builder, x.builder.scalar(0, x.tensor.dtype)).add(ops.Broadcast(), shape(y))
    ),
    "a sum that is read for its shape": lambda x, y: shape(x + y),
    "a pool that is read for its shape": lambda x, y: sliced(x, (shape(pooled(x)).take(0, 1) + 2).size),
    "a division by 0": lambda x, y: sliced(x, (rows(x) * (rows(x) - 2) // (rows(x) - 2)).size),
}


@pytest.mark.parametrize("name", REFUSING)
def test_a_request_that_the_file_refuses_is_still_refused(name):
    original = build(lambda b, *xs: REFUSING[name](*(Expr(b, x) for x in xs)).tensor, real(None, 4), real(None, 4))
    graph = optimize(original, OptimizationLevel.ALL, evaluate)
    short, long = (constant(size, 4).value for size in (2, 3))
    assert_close(run(graph, [long, long]), run(original, [long, long]), 0)
    with pytest.raises(OperandError):
        run(graph, [short, long])


def test_sizes_may_be_nested_deeply():
    def nested(x, y):
        size = rows(x)
        for _ in range(400):
            size = (size + rows(y)) // 2
        return size

    assert labels(optimized(nested)).count("floor_divide") == 400


def test_a_size_that_only_floats_hold_is_computed_as_they_do():
    def model(builder, x):
        x = Expr(builder, x)
        stop = shape(x).take(0, 0).to(ElementType.FLOAT32) * 0.7
        start, step = (Tensor.constant(np.float32(number)) for number in (0, 1))
        return shape(Expr(builder, builder.add(ops.Range(), start, stop.tensor, step))).tensor

    graph = build(model, real(None))
    optimized = optimize(graph, OptimizationLevel.BASIC, evaluate)
    for length in (1, 10, 33):
        inputs = [np.zeros(length, np.float32)]
        assert_close(run(optimized, inputs), run(graph, inputs), 0)
