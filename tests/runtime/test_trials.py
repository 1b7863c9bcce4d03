"""Invented input stays small, and so does what a model makes of it."""

import numpy as np
import pytest

from inferd.graph import ElementType
from inferd.graph.model import Port
from inferd.runtime.trials import trial_shapes, trials
from support.models import load
from support.onnx_graphs import parsed, saved

#: Each pixel meets every other: 4 MiB at 32 by 32, and 9 GiB at 224 by 224.
ALL_PAIRS = """pairs (float[1, height, width] x) => (float y) <int64[2] column = {-1, 1}, int64[2] row = {1, -1}> {
    down = Reshape(x, column)
    across = Reshape(x, row)
    differences = Sub(down, across)
    y = ReduceMax<keepdims = 0>(differences)
}"""
#: The number of positions comes from the values, and is at least 2,048 for each element.
STRETCHED = """stretched (float[1, length] x) => (float y) <float zero = {0}, float one = {1}, float hop = {2048}> {
    durations = Add(x, hop)
    total = ReduceSum<keepdims = 0>(durations)
    positions = Range(zero, total, one)
    axes = Constant<value_ints = [1]>()
    column = Unsqueeze(positions, axes)
    waves = Mul(column, x)
    y = ReduceMax<keepdims = 0>(waves)
}"""
#: It takes little memory, but 2**24 multiply-adds for each of the rows, which are 5 for each element.
HEAVY = """heavy (float[1, length] x) => (float y) <int64[2] size = {4096, 4096}, int64[3] wide = {4096, 1, 5}> {
    order = Transpose(x)
    spread = Expand(order, wide)
    rows = Transpose<perm = [1, 2, 0]>(spread)
    first = ReduceMax<keepdims = 0>(x)
    weights = Expand(first, size)
    product = MatMul(rows, weights)
    y = ReduceMax<keepdims = 0>(product)
}"""


def port(*dims, most=None):
    shape = tuple(dim if isinstance(dim, int) else None for dim in dims)
    names = tuple(dim if isinstance(dim, str) else "" for dim in dims)
    return Port("x", ElementType.FLOAT32, shape, most, dim_names=names)


@pytest.mark.parametrize(
    ("ports", "second"),
    [
        ([port("batch", "phonemes"), port("batch"), port(3)], [(1, 32), (1,), (3,)]),
        ([port(None, None), port(None)], [(1, 32), (1,)]),
        ([port("batch", "tokens"), port("tokens")], [(1, 32), (32,)]),
        ([port("batch", "samples"), port(2, "batch", 128)], [(1, 32), (2, 1, 128)]),
        ([port("any", 3, "any", "any")], [(1, 3, 32, 32)]),
        ([port(None)], [(32,)]),
    ],
)
def test_a_batch_is_1_wherever_it_is(ports, second):
    assert list(trial_shapes(ports))[1] == second


def test_the_largest_stated_shape_is_tried_first_unless_it_is_huge():
    def tried(most):
        return [shapes[0] for shapes, _ in trials([port(None, None, most=most)])]

    assert tried((4, 100)) == [(4, 100), (1, 1), (1, 32), (1, 100), (4, 100)]
    assert tried((64, 2**20)) == [(1, 1), (1, 32), (1, 224), (1, 512)]


@pytest.mark.parametrize(
    ("text", "shape"),
    [(ALL_PAIRS, (1, 32, 32)), (STRETCHED, (1, 32)), (HEAVY, (1, 32))],
    ids=["pairs", "stretched", "heavy"],
)
def test_tuning_and_measuring_stop_short_of_sizes_that_cost_too_much(tmp_path, text, shape):
    executor = load(saved(tmp_path, parsed(text)))
    executor.warm_up(largest_first=True)
    assert executor.warm_shapes == {"forward": [shape]}
    assert [x.shape for x in executor.accepted_random_inputs("forward")] == [shape]


def test_the_shapes_of_a_real_request_are_not_bounded(tmp_path):
    executor = load(saved(tmp_path, parsed(ALL_PAIRS)))
    executor.warm_up({"forward": [(1, 92, 92)]})
    assert executor.warm_shapes == {"forward": [(1, 92, 92)]}
    assert executor.run("forward", [np.arange(92 * 92, dtype=np.float32).reshape(1, 92, 92)]) == [92 * 92 - 1]
