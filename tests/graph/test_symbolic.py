"""Symbolic sizes are what plain integers, and the reference driver, make of the same numbers."""

import itertools
import operator
import random

import numpy as np
import pytest

from inferd.graph import ElementType, Graph, GraphBuilder, OperandError, SymbolicShapes, ops, sizes
from inferd.graph.sizes import Expression, Symbol
from inferd.registry import evaluate, run_on_reference
from support.graphs import real
from support.random_graphs import Maker, SizesMaker

FORMULAS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    (lambda a, b: a // (b * b + 1), lambda a, b: a // (b * b + 1)),
    (lambda a, b: (a * 6 + b) // -3 + a % 4, lambda a, b: (a * 6 + b) // -3 + a % 4),
    (lambda a, b: a * (b * b + 2) // (b * b + 2), lambda a, b: a),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda a, b: sizes.minimum(a - b, 1) + sizes.maximum(b + 1, a), lambda a, b: a + 1),
    (lambda a, b: 2 * a * a - a + a * b, lambda a, b: 2 * a * a - a + a * b),
    (lambda a, b: sizes.select(1 - sizes.equal(a * b, 0), a * b, a), lambda a, b: a * b or a),
    (sizes.equal, operator.eq),
    (sizes.less, operator.lt),
    (lambda a, b: sizes.select(sizes.at_least(a, 2), a, b), lambda a, b: a if a >= 2 else b),
]


@pytest.mark.parametrize("seed", range(20))
def test_expressions_have_the_values_of_their_formulas(seed):
    pick, symbols = random.Random(seed).choice, [Symbol("a"), Symbol("b")]
    points = list(itertools.product([0, 1, 2, 7], repeat=2))
    made = [(Expression.of(symbol), [point[at] for point in points]) for at, symbol in enumerate(symbols)]
    made += [(number, [number] * len(points)) for number in (-2, 0, 1, 3)]
    for _ in range(25):
        (symbolic, plain), (a, first), (b, second) = pick(FORMULAS), pick(made), pick(made)
        result, wanted = symbolic(a, b), list(map(plain, first, second))
        assert [sizes.evaluate([result], dict(zip(symbols, point, strict=True)))[0] for point in points] == wanted
        low, high = sizes.bounds(result)
        assert low <= min(wanted) <= max(wanted) <= high
        made += [(result, wanted)] * (max(map(abs, wanted)) < 1000)


def test_equal_sizes_have_one_form():
    batch, past, new = (Expression.of(Symbol(name)) for name in ("batch", "past", "new"))
    assert (past + new) * batch * 576 // (batch * (new + past) * 64) == 9
    assert sizes.minimum(past, 2**63 - 1) == past
    assert sizes.broadcast([sizes.broadcast([batch, past]), 1, batch]) == sizes.broadcast([past, batch])


def test_what_exporters_spell_out_is_simplified():
    batch, other = (Expression.of(Symbol(name)) for name in ("batch", "other"))
    length = Expression.of(Symbol("length", 1))
    assert sizes.minimum(other - 5, 0) + 2 * sizes.maximum(other - 5, 0) - sizes.maximum(5 - other, 0) == 2 * other - 10
    assert (other - 1) // 2 + 1 == (other + 1) // 2
    assert sizes.less(2 * length * length - length, 1) == 0
    assert sizes.select(sizes.equal(batch * length, 0), batch, batch * length) == batch * length
    assert sizes.select(sizes.equal(batch, 0), sizes.broadcast([batch, other]), batch) == batch


def agrees_with_reference(graph, shapes):
    """Tells whether the graph takes the shapes."""
    known = SymbolicShapes(graph)
    every = [y for node in graph.nodes for y in node.outputs]
    try:
        results = run_on_reference(Graph(graph.inputs, graph.nodes, every), [np.ones(s, np.float32) for s in shapes])
    except OperandError:
        return False
    found = dict(zip((*graph.inputs, *every), (*map(np.empty, shapes), *results), strict=True))
    symbols = {
        symbol: int(found[x].flat[at]) if is_element else found[x].shape[at]
        for symbol, (x, at, is_element) in known.origins.items()
    }
    assert all(sizes.evaluate([condition.holds for condition in known.conditions], symbols))
    for y in every:
        assert tuple(sizes.evaluate(known.shape(y), symbols)) == found[y].shape, graph.producers[y]
        if (values := known.values(y)) is not None and not y.dtype.is_float:
            assert sizes.evaluate(values.flat, symbols) == found[y].ravel().tolist()
    return True


def test_random_graphs_have_the_shapes_that_the_reference_gives():
    taken = 0
    for seed in range(150):
        maker = (Maker, Maker, SizesMaker)[seed % 3](seed)
        graph = maker.graph()
        for _ in range(4):
            shapes = [[size or maker.pick([0, 1, 2, 2, 3, 3]) for size in x.shape] for x in graph.inputs]
            taken += agrees_with_reference(graph, shapes)
    assert taken > 200


@pytest.mark.parametrize("fit", ops.Fit)
@pytest.mark.parametrize("may_overhang", [False, True])
def test_windows_take_exactly_the_sizes_that_meet_the_conditions(fit, may_overhang):
    padding = ((1, 0), (0, 0)) if fit in (ops.Fit.FLOOR, ops.Fit.CEIL) else ops.NO_PADDING
    op = ops.MaxPool((5, 1), ops.Window((2, 1), padding=padding, fit=fit, may_overhang=may_overhang))
    builder, x = GraphBuilder(evaluate), real(1, None, 1, 1)
    graph = builder.finish([x], [builder.add(op, x)])
    known = SymbolicShapes(graph)
    for height in range(12):
        holds = sizes.evaluate([each.holds for each in known.conditions], dict.fromkeys(known.origins, height))
        assert agrees_with_reference(graph, [(1, height, 1, 1)]) == all(holds)


def test_sizes_that_pass_through_floats_are_rounded_as_floats():
    builder, x = GraphBuilder(evaluate), real(None)
    scaled = builder.binary(ops.BinaryFunction.MULTIPLY, builder.convert(builder.size(x, 0), ElementType.FLOAT32), 0.7)
    stop = builder.convert(builder.unary(ops.UnaryFunction.FLOOR, scaled), ElementType.INT64)
    graph = builder.finish([x], [builder.slice(x, 0, 0, stop)])
    assert len(SymbolicShapes(graph).origins) == 1
    assert all(agrees_with_reference(graph, [(length,)]) for length in range(0, 100, 10))
