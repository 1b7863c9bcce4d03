"""What a layer's kernel absorbs, and what it must leave alone."""

import pytest

from inferd.graph import ops
from inferd.graph.ops import BinaryFunction, UnaryFunction, Window
from inferd_opencl.lowering.fusion import ACTIVATIONS
from support.driver_cases import grid, weights
from support.graphs import build, constant, quantized, real
from support.opencl import agrees, kernels

SAME = Window(padding=((1, 1), (1, 1)))
ADD = ops.Binary(BinaryFunction.ADD, activation=(-1.0, 2.0))
MULTIPLY = ops.Binary(BinaryFunction.MULTIPLY)
CONV = ops.Conv()
SIGMOID = ops.Unary(UnaryFunction.SIGMOID)


@pytest.mark.parametrize("function", ACTIVATIONS[1:])
def test_bias_activation_and_residual_are_one_launch(function):
    def block(builder, x):
        y = builder.add(ops.Conv(SAME), x, constant(5, 3, 3, 5), constant(5))
        if function == "swish":
            y = builder.add(ops.Binary(BinaryFunction.MULTIPLY), y, builder.add(ops.Unary(UnaryFunction.SIGMOID), y))
        else:
            y = builder.add(ops.Unary(UnaryFunction(function), 0.3), y)
        return builder.add(ADD, x, y)

    graph = build(block, real(1, 4, 3, 5))
    assert kernels(graph) == ["convolve"]
    agrees(graph)


def test_a_tensor_that_is_wanted_elsewhere_is_not_fused_away():
    def block(builder, x):
        y = builder.add(ops.FullyConnected(), x, constant(5, 5))
        return y, builder.add(ADD, y, x)

    graph = build(block, real(4, 5))
    assert kernels(graph) == ["convolve", "map_binary"]
    agrees(graph)


def test_a_sum_of_two_layers_is_fused_into_one_of_them():
    def block(builder, x):
        return builder.add(ADD, *(builder.add(ops.FullyConnected(), x, constant(5, 5, seed=n)) for n in (1, 2)))

    graph = build(block, real(4, 5))
    assert kernels(graph) == ["convolve"] * 2
    agrees(graph)


def test_a_fused_tensor_is_still_quantised():
    def block(builder, x):
        coarse = builder.add(ops.FullyConnected(), x, weights(5, 5), encoding=grid(0.97))
        return builder.add(ops.Binary(BinaryFunction.ADD), coarse, x, encoding=grid(0.11))

    graph = build(block, quantized(40, 5))
    assert kernels(graph) == ["convolve"]
    agrees(graph, tolerance=1.5 / 255)


def test_an_activation_may_follow_the_residual():
    def block(builder, x):
        y = builder.add(ADD, builder.add(ops.FullyConnected(), x, constant(5, 5)), x)
        return builder.add(MULTIPLY, y, builder.add(SIGMOID, y))

    graph = build(block, real(4, 5))
    assert kernels(graph) == ["convolve"]
    agrees(graph)


def test_the_gate_of_a_quantised_silu_is_still_rounded():
    def block(builder, x):
        y = builder.add(ops.FullyConnected(), x, weights(5, 5), encoding=grid(0.05))
        return builder.add(MULTIPLY, builder.add(SIGMOID, y, encoding=grid(0.3)), y, encoding=grid(0.05))

    graph = build(block, quantized(40, 5))
    assert kernels(graph) == ["convolve"]
    agrees(graph, tolerance=1.5 / 255)


@pytest.mark.parametrize(("shape", "more"), [((1, 6, 5), []), ((2, 5, 3), ["rewrap", "map_binary"])])
def test_reshapes_stop_only_a_residual_with_other_rows(shape, more):
    def block(builder, x, residual):
        y = builder.reshape(builder.add(ops.FullyConnected(), x, constant(5, 5)), [30, 1])
        y = builder.reshape(builder.add(ops.Unary(UnaryFunction.HARD_SWISH), y), shape)
        return builder.add(ADD, y, residual)

    graph = build(block, real(6, 5), real(*shape))
    assert kernels(graph) == ["convolve", *more]
    agrees(graph)


def scaled(x, scales, op=CONV, taps=1, product=MULTIPLY, encoding=None, is_output=False):
    def block(builder, x, scales):
        y = builder.add(product, scales, x, encoding=encoding)
        z = builder.add(op, y, constant(6, taps, taps, x.shape[3] // op.groups))
        return (y, z) if is_output else z

    return build(block, x, scales)


@pytest.mark.parametrize(
    ("x", "scales"), [((3, 3, 2, 6), (3, 1, 1, 6)), ((3, 3, 2, 6), (6,)), ((1, 1, 2, 70), (1, 1, 1, 70))]
)
def test_channel_scales_are_applied_by_the_pointwise_layer(x, scales):
    graph = scaled(real(*x), real(*scales))
    assert kernels(graph) == ["convolve"]
    agrees(graph)


@pytest.mark.parametrize(
    "change",
    [
        {"scales": real(2, 3, 1, 6)},
        {"scales": real(2, 1, 1, 1)},
        {"taps": 2},
        {"op": ops.Conv(groups=2)},
        {"op": ops.Conv(Window(strides=(2, 2)))},
        {"product": ops.Binary(BinaryFunction.MULTIPLY, activation=(0.0, 1.0))},
        {"encoding": grid(0.5)},
        {"is_output": True},
    ],
)
def test_any_other_product_keeps_its_launch(change):
    graph = scaled(**{"x": real(2, 3, 2, 6), "scales": real(2, 1, 1, 6)} | change)
    assert kernels(graph) == ["map_binary", "convolve"]
    agrees(graph)
