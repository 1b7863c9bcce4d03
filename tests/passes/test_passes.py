"""Each pass: what it leaves, where it must not fire, and that the answers stay."""

import numpy as np
import pytest

from inferd.formats.composites.normalizing import batch_norm
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.graph import Tensor, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import BinaryFunction
from inferd.graph.validation import validate
from inferd.passes.pipeline import PASSES, optimize, run_pass
from inferd.registry import evaluate
from support.graphs import build, constant, executor_of, integers, labels, quantized, random_inputs, real, run
from support.models import assert_close

RELU = ops.Clamp((0.0, np.inf))
ADD, MULTIPLY = BinaryFunction.ADD, BinaryFunction.MULTIPLY


def linear(b, x, **attributes):
    return b.add(ops.FullyConnected(**attributes), x, constant(4, 4))


def channels_first(b, op, x, weights):
    return to_channels_first(b, b.add(op, to_channels_last(b, x), weights))


def residual_block(b, x):
    statistics = [Tensor.constant(np.abs(constant(4, seed=seed).value)) for seed in range(4)]
    inner = b.add(RELU, batch_norm(b, channels_first(b, ops.Conv(), x, constant(4, 1, 1, 4)), *statistics, 1e-3))
    joined = b.add(
        ops.Concat(1), b.binary(ADD, channels_first(b, ops.Conv(), inner, constant(4, 1, 1, 4)), inner), inner
    )
    return b.add(ops.Reduce(ops.Reduction.MEAN, (2, 3), keep_dims=True), joined)


def shared(b, x):
    y = linear(b, x)
    return b.add(RELU, y), b.binary(ADD, y, 1.0)


def case(name, function, x, *left):
    return pytest.param(function, x, list(left), id=name)


@pytest.mark.parametrize(
    ("function", "x", "left"),
    [
        case(
            "nchw",
            residual_block,
            real(2, 4, 5, 3),
            "transpose",
            "conv",
            "conv",
            "add",
            "concat",
            "reduce_mean",
            "reshape",
        ),
        case("constants", lambda b, x: b.binary(ADD, x, b.add(RELU, constant(2000))), real(2000), "add"),
        case(
            "no-huge-constant",
            lambda b, x: b.binary(ADD, x, b.broadcast(constant(1), [2**19])),
            real(1),
            "broadcast",
            "add",
        ),
        case("reshapes", lambda b, x: b.add(RELU, b.reshape(b.reshape(x, [6]), [2, 3])), real(2, 3), "clamp"),
        case(
            "reversal-stays",
            lambda b, x: b.add(ops.Slice((0,), (-1,)), x, integers(-1), integers(-9)),
            real(4),
            "slice",
        ),
        case(
            "matmul",
            lambda b, x: b.binary(ADD, constant(5), b.add(ops.Matmul(), x, constant(4, 5))),
            real(3, 4),
            "fully_connected",
        ),
        case(
            "row-term-stays",
            lambda b, x: b.binary(ADD, linear(b, x), constant(4, 1)),
            real(4, 4),
            "fully_connected",
            "add",
        ),
        case(
            "wider-term-stays",
            lambda b, x: b.binary(ADD, linear(b, x), constant(1, 1, 4)),
            real(4, 4),
            "fully_connected",
            "add",
        ),
        case(
            "factor-after-activation-stays",
            lambda b, x: b.binary(MULTIPLY, linear(b, x, activation=(0.0, 1.0)), -2.0),
            real(3, 4),
            "fully_connected",
            "multiply",
        ),
        case("shared-result-stays", shared, real(3, 4), "fully_connected", "clamp", "add"),
        case(
            "disjoint-clamps",
            lambda b, x: b.add(ops.Clamp((2.0, 3.0)), linear(b, x, activation=(0.0, 1.0))),
            real(3, 4),
            "fully_connected",
        ),
        case(
            "clamp-that-requantises-stays",
            lambda b, x: b.add(
                RELU, b.add(ops.Binary(ADD), x, x, encoding=x.encoding), encoding=quantized(scale=0.01).encoding
            ),
            quantized(9),
            "add",
            "clamp",
        ),
        case(
            "unlike-transposes-stay",
            lambda b, x: b.binary(ADD, b.transpose(x, (1, 2, 0)), b.transpose(x, (2, 0, 1))),
            real(3, 3, 3),
            "transpose",
            "transpose",
            "add",
        ),
    ],
)
def test_optimising(function, x, left):
    graph = original = build(function, x)
    inputs = random_inputs(graph)
    for rewrite, _ in PASSES:
        graph = run_pass(rewrite, graph, evaluate)
        validate(graph)
        assert_close(run(graph, inputs), run(original, inputs), 1e-6)
    assert labels(graph) == left
    assert_close(executor_of(graph).run("forward", inputs), run(original, inputs), 1e-5)


def test_each_level_does_more():
    graph = build(residual_block, real(2, 4, 5, 3))
    sizes = [len(optimize(graph, level, evaluate).nodes) for level in OptimizationLevel]
    assert sizes[0] == len(graph.nodes) > sizes[-1]
    assert sizes == sorted(sizes, reverse=True)
