"""What our layers compute beside their own products, and the tensors that they read and write in place."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.driver import DeclinedError, Host
from inferd.graph import ElementType, Encoding, OperandError, Quantization, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels.algorithms import Algorithm
from support.algorithms import (
    ACTIVATIONS,
    CHANNELS,
    SAME,
    algorithms_of,
    check_every_algorithm,
    computing,
    conv,
    prepared,
    silu,
    split_block,
)
from support.graphs import build, constant, executor_of, integers, quantized, random_inputs, real, run
from support.models import assert_close

pytestmark = pytest.mark.usefixtures("each_build")

ADD, MULTIPLY = BinaryFunction.ADD, BinaryFunction.MULTIPLY


def kernels_of(program):
    return [stage.kernel for stage in computing(program)]


def agrees(graph, threads=2):
    """Returns the program, which has the cost model's choices."""
    program = XnnpackDriver(XnnpackOptions(), Host(threads, threads)).prepare(graph)
    for inputs in (random_inputs(graph, seed) for seed in range(2)):
        assert_close(program.run(inputs), run(graph, inputs), 1e-5)
    return program


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_right_for_every_size_of_sum(name):
    identity = Tensor.constant(np.eye(16, dtype=np.float32))
    graph = build(
        lambda builder, x: ACTIVATIONS[name](builder, builder.add(ops.FullyConnected(), x, identity)), real(1000, 16)
    )
    sizes = np.concatenate([np.linspace(0, 20, 6000), np.geomspace(1e-20, 1e12, 2000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(1000, 16)
    program = prepared(graph, Algorithm.GEMM)
    assert kernels_of(program) == ["dense"]
    (got,), (wanted,) = program.run([x]), run(graph, [x])
    assert np.all(np.abs(got - wanted) <= 4e-7 * np.maximum(1, np.abs(wanted)))


@settings(max_examples=60)
@given(
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from(["none", "before", "after"]),
    st.sampled_from([1, 3, "depthwise"]),
    CHANNELS,
    st.integers(1, 19),
)
def test_an_activation_with_a_residual_on_either_side(name, residual, size, channels, width):
    def layer(builder, x, other):
        y = (
            conv(builder, x, channels + 1, 3, channels + 1)
            if size == "depthwise"
            else conv(builder, x, channels + 1, size)
        )
        y = ACTIVATIONS[name](builder, builder.binary(ADD, y, other) if residual == "before" else y)
        return builder.binary(ADD, other, y) if residual == "after" else y

    graph = build(layer, *(real(2, 5, width, channels + 1) for _ in range(2)))
    graph = type(graph).around(graph.nodes, graph.outputs)
    check_every_algorithm(graph, 2)
    assert len(computing(prepared(graph, algorithms_of(graph)[0]))) == 1


def test_a_gate_that_is_read_twice_is_no_activation():
    def layer(builder, x):
        y = conv(builder, x, 8)
        gate = builder.unary(UnaryFunction.SIGMOID, y)
        return builder.binary(MULTIPLY, y, gate), gate

    agrees(build(layer, real(1, 4, 4, 8)))


@pytest.mark.parametrize("channels", [5, 16, 72])
@pytest.mark.parametrize("images", [1, 3])
def test_squeeze_and_excite_scales_the_input_of_its_layer(channels, images):
    def block(builder, x):
        x = silu(builder, conv(builder, x, channels, 3, channels))
        mean = builder.add(ops.Reduce(Reduction.MEAN, (1, 2), True), x)
        gate = builder.unary(UnaryFunction.SIGMOID, conv(builder, silu(builder, conv(builder, mean, 6)), channels))
        return conv(builder, builder.binary(MULTIPLY, x, gate), 24)

    assert kernels_of(agrees(build(block, real(images, 9, 11, channels)))) == ["depthwise", "segment", *["dense"] * 3]


@pytest.mark.parametrize("half", [3, 8, 20, 32])
@pytest.mark.parametrize("algorithm", [Algorithm.GEMM, Algorithm.WINOGRAD_2, Algorithm.WINOGRAD_4])
def test_a_split_and_a_concatenation_copy_nothing(half, algorithm):
    graph = build(lambda builder, x: split_block(builder, x, half), real(2, 9, 13, 6))
    program = prepared(graph, algorithm, threads=2)
    assert kernels_of(program) == ["dense", "dense", "depthwise", "dense"]
    assert_close(program.run(inputs := random_inputs(graph)), run(graph, inputs), 1e-5)


def test_parts_are_placed_for_every_size():
    graph = build(lambda builder, x: split_block(builder, x, 8), real(None, None, None, 6))
    executor = executor_of(graph)
    for shape in ((1, 5, 7), (2, 30, 9), (1, 1, 1)):
        x = constant(*shape, 6).value
        assert_close(executor.run("forward", [x]), run(graph, [x]), 1e-5)
    assert executor.preparations == 1


@settings(max_examples=40)
@given(st.data())
def test_any_web_of_concatenations(data):
    """A part may be in several of them or twice in one, may be an output, and may go to XNNPACK."""

    def web(builder, x):
        tensors = [conv(builder, x, 4)]
        for seed in range(data.draw(st.integers(2, 7))):
            one = data.draw(st.sampled_from(tensors))
            kind = data.draw(st.sampled_from(["conv", "concat", "concat", "pool", "abs", "resize"]))
            if kind == "concat":
                axis = data.draw(st.integers(0, 3))
                others = [t for t in tensors if np.array_equal(np.delete(t.shape, axis), np.delete(one.shape, axis))]
                parts = data.draw(st.lists(st.sampled_from(others), min_size=1, max_size=2))
                tensors.append(builder.add(ops.Concat(axis), *parts, one))
            elif kind == "conv":
                tensors.append(conv(builder, one, 4, data.draw(st.sampled_from([1, 3])), seed=seed))
            elif kind == "resize":
                resize = ops.Resize(ops.Interpolation.LINEAR, ops.Sampling.HALF_PIXEL)
                tensors.append(builder.add(resize, one, integers(3, 2)))
            else:
                tensors.append(
                    builder.add(ops.MaxPool((2, 2), SAME) if kind == "pool" else ops.Unary(UnaryFunction.ABS), one)
                )
        return tuple(dict.fromkeys([tensors[-1], *data.draw(st.lists(st.sampled_from(tensors), max_size=3))]))

    agrees(build(web, real(1, 3, 2, 5)))


@pytest.mark.parametrize(
    ("channels", "size", "stride", "dilation"), [(3, 3, 2, 1), (3, 7, 2, 1), (2, 4, 4, 1), (4, 3, 1, 2), (3, 1, 1, 1)]
)
def test_the_first_layer_reads_planes(channels, size, stride, dilation):
    window = ops.Window((stride, stride), (dilation, dilation), ((size // 2, size // 2),) * 2)
    weights = constant(16, size, size, channels)
    graph = build(
        lambda builder, x: builder.add(ops.Conv(window), builder.transpose(x, (0, 2, 3, 1)), weights),
        real(2, channels, 21, 45),
    )
    program = prepared(graph, Algorithm.GEMM, threads=2)
    assert [stage.kernel for stage in program.stages] == ["dense"]
    assert_close(program.run(inputs := random_inputs(graph)), run(graph, inputs), 1e-5)
    for bad, place in zip((np.nan, np.inf, -2e15), ((0, 0, 0, 0), (1, -1, 8, 40), (1, 1, 20, 20)), strict=True):
        x = inputs[0].copy()
        x[place] = bad
        with pytest.raises(DeclinedError):
            program.run([x])


@pytest.mark.parametrize("dtype", [ElementType.INT8, ElementType.UINT8])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(5, 1), (70, 1), (33, 33)])
def test_a_quantised_activation_is_a_table_with_the_bits_of_xnnpack(dtype, has_residual, channels, groups):
    def grid(scale, zero_point):
        return Encoding(dtype, Quantization.of(scale, dtype.limits[0] + zero_point))

    stored = np.random.default_rng(0).integers(*dtype.limits, (channels, 3, 3, channels // groups), dtype.numpy)
    weights = Tensor.constant(stored, Quantization.of(0.01 / (channels / groups) ** 0.5, dtype.limits[0] + 128))

    def layer(builder, x):
        y = builder.add(ops.Conv(SAME, groups), x, weights, encoding=grid(0.05, 140))
        gate = builder.add(ops.Unary(UnaryFunction.SIGMOID), y, encoding=grid(1 / 256, 0))
        y = builder.add(ops.Binary(MULTIPLY), y, gate, encoding=grid(0.03, 11))
        return builder.add(ops.Binary(ADD), y, x, encoding=grid(0.045, 90)) if has_residual else y

    graph = build(layer, quantized(1, 9, 21, channels, scale=0.02, zero_point=dtype.limits[0] + 120, dtype=dtype))
    assert len(np.unique(run(graph, random_inputs(graph), "xnnpack")[0])) > 100
    check_every_algorithm(graph, 2)
    assert len(computing(prepared(graph, algorithms_of(graph)[0]))) == 1


@pytest.mark.parametrize("channels", [1, 24, 64, 2100])
def test_parts_are_requantised_into_their_concatenation(channels):
    joined = Encoding(ElementType.INT8, Quantization.of(0.031, -17))

    def concatenation(builder, x, y):
        parts = (builder.convert(part, joined) for part in (builder.slice(x, 2, 1, channels + 1), y))
        return builder.add(ops.Concat(2), *parts)

    graph = build(
        concatenation, quantized(3, 37, channels + 2), quantized(3, 37, 5, dtype=ElementType.UINT8, zero_point=99)
    )
    program, inputs = prepared(graph, threads=2), random_inputs(graph)
    assert kernels_of(program) == ["byte_function"] * 2
    assert np.abs(program.run(inputs)[0].astype(int) - run(graph, inputs)[0]).max() <= 1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 16, 4, 37), 1), ((70, 12), 1), ((3, 71), 0), ((9, 32, 9), 1), ((99, 1), 1), ((70, 5, 1), 1)],
)
def test_softmax_of_short_rows(shape, axis):
    graph = build(lambda builder, x: builder.add(ops.Softmax(axis), x), real(*shape))
    assert "softmax" in kernels_of(agrees(graph))
    x = random_inputs(graph)[0] * 60
    x[(slice(None),) * axis + (slice(1, None, 2),)] = -np.inf
    assert_close(prepared(graph).run([x]), run(graph, [x]), 1e-6)


def test_the_expected_value_of_a_softmax_is_one_stage():
    def boxes(builder, x):
        bins = builder.add(ops.Softmax(1), builder.transpose(conv(builder, x, 45), (0, 2, 1, 3)))
        return conv(builder, builder.transpose(bins, (0, 2, 3, 1)), 1)

    assert kernels_of(agrees(build(boxes, real(2, 4, 16, 45)))) == ["dense", "softmax"]


def sampling(builder, table, indices, weights):
    rows = builder.add(ops.Gather(0), table, indices)
    return builder.add(ops.Reduce(Reduction.SUM, (2,)), builder.binary(MULTIPLY, weights, rows))


@pytest.mark.parametrize("width", [4, 32, 45])
def test_rows_are_gathered_weighted_and_summed_in_one_stage(width):
    graph = build(sampling, real(50, width), Tensor(ElementType.INT64, (3, 200, 4)), real(3, 200, 4, 1))
    program = prepared(graph, threads=2)
    assert kernels_of(program) == ["weighted_sum"]
    inputs = [
        constant(50, width).value,
        np.random.default_rng(0).integers(-50, 50, (3, 200, 4)),
        constant(3, 200, 4, 1).value,
    ]
    assert_close(program.run(inputs), run(graph, inputs), 1e-6)
    for bad in (50, -51):
        inputs[1][2, 7, 1] = bad
        with pytest.raises(OperandError, match=f"gather.*index {bad} is out of range for a size of 50"):
            program.run(inputs)
