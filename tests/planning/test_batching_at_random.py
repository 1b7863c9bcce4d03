"""Whenever the proof passes a random graph, joined requests get the answers that they get alone."""

import os
from contextlib import suppress

import numpy as np
import pytest

from inferd.formats.composites.arranging import full, iota, move_axis
from inferd.formats.composites.control import branch, loop, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import scatter_elements, top_k, with_batch_positions
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.passes.pipeline import optimize
from inferd.planning.batching import prove_batching
from inferd.registry import evaluate
from support.graphs import executor_of, method_of, real
from support.random_graphs import Maker

GROUPS, GRAPHS_IN_A_GROUP = int(os.environ.get("INFERD_MUTATIONS", "40")) // 8, 200


class BatchMaker(Maker):
    """Its inputs have a free first axis. No idiom knows where the rows are, so each may keep them apart or not.

    In double precision, rounding cannot hide a leak or pass for one.
    """

    dtype = ElementType.FLOAT64

    def __init__(self, seed):
        super().__init__(seed)
        self.inputs = [real(None, *x.shape[1:], dtype=self.dtype) for x in self.inputs]
        self.made = [Expr(self.builder, x) for x in self.inputs]

    def graphs(self):
        """One for each axis of the result that could hold the rows, so that any belief of the proof is tested."""
        self.extend([*self.idioms(), *[self.add_merged_axes, self.add_slice, self.add_loop] * 2], 1, 4)
        result = self.made[-1].tensor
        free = [axis for axis, size in enumerate(result.shape) if size is None]
        return [self.builder.finish(self.inputs, [move_axis(self.builder, result, axis, 0)]) for axis in free]

    def request(self):
        rows, magnitude = self.random.randint(1, 3), self.pick([0.01, 1, 30])
        return [self.constant(rows, *self.sizes[1:]).value * magnitude for _ in self.inputs]

    def size(self, x):
        return Expr(self.builder, self.builder.size(x.tensor, self.axis(x)))

    def add_merged_axes(self, x):
        """It merges two neighbours, works on the result, and splits them again, perhaps in the wrong order."""
        x = self.pick([x, self.add_transpose(x)])
        sizes, axis = self.builder.sizes(x.tensor), self.pick(range(x.tensor.rank - 1))
        before, pair, after = sizes[:axis], sizes[axis : axis + 2], sizes[axis + 2 :]
        merged = x.reshape([*before, self.pick([-1, self.builder.product(pair)]), *after])
        merged = self.pick([self.add_unary, self.add_softmax, self.add_affine, self.add_running_sum])(merged)
        return merged.reshape([*before, *self.pick([pair, pair[::-1], [-1, pair[1]], [pair[0], -1]]), *after])

    def add_running_sum(self, x):
        return x.add(ops.Cumulative(Reduction.SUM, self.axis(x)))

    def add_norm(self, x):
        scale = self.pick([self.constant(), self.pick(self.made)])
        if self.pick([True, False]):
            return x.add(ops.RmsNorm(0.01), scale)
        return x.add(ops.LayerNorm(self.axis(x), 0.01), scale, self.constant())

    def add_size_as_value(self, x):
        if self.pick([True, False]):
            return x * self.size(x).to(self.dtype)
        return x + iota(self.builder, self.size(x).size, self.axis(x), x.tensor.rank).to(self.dtype)

    def add_size_as_bound(self, x):
        source = self.pick([x, Expr(self.builder, self.constant(20, *[1] * (x.tensor.rank - 1)))])
        bounds = self.pick([(0, self.size(x).size), (self.size(x).size, 99)])
        return x + self.builder.slice(source.tensor, self.axis(source), *bounds)

    def add_dense_layer(self, x):
        op = ops.FullyConnected(self.pick([ops.InputGrid.ROWS, ops.InputGrid.TENSOR]), quantize_input=True)
        return x.add(self.pick([op, ops.FullyConnected()]), self.constant(3, x.tensor.shape[-1] or 2))

    def add_product_of_two(self, x):
        other = self.pick(self.made)
        return x.add(ops.Matmul(), self.pick([other, self.add_transpose(other)]))

    def add_attention(self, x):
        keys = self.pick([x, self.pick(self.made), self.constant(2, x.tensor.shape[-1] or 2)])
        mask = self.pick([[], [self.pick([self.add_slice, self.add_reduction])(self.pick(self.made))]])
        return x.add(ops.Attention(0.1), keys, keys, *mask)

    def add_decoding(self, x):
        x = x.unsqueeze(*self.random.sample(range(4), max(4 - x.tensor.rank, 0)))
        starts = (x.reduce(Reduction.MAX, [1, 2, 3]) > 0).to(ElementType.INT64)
        cache = x.add(ops.UpdateCache(), -x, starts, self.builder.pack([4]))
        return x.add(ops.SpanAttention(0.1), cache, cache, self.pick([starts.unsqueeze(1), starts]) + 1)

    def add_rotary(self, x):
        return x.add(ops.Rotary(self.pick([True, False])), self.pick(self.made), self.pick(self.made))

    def add_spectrum(self, x):
        return x.unsqueeze(-1).add(ops.Concat(x.tensor.rank), x.unsqueeze(-1)).add(ops.Fourier()) * 0.2

    def add_sorting(self, x):
        axis = self.axis(x)
        return top_k(self.builder, x.tensor, axis, self.pick([1, self.builder.size(x.tensor, axis)]))[0]

    def add_lookup(self, x):
        indices = -(self.pick(self.made) > 0.001).to(ElementType.INT64)
        source = self.pick([x, Expr(self.builder, self.constant(*[5] * x.tensor.rank))])
        axis = self.axis(source)
        match self.pick(range(5)):
            case 0:
                return source.take(axis, indices)
            case 1:
                return source.add(ops.GatherElements(axis), indices)
            case 2:
                depth = self.pick([0, 1, 1, 2])
                return source.add(
                    ops.GatherNd(), with_batch_positions(self.builder, indices.unsqueeze(-1).tensor, depth)
                )
            case 3:
                return source.add(ops.ScatterNd(), Tensor.constant([[0]]), source.take(0, -1).unsqueeze(0))
        op = ops.ScatterNd(combine=self.pick([None, Reduction.SUM]))
        return scatter_elements(self.builder, op, source.tensor, axis, indices.tensor, self.pick(self.made).tensor)

    def add_branch_on_values(self, x):
        condition = self.pick([x.reduce(Reduction.MAX, range(x.tensor.rank)) > 2, self.size(x) > 1])
        return branch(self.builder, condition.tensor, lambda b: [(-Expr(b, x.tensor)).tensor], lambda b: [x.tensor])[0]

    def add_recurrence(self, x):
        x, axis = self.add_transpose(x), self.axis(x)
        op = self.pick([ops.Unary(UnaryFunction.TANH), ops.Softmax(max(axis - 1, 0))])
        zeros = full(self.builder, self.builder.sizes(x.tensor)[1:], 0, self.dtype)

        def turn(inner, values):
            return [(Expr(inner, values[0]) + values[1]).add(op).tensor] * 2

        return self.pick(scan(self.builder, [zeros], [x.tensor], turn))

    def add_loop(self, x):
        """It shrinks large values, for a number of turns or until all are small."""
        limit, kind = self.pick([Expr(self.builder, 4), self.size(x)]).tensor, self.pick(range(5))

        def turn(inner, values):
            _, count, old = (Expr(inner, value) for value in values)
            is_large = abs(old) > (count.to(self.dtype) * -0.3 + 1 if kind == 3 else 1)
            goes_on = count < limit
            goes_on = goes_on & is_large.reduce(Reduction.MAX, range(x.tensor.rank)) if kind else goes_on
            return [
                goes_on.tensor,
                (count + 1).tensor,
                (old * 0.4 if kind < 2 else (old * 0.4).where(is_large, old)).tensor,
            ]

        _, count, result = loop(self.builder, [Tensor.constant(True), Tensor.constant(0), x.tensor], turn)
        return Expr(self.builder, count).to(self.dtype) + result if kind == 4 else result


def answer(executor, request):
    """None if it is rejected."""
    with suppress(OperandError):
        return np.array(executor.run("forward", request)[0])
    return None


def is_proved_and_run(seed):
    """Raises `AssertionError` if the proof is wrong."""
    maker = BatchMaker(seed)
    graphs = maker.graphs()
    if seed % 2:
        with suppress(OperandError):  # a pass may find that no size fits
            graphs = [optimize(graph, OptimizationLevel.ALL, evaluate) for graph in graphs]
    graph = next((graph for graph in graphs if not prove_batching(method_of(graph)).obstacle), None)
    if graph is None:
        return False
    executor = executor_of(graph, drivers=("reference",))
    requests = [maker.request() for _ in range(maker.random.randint(2, 3))]
    joined = answer(executor, [np.concatenate(parts) for parts in zip(*requests, strict=True)])
    alone = [answer(executor, request) for request in requests]
    message = f"seed {seed}: {graph.nodes}"
    assert (joined is None) == any(x is None for x in alone), message
    if joined is not None:
        assert [len(x) for x in alone] == [len(request[0]) for request in requests], message
        np.testing.assert_allclose(joined, np.concatenate(alone), 1e-6, 1e-6, err_msg=message, strict=True)
    return joined is not None and bool(graph.nodes)


@pytest.mark.parametrize("group", range(GROUPS))
def test_what_is_proved_is_true_and_a_fair_share_is_proved(group):
    seeds = range(group * GRAPHS_IN_A_GROUP, (group + 1) * GRAPHS_IN_A_GROUP)
    assert 0.2 < np.mean([*map(is_proved_and_run, seeds)]) < 0.7
