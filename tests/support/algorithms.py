"""Has the XNNPACK driver compute layers by one algorithm or another, and builds the blocks of vision networks."""

from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st

from inferd.driver import Host
from inferd.graph import SymbolicShapes, Tensor, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels.algorithms import Algorithm, possible_algorithms
from inferd_xnnpack.kernels.fusion import Fuser, is_layer
from inferd_xnnpack.tuning import AlgorithmSelector
from support.graphs import constant, random_inputs, run
from support.models import assert_close

CHANNELS = st.sampled_from([1, 3, 4, 7, 16, 17, 33, 50, 70])


@contextmanager
def choosing(algorithm, fuses=False):
    """Each layer gets the algorithm, or else the first of ours that it allows."""

    def choose(selector, layer):
        possible = possible_algorithms(layer)
        return algorithm if algorithm in (Algorithm.DIRECT, *possible) else possible[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AlgorithmSelector, "algorithm", choose)
        patch.setattr(AlgorithmSelector, "fuses", lambda self, chain: fuses)
        yield


def prepared(graph, algorithm=Algorithm.DIRECT, threads=1, fuses=False):
    with choosing(algorithm, fuses):
        return XnnpackDriver(XnnpackOptions(), Host(threads, threads)).prepare(graph)


def computing(program):
    """Its stages, other than the checks."""
    return [stage for stage in program.stages if stage.nodes]


def algorithms_of(graph):
    return possible_algorithms(Fuser(graph, SymbolicShapes(graph)).layer_at(next(filter(is_layer, graph.nodes))))


def check_every_algorithm(graph, threads, inputs=None, tolerance=1e-5):
    inputs = inputs or random_inputs(graph)
    (wanted,) = run(graph, inputs)
    (direct,) = map(np.array, prepared(graph).run(inputs))
    for algorithm in algorithms_of(graph):
        program = prepared(graph, algorithm, threads)
        assert algorithm in [stage.algorithm for stage in program.stages]
        for _ in range(2):  # the second finds the first one's values in its scratch memory
            (got,) = program.run(inputs)
        if wanted.dtype.kind == "f":
            assert_close([got], [wanted], tolerance)
        else:
            np.testing.assert_array_equal(got, direct, err_msg=algorithm)


SAME = ops.Window(fit=ops.Fit.SAME)


def silu(builder, x):
    return builder.binary(BinaryFunction.MULTIPLY, x, builder.unary(UnaryFunction.SIGMOID, x))


ACTIVATIONS = {
    "silu": silu,
    "leaky_relu": lambda builder, x: builder.add(ops.Unary(UnaryFunction.LEAKY_RELU, 0.1), x),
    "prelu": lambda builder, x: builder.binary(BinaryFunction.PRELU, x, constant(x.shape[-1])),
    **{
        name: lambda builder, x, name=name: builder.unary(UnaryFunction(name), x)
        for name in ("sigmoid", "hard_swish", "gelu", "gelu_tanh")
    },
}


def conv(builder, x, channels, size=1, groups=1, seed=0):
    depth = x.shape[-1] // groups
    weights = Tensor.constant(constant(channels, size, size, depth, seed=seed).value / np.float32(size * depth**0.5))
    return builder.add(ops.Conv(SAME if size > 1 else ops.Window(), groups), x, weights, constant(channels, seed=seed))


def split_block(builder, x, half):
    """A YOLO's block, as the passes leave it."""
    y = silu(builder, conv(builder, x, 2 * half))
    second = builder.slice(y, 3, half, 2 * half)
    third = builder.binary(BinaryFunction.ADD, second, silu(builder, conv(builder, second, half, 3)))
    fourth = conv(builder, third, half, 3, half)
    return conv(builder, builder.add(ops.Concat(3), y, third, fourth), 7)
