"""Every algorithm of our own kernels, in every build that this processor can run.

Floats are compared with the reference driver's. Quantised results must be XNNPACK's own, bit for bit.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.driver import Host
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.packed_weights import RecordedWeights, StoredWeights
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.runtime.library import allocate, library
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.tuning import _Trial
from support.algorithms import CHANNELS, algorithms_of, check_every_algorithm, computing, prepared
from support.graphs import build, constant, quantized, random_inputs, real, run
from support.models import assert_close

INT8, UINT8 = ElementType.INT8, ElementType.UINT8


pytestmark = pytest.mark.usefixtures("each_build")


@st.composite
def layers(draw):
    """A layer's graph: any geometry and encoding, perhaps with a bias, an activation and a residual."""
    kind, random = (
        draw(st.sampled_from(["3x3", "any", "depthwise", "rows"])),
        np.random.default_rng(draw(st.integers(0, 9))),
    )
    pair = lambda low, high: draw(st.tuples(st.integers(low, high), st.integers(low, high)))  # noqa: E731
    taken, made, activation = draw(CHANNELS), draw(CHANNELS), draw(st.sampled_from([ops.UNBOUNDED, (0, 6), (-1, 1)]))
    if kind == "rows":
        op, shape, weights_shape = ops.FullyConnected(activation=activation), (*pair(1, 15), taken), (made, taken)
    else:
        kernel = (3, 3) if kind == "3x3" or draw(st.booleans()) else pair(1, 5)
        steps = [draw(st.sampled_from([(1, 1), (1, 1), (2, 2)])), (1, 1)] if kind == "3x3" else [pair(1, 3), pair(1, 2)]
        window = ops.Window(*steps, (pair(0, 3), pair(0, 3)))
        sizes = [
            max(size, window.extent(axis, kernel[axis]) - sum(window.padding[axis]))
            for axis, size in enumerate(pair(1, 21))
        ]
        taken, made, groups = (taken + 1,) * 3 if kind == "depthwise" else (taken, made, 1)
        op = ops.Conv(window=window, groups=groups, activation=activation)
        shape, weights_shape = (draw(st.integers(1, 2)), *sizes, taken), (made, *kernel, taken // groups)
    spread = np.prod(weights_shape[1:]) ** -0.5
    if (dtype := draw(st.sampled_from([None, INT8, UINT8]))) is None:
        x, encoding = real(*shape), None
        weights = Tensor.constant(random.normal(0, spread, weights_shape).astype(np.float32))
    else:
        low, high = dtype.limits
        x = quantized(*shape, scale=0.0213, zero_point=draw(st.integers(low, high)), dtype=dtype)
        encoding = Encoding(dtype, Quantization.of(0.0517, low + 120))
        scales = random.uniform(0.5, 1, made) * spread / 70
        grid = (
            Quantization.of(scales, axis=0)
            if dtype is INT8
            else Quantization.of(scales[0], draw(st.integers(100, 150)))
        )
        weights = Tensor.constant(random.integers(low, high, weights_shape, dtype.numpy, endpoint=True), grid)
    bias, has_residual = [constant(made)] * draw(st.booleans()), draw(st.booleans())
    graph = build(lambda builder, x: builder.add(op, x, weights, *bias, encoding=encoding), x)
    if not has_residual:
        return graph
    add, last = (
        ops.Binary(BinaryFunction.ADD, activation=(-2, 5)),
        encoding and Encoding(dtype, Quantization.of(0.0731, 9)),
    )
    return build(
        lambda builder, x, other: builder.add(
            add, other, builder.add(op, x, weights, *bias, encoding=encoding), encoding=last
        ),
        x,
        graph.outputs[0].with_shape(graph.outputs[0].shape),
    )


@settings(max_examples=150)
@given(layers(), st.integers(1, 3))
def test_any_layer(graph, threads):
    check_every_algorithm(graph, threads)


def quantized_layer(kind, dtype, stored, weight_scale, bias, activation=ops.UNBOUNDED):
    """With steps of 1 on both sides. Unsigned weights have an odd zero point, so that XNNPACK keeps them unsigned."""
    zero_point = 0 if dtype is INT8 else 127
    weights = Tensor.constant((stored + zero_point).astype(dtype.numpy), Quantization.of(weight_scale, zero_point))
    bias = Tensor.constant(bias.astype(np.int32), Quantization.of(weight_scale))
    op = ops.Conv(groups=len(stored) if kind == "depthwise" else 1, activation=activation)
    return lambda builder, x: builder.add(op, x, weights, bias, encoding=x.encoding)


@pytest.mark.parametrize("kind", ["dense", "depthwise"])
@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize("scale", [1 / 8, 0.1, 0.5, 1.5])
def test_ties_are_rounded_as_xnnpack_rounds_them(kind, dtype, scale):
    """In the layer, in the bounds of its activation, and in its residual."""
    random = np.random.default_rng(0)
    stored = random.integers(-1, 2, (20, 3, 3, 1 if kind == "depthwise" else 20))
    layer = quantized_layer(kind, dtype, stored, scale, random.integers(-9, 9, 20), activation=(-40.5, 61.5))
    x = quantized(1, 9, 9, 20, scale=1, zero_point=dtype.limits[0] + 101, dtype=dtype)
    residual = quantized(1, 7, 7, 20, scale=0.5, zero_point=3, dtype=dtype)
    add = ops.Binary(BinaryFunction.ADD, activation=(-31.0, 45.0))
    halved = Encoding(dtype, Quantization.of(2, dtype.limits[0] + 99))
    values = (x.quantization.zero_point + random.integers(-20, 20, x.shape)).astype(dtype.numpy)
    check_every_algorithm(build(layer, x), 1, [values])
    with_residual = build(lambda builder, x, y: builder.add(add, layer(builder, x), y, encoding=halved), x, residual)
    check_every_algorithm(with_residual, 1, [values, random_inputs(with_residual)[1]])


@pytest.mark.parametrize(("channels", "size"), [(1, 1), (1, 3), (8, 1), (8, 5), (8, 6)])
def test_each_kernel_of_xnnpack_for_a_depthwise_layer_is_matched(channels, size):
    """On small Arm cores, its depthwise kernels round in one way, and its matrix products in another."""
    stored = np.random.default_rng(0).integers(1, 4, (channels, size, size, 1))
    layer = quantized_layer("depthwise", UINT8, stored, 0.11 / size, np.zeros(channels))
    check_every_algorithm(build(layer, quantized(1, 12, 12, channels, scale=1, zero_point=128, dtype=UINT8)), 1)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize(("kind", "channels"), [("dense", 28), ("dense", 917), ("dense", 1900), ("depthwise", 4)])
def test_the_largest_sums_are_exact(kind, channels, dtype):
    """The bias cancels nearly all of each sum, so that the loss of a last bit would show."""
    stored = np.full((4, 3, 3, 1 if kind == "depthwise" else channels), 127)
    total = stored[0].sum() * 255
    bias = np.full(4, -total, np.float32)
    layer = quantized_layer(kind, dtype, stored, 0.25, bias + np.float32(256))
    x = quantized(1, 4, 4, channels, scale=1, zero_point=dtype.limits[0], dtype=dtype)
    graph, values = build(layer, x), np.full(x.shape, dtype.limits[1], dtype.numpy)
    assert 0 < int(run(graph, [values], "xnnpack")[0].max()) - dtype.limits[0] < 255
    check_every_algorithm(graph, 1, [values])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("size", "taken", "made"), [(70, 16, 24), (9, 200, 130)], ids=["own blocks", "shared blocks"])
def test_a_layer_of_several_blocks(size, taken, made, threads):
    weights = constant(made, 3, 3, taken)
    check_every_algorithm(
        build(lambda builder, x: builder.add(ops.Conv(), x, weights), real(1, size, size, taken)), threads
    )


@pytest.mark.parametrize(("taps", "dilation", "taken", "made"), [(3, 1, 5, 17), (4, 2, 16, 3), (7, 12, 33, 32)])
@pytest.mark.parametrize("length", [1, 30, 501])
def test_a_kernel_that_is_one_line(taps, dilation, taken, made, length):
    op = ops.Conv(ops.Window(dilations=(1, dilation), padding=((0, 0), (2, taps * dilation))), activation=(-9, 9))
    weights = Tensor.constant(constant(made, 1, taps, taken).value / taken)
    graph = build(lambda builder, x: builder.add(op, x, weights, constant(made)), real(2, 2, length, taken))
    assert Algorithm.WINOGRAD_LINE in algorithms_of(graph)
    check_every_algorithm(graph, threads=2)


@st.composite
def chains(draw):
    """A depthwise convolution of any geometry, with a layer before it, after it, or both."""
    pair = lambda low, high: draw(st.tuples(st.integers(low, high), st.integers(low, high)))  # noqa: E731
    taken, wide, made = draw(CHANNELS), draw(CHANNELS) + 1, draw(CHANNELS)
    has_before, has_after = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    shape = draw(st.integers(1, 2)), draw(st.integers(1, 9)), draw(st.integers(1, 70)), taken if has_before else wide
    first, middle = (ops.Window(pair(1, 2), pair(1, 2), fit=ops.Fit.SAME) for _ in range(2))
    first, first_kernel = (first, pair(1, 3)) if draw(st.booleans()) else (ops.Window(), (1, 1))
    kernel, has_residual = (3, 3) if draw(st.booleans()) else pair(1, 5), has_after and draw(st.booleans())

    pool_fit = None if has_after else draw(st.sampled_from([None, ops.Fit.FLOOR, ops.Fit.CEIL]))

    def chain(builder, x, *residual):
        if has_before:
            x = builder.add(ops.Conv(window=first, activation=(0, 6)), x, constant(wide, *first_kernel, taken))
        x = builder.add(ops.Conv(window=middle, groups=wide), x, constant(wide, *kernel, 1), constant(wide))
        if has_after:
            x = builder.add(ops.Conv(), x, constant(made, 1, 1, wide), constant(made))
        elif pool_fit and min(x.shape[1:3]) > 1:
            x = builder.add(ops.MaxPool((2, 2), ops.Window((2, 2), fit=pool_fit)), x)
        return builder.binary(BinaryFunction.ADD, x, *residual) if residual else x

    graph = build(chain, real(*shape))
    return build(chain, real(*shape), real(*graph.outputs[0].shape)) if has_residual else graph


@settings(max_examples=100)
@given(chains(), st.integers(1, 3))
def test_any_chain(graph, threads):
    program = prepared(graph, threads=threads, fuses=True)
    assert [stage.algorithm for stage in computing(program)] == ["by-lines"]
    for inputs in (random_inputs(graph, seed) for seed in range(2)):
        assert_close(program.run(inputs), run(graph, inputs), 1e-5)


@pytest.mark.parametrize("is_faster", [True, False])
def test_tuning_fuses_a_chain_if_that_is_faster_and_a_worker_follows_it(monkeypatch, is_faster):
    def layers(builder, x):
        wide = builder.add(ops.Conv(), x, constant(32, 1, 1, 16))
        return builder.add(ops.Conv(window=ops.Window(fit=ops.Fit.SAME), groups=32), wide, constant(32, 3, 3, 1))

    def is_fused(program):
        return computing(program)[0].algorithm == "by-lines"

    monkeypatch.setattr(_Trial, "seconds", lambda trial, inputs: 1 if is_fused(trial._program) == is_faster else 2)
    graph, recorded = build(layers, real(1, 64, 64, 16)), RecordedWeights()
    XnnpackDriver(XnnpackOptions(), Host(packed_weights=recorded, is_tuning=True)).prepare(graph)
    program = XnnpackDriver(XnnpackOptions(), Host(packed_weights=StoredWeights(recorded.arrays))).prepare(graph)
    assert is_fused(program) == is_faster
    assert_close(program.run(inputs := random_inputs(graph)), run(graph, inputs), 1e-5)


def test_a_chain_ends_at_a_value_that_is_read_twice():
    def layers(builder, x):
        wide = builder.add(ops.Conv(), x, constant(8, 1, 1, 4))
        y = builder.add(ops.Conv(window=ops.Window(fit=ops.Fit.SAME), groups=8), wide, constant(8, 3, 3, 1))
        return builder.binary(BinaryFunction.ADD, wide, builder.add(ops.Conv(), y, constant(8, 1, 1, 8)))

    graph = build(layers, real(1, 9, 9, 4))
    program, inputs = prepared(graph, fuses=True), random_inputs(graph)
    assert [len(stage.nodes) for stage in computing(program)] == [1, 3]
    assert_close(program.run(inputs), run(graph, inputs), 1e-5)


@pytest.mark.parametrize("rows", range(1, 15))
def test_a_deep_product_of_any_height(rows):
    """It is summed in several pieces."""
    stored = np.random.default_rng(0).integers(0, 255, (70, 3101), np.uint8, endpoint=True)
    weights, result = Tensor.constant(stored, Quantization.of(2e-4, 131)), Encoding(INT8, Quantization.of(0.05, 3))
    x = quantized(rows, 3101, scale=0.0213, zero_point=-7, dtype=INT8)
    check_every_algorithm(
        build(lambda builder, x: builder.add(ops.FullyConnected(), x, weights, encoding=result), x), 2
    )


@pytest.mark.parametrize(("dtype", "zero_point"), [(INT8, 0), (INT8, -9), (UINT8, 255)])
@pytest.mark.parametrize("shift", [0, 117, 255])
def test_sums_of_whole_floats_are_exact(dtype, zero_point, shift):
    """As a reader spells dynamic quantisation: bytes less a zero point that is known only at run time."""
    stored = np.random.default_rng(0).integers(*dtype.limits, (37, 131), dtype.numpy, endpoint=True)
    weights = Tensor.constant(stored, Quantization.of(1, zero_point))

    def layer(builder, x, zero):
        steps, zero = (builder.add(ops.Clamp((0, 255)), builder.unary(UnaryFunction.ROUND, each)) for each in (x, zero))
        return builder.add(ops.FullyConnected(), builder.binary(BinaryFunction.SUBTRACT, steps, zero), weights)

    graph = build(layer, real(9, 131), real())
    x = constant(9, 131).value * np.arange(9, dtype=np.float32)[:, None] * 20 + 128
    assert (Algorithm.GEMM_INT8 in algorithms_of(graph)) == native().multiplies_bytes()
    check_every_algorithm(graph, 2, [x, np.array(shift, np.float32)], tolerance=0)


def test_whole_floats_that_may_lie_far_apart_never_become_bytes():
    def layer(builder, x):
        steps = builder.add(ops.Clamp((-1, 255)), builder.unary(UnaryFunction.ROUND, x))
        return builder.add(ops.FullyConnected(), steps, Tensor.constant(np.ones((4, 8), np.int8), Quantization.of(1)))

    assert algorithms_of(build(layer, real(9, 8))) == [Algorithm.GEMM, Algorithm.GEMM_INT16]


@settings(max_examples=20)
@given(st.integers(1, 9), CHANNELS.filter(lambda size: size > 1), st.booleans(), st.integers(1, 3))
def test_layer_norm(rows, channels, has_addend, threads):
    def layer(builder, x, other):
        x, other = (builder.add(ops.Softmax(1), each) for each in (x, other))  # so that the sum needs no check
        x = builder.binary(BinaryFunction.ADD if has_addend else BinaryFunction.MULTIPLY, x, other)
        return builder.add(ops.LayerNorm(1, 1e-5), x, constant(channels), constant(channels, seed=1))

    graph = build(layer, real(rows, channels), real(rows, channels))
    program, inputs = prepared(graph, threads=threads), random_inputs(graph)
    assert len(computing(program)[-1].nodes) == 1 + has_addend
    assert_close(program.run(inputs), run(graph, inputs), 1e-5)


@pytest.mark.parametrize("x", [real(2, 3, 7, 11), quantized(2, 3, 31, 5)])
def test_interleaving(x):
    graph = build(lambda builder, x: builder.transpose(x, (0, 2, 3, 1)), x)
    (value,) = random_inputs(graph)
    np.testing.assert_array_equal(prepared(graph, threads=2).run([value])[0], value.transpose(0, 2, 3, 1))


def test_a_large_input_may_move_be_strided_or_be_the_last_output():
    weights = constant(16, 3, 3, 16)
    graph = build(
        lambda builder, x: builder.add(ops.Conv(window=ops.Window(fit=ops.Fit.SAME)), x, weights), real(1, 40, 40, 16)
    )
    for algorithm in (Algorithm.DIRECT, Algorithm.WINOGRAD_4):
        program, values = (
            prepared(graph, algorithm),
            [allocate((1, 40, 40, 16), np.dtype(np.float32)) for _ in range(2)],
        )
        for seed, value in enumerate(values):
            value[...] = random_inputs(graph, seed)[0]
        for value in (*values, values[0][:, ::-1], None, values[1]):
            value = output if value is None else value  # noqa: F821
            wanted = run(graph, [value])
            (output,) = program.run([value])
            assert_close([output], wanted, 1e-5)


@settings(max_examples=30)
@given(st.lists(st.sets(st.integers(0, 9)), max_size=12), st.lists(st.integers(1, 999), min_size=10, max_size=10))
def test_values_that_are_alive_together_never_share_memory(uses, sizes):
    first = {key: position for position, keys in reversed([*enumerate(uses)]) for key in keys}
    last = {key: position for position, keys in enumerate(uses) for key in keys}
    keys, ffi = sorted(first, key=first.get), library().ffi
    buffers = ffi.new("buffer[]", [(native().ARENA, key, 1, first[key], last[key]) for key in keys])
    registers = ffi.new("int64_t[]", sizes)
    program = ffi.new("program*", {"registers": registers, "buffers": buffers, "buffer_count": len(keys)})
    assert native().resize_program(program) == 0
    offsets, total = {key: buffer.offset for key, buffer in zip(keys, buffers, strict=True)}, program.region_bytes[0]
    for position in range(len(uses)):
        alive = set().union(*uses[: position + 1]) & set().union(*uses[position:])
        ends = [end for key in sorted(alive, key=offsets.get) for end in (offsets[key], offsets[key] + sizes[key])]
        assert [*ends, total] == sorted([*ends, total])
