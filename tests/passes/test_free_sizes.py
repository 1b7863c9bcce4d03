"""Free sizes are read where they first appear, and only where that is the same size for every request."""

import numpy as np
import pytest

from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import UnaryFunction
from inferd.passes import optimize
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
    assert set(labels(graph)) <= {"shape_of", "gather", "reshape", "concat"}


@pytest.mark.parametrize("name", NOT_TRACED)
def test_a_size_that_differs_for_some_request_is_not_confused(name):
    assert "shape_of" in labels(optimized(NOT_TRACED[name]))
