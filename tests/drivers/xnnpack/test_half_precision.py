"""Which nodes become float16, and how our layers compute them on a processor that can."""

import numpy as np
import pytest

from inferd.driver import DeclinedError, Host
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.passes.halving import halved
from inferd_xnnpack.runtime.native import multiplies_halves
from support.algorithms import ACTIVATIONS, SAME, algorithms_of, choosing, computing, conv, silu, split_block
from support.graphs import build, constant, random_inputs, real, run
from support.models import assert_close

needs_halves = pytest.mark.skipif(not multiplies_halves(), reason="this processor has no half precision")
#: These are shares of the range. Winograd's transforms for tiles of four magnify each rounding.
_PLAIN, _WITH_TRANSFORMS = 2e-3, 5e-3
ADD, MULTIPLY = BinaryFunction.ADD, BinaryFunction.MULTIPLY


def in_half(graph, threads=2):
    return XnnpackDriver(XnnpackOptions(precision="float16"), Host(threads, threads)).prepare_in_half(graph)


def agrees(graph, tolerance=_PLAIN):
    program = in_half(graph)
    for inputs in (random_inputs(graph, seed) for seed in range(2)):
        assert_close(program.run(inputs), run(graph, inputs), tolerance)
    return program


def labels_in_half(graph):
    nodes = halved(graph).nodes
    return [node.op.label for node in nodes if node.output.dtype is ElementType.FLOAT16 and node.op.label != "convert"]


def detector(builder, x):
    y = split_block(builder, silu(builder, conv(builder, builder.transpose(x, (0, 2, 3, 1)), 16, 3)), 12)
    y = conv(builder, builder.add(ops.MaxPool((3, 3), SAME), y), 16)
    return builder.binary(MULTIPLY, builder.add(ops.Softmax(3), y), 1e6)


def transformer(builder, x):
    normalized = builder.add(ops.LayerNorm(1, 1e-5), x, constant(16), constant(16))
    wide = builder.unary(UnaryFunction.GELU, builder.add(ops.FullyConnected(), normalized, constant(32, 16)))
    return builder.binary(ADD, x, builder.add(ops.FullyConnected(), wide, constant(16, 32)))


def test_a_detector_is_half_after_its_first_layer_and_up_to_its_last():
    graph = build(detector, real(1, 3, 9, 9))
    assert labels_in_half(graph) == [node.op.label for node in graph.nodes[4:-2]]


def test_norms_and_the_residual_stream_stay_float32():
    assert labels_in_half(build(transformer, real(5, 16))) == ["fully_connected", "gelu", "fully_connected"]


def test_there_is_no_second_program_unless_it_is_asked_for_and_has_a_layer():
    assert XnnpackDriver(XnnpackOptions(), Host()).prepare_in_half(build(transformer, real(5, 16))) is None
    assert in_half(build(silu, real(5, 16))) is None
    assert (in_half(build(transformer, real(5, 16))) is not None) == multiplies_halves()


@needs_halves
@pytest.mark.parametrize(("network", "x"), [(detector, real(2, 3, 11, 13)), (transformer, real(7, 16))])
def test_a_network(network, x):
    agrees(build(network, x))


@needs_halves
@pytest.mark.parametrize(
    ("kernel", "stride", "groups", "channels"),
    [
        ((1, 1), 1, 1, 41),
        ((3, 3), 1, 1, 20),
        ((3, 3), 2, 1, 9),
        ((1, 5), 1, 1, 12),
        ((5, 5), 2, 21, 21),
        ((3, 3), 1, 40, 40),
    ],
)
def test_every_algorithm(kernel, stride, groups, channels):
    op = ops.Conv(ops.Window((stride, stride), padding=((kernel[0] // 2,) * 2, (kernel[1] // 2,) * 2)), groups)
    weights = constant(channels, *kernel, channels // groups)
    graph = build(lambda builder, x: builder.add(op, x, weights, constant(channels)), real(2, 7, 10, channels))
    for algorithm in algorithms_of(graph):
        with choosing(algorithm):
            program = agrees(graph, _WITH_TRANSFORMS if algorithm.tile == 4 else _PLAIN)
        assert algorithm in [stage.algorithm for stage in program.stages]


@needs_halves
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_right_for_every_half(name):
    identity = Tensor.constant(np.eye(8, dtype=np.float32))

    def layer(builder, x):
        return ACTIVATIONS[name](builder, builder.add(ops.FullyConnected(), x, identity))

    sizes = np.arange(np.float16(2**14).view(np.uint16), dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([sizes, -sizes]).reshape(-1, 8)
    graph = build(layer, real(*x.shape))
    (got,), (wanted,) = in_half(graph).run([x]), run(graph, [x])
    assert np.all(np.abs(got - wanted) <= 2e-3 * np.maximum(1, np.abs(wanted)))


@needs_halves
@pytest.mark.parametrize("channels", [16, 22])
def test_the_first_layer_sums_raw_pixels_in_float32(channels):
    edges = constant(channels, 3, 3, 3).value
    edges = Tensor.constant(edges - edges.mean((1, 2, 3), keepdims=True))

    def layers(builder, x):
        return conv(builder, builder.add(ops.Conv(), builder.transpose(x, (0, 2, 3, 1)), edges), 8)

    graph = build(layers, real(1, 3, 9, 12))
    program, x = in_half(graph), constant(1, 3, 9, 12).value + 250
    assert [stage.kernel for stage in program.stages] == ["dense", "dense", "segment"]
    assert_close(program.run([x]), run(graph, [x]), _PLAIN)


@needs_halves
def test_a_chain_with_a_gate_and_a_pool():
    def block(builder, x):
        x = conv(builder, conv(builder, x, 20), 20, 3, 20)
        x = builder.add(ops.MaxPool((2, 2), ops.Window((2, 2))), x)
        mean = builder.add(ops.Reduce(Reduction.MEAN, (1, 2), True), x)
        return conv(
            builder, builder.binary(MULTIPLY, x, builder.unary(UnaryFunction.SIGMOID, conv(builder, mean, 20))), 9
        )

    with choosing(Algorithm.GEMM, fuses=True):
        program = agrees(build(block, real(2, 9, 12, 5)))
    assert [len(stage.nodes) for stage in computing(program) if stage.kernel != "segment"] == [3, 2, 2]


@needs_halves
@pytest.mark.parametrize("rows", [1, 9])
def test_a_deep_sum_keeps_its_small_terms(rows):
    """One sum in half precision would stop growing at 2,048."""
    weights = Tensor.constant(np.ones((136, 6000), np.float32))
    graph = build(lambda builder, x: builder.add(ops.FullyConnected(), x, weights), real(rows, 6000))
    np.testing.assert_allclose(in_half(graph, 1).run([np.ones((rows, 6000), np.float32)])[0], 6000, 2e-3)


RELU6 = (0.0, 6.0)
OVERFLOWS = {
    "dense": lambda builder, x: builder.add(ops.Conv(activation=RELU6), x, constant(8, 1, 1, 8)),
    "winograd": lambda builder, x: builder.add(ops.Conv(SAME, activation=RELU6), x, constant(8, 3, 3, 8)),
    "depthwise": lambda builder, x: builder.add(ops.Conv(SAME, 8, activation=RELU6), x, constant(8, 3, 3, 1)),
    "grouped": lambda builder, x: builder.add(ops.Conv(SAME, 2, activation=RELU6), x, constant(8, 3, 3, 4)),
    "transposed": lambda builder, x: builder.add(ops.ConvTranspose(activation=RELU6), x, constant(8, 2, 2, 8)),
    "product": lambda builder, x: conv(
        builder,
        builder.add(
            ops.Clamp(RELU6), builder.binary(MULTIPLY, *[conv(builder, builder.binary(MULTIPLY, x, 0.1), 8)] * 2)
        ),
        8,
    ),
}


@needs_halves
@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_declines_the_run_even_if_a_clamp_would_hide_it(name):
    graph = build(OVERFLOWS[name], real(1, 8, 8, 8))
    program = in_half(graph)
    (x,) = random_inputs(graph)
    assert program.run([x])[0].max() > 0
    for large in (np.sign(x) * 60_000, np.where(x == x.max(), 70_000, x)):
        if name != "product" or large.max() == 60_000:
            with pytest.raises(DeclinedError):
                program.run([large.astype(np.float32)])


@needs_halves
def test_what_lies_beside_a_tensor_is_no_overflow():
    """Its last vector has spare lanes, and the arena still holds the infinities of an earlier run."""
    graph = build(lambda builder, x: split_block(builder, x, 5), real(1, 6, 7, 6))
    program = in_half(graph)
    program._arena.memory[:] = 0xFF
    assert_close(program.run(inputs := random_inputs(graph)), run(graph, inputs), 3e-3)
