"""A pass can ask for any tensor's symbolic shape, and turn a size back into nodes."""

import itertools

import numpy as np
import pytest

from inferd.graph import GraphBuilder, sizes
from inferd.graph.ops import UnaryFunction
from inferd.passes.shapes import BuilderShapes
from inferd.registry import evaluate, run_on_reference
from support.graphs import real

FORMULAS = [
    lambda a, b: 3 * a * b - b + 2,
    lambda a, b: (a - 3) // 2 + a // (b + 1),
    lambda a, b: sizes.minimum(a, b) * sizes.maximum(a, 2),
    lambda a, b: sizes.select(sizes.less(a, b), a, 7) + sizes.equal(a, 2),
    lambda a, b: sizes.broadcast([a, sizes.select(sizes.less(b, 2), 1, a)]),
    lambda a, b: sizes.select(b, a // b, 3),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_nodes_of_a_size_compute_it(formula):
    builder, x = GraphBuilder(evaluate), real(None, None)
    shapes = BuilderShapes(builder)
    size = formula(*shapes.shape(x))
    graph = builder.finish([x], [shapes.size(size)])
    for shape in itertools.product([0, 1, 2, 5], repeat=2):
        (result,) = run_on_reference(graph, [np.ones(shape, np.float32)])
        assert [result] == sizes.evaluate([size], dict(zip(shapes.origins, shape, strict=True)))


def test_shapes_follow_a_long_chain_and_later_nodes():
    builder, x = GraphBuilder(evaluate), real(None, 4)
    shapes, y = BuilderShapes(builder), x
    for _ in range(3000):
        y = builder.unary(UnaryFunction.TANH, y)
    rows, _ = shapes.shape(y)
    assert shapes.shape(builder.reshape(y, [shapes.size(2 * rows), -1])) == (2 * rows, 2)
    assert shapes.shape(x) == (rows, 4)
