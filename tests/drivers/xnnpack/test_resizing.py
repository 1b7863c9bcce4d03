"""One executable through sizes that grow and shrink, for each of XNNPACK's nodes and each method of a layer."""

import itertools

import numpy as np
import pytest

from inferd.driver import UnfitError
from inferd.graph import ElementType, OperandError, SymbolicShapes, ops
from inferd.graph.ops import BinaryFunction, Fit, Reduction, UnaryFunction, Window
from inferd_xnnpack.kernels.algorithms import Algorithm, possible_algorithms
from inferd_xnnpack.kernels.fusion import Fuser
from inferd_xnnpack.tuning import AlgorithmSelector
from support.driver_cases import HALF, UINT8, activations, grid, weights
from support.graphs import build, constant, integers, quantized, real
from support.resizable import (
    assert_agree,
    check_sizes,
    driver_with,
    graph_of,
    reference_of,
    requests_for,
    resizable,
)

#: Batch, height and width. Their products fall as well as rise, and some stay while the shape changes.
IMAGES = [
    (1, 6, 7),
    (2, 9, 8),
    (1, 1, 1),
    (2, 8, 9),
    (0, 5, 5),
    (1, 2, 3),
    (1, 21, 10),
    (3, 5, 4),
    (1, 6, 7),
    (1, 4, 40),
]
PADDING = ((1, 0), (2, 1))
WINDOWS = [
    Window(),
    Window((2, 1), padding=PADDING),
    Window((2, 3), padding=((1, 1), (1, 1)), fit=Fit.CEIL),
    Window((2, 2), fit=Fit.CEIL),
    *(Window(strides, fit=fit) for strides in ((1, 1), (2, 2)) for fit in (Fit.SAME, Fit.SAME_LOWER)),
    Window((3, 1), fit=Fit.SAME),
]


def tolerance_of(graph):
    return 4e-3 if any(x.dtype is HALF for x in graph.inputs) else 1e-5


def check_images(graph, threads=2, may_be_unfit=False):
    """The executable must take just the sizes that the reference takes."""
    program, reference, served = resizable(graph, threads), reference_of(graph), 0
    for inputs in requests_for(graph, IMAGES):
        try:
            want = reference(inputs)
        except OperandError:
            with pytest.raises(UnfitError):
                program.run(inputs)
            continue
        try:
            assert_agree(graph, program.run(inputs), want, tolerance_of(graph))
            served += 1
        except UnfitError:
            assert may_be_unfit, inputs[0].shape
    assert served > 1 or may_be_unfit
    return program


def layers(kind, shape, **attributes):
    """In each kind of arithmetic."""
    op, bias = kind(**attributes), constant(shape[0])
    (single, _), (half, _), (signed, signed_out), (unsigned, unsigned_out) = activations(None, None, None, 4)
    yield graph_of(op, single, constant(*shape), bias)
    yield graph_of(op, half, constant(*shape), bias)
    yield graph_of(op, signed, weights(*shape), bias, encoding=signed_out)
    yield graph_of(op, unsigned, weights(*shape, dtype=UINT8, zero_point=117, axis=None), encoding=unsigned_out)
    yield graph_of(kind(**attributes, quantize_input=True), single, weights(*shape), bias)
    yield graph_of(kind(**attributes, quantize_input=True), single, weights(*shape, zero_point=3))


@pytest.mark.parametrize("shape", [(6, 3, 3, 4), (4, 3, 3, 1), (6, 1, 5, 2), (5, 1, 1, 4)], ids=str)
@pytest.mark.parametrize("window", [*WINDOWS, Window((1, 2), (2, 2), fit=Fit.SAME)])
def test_convolutions(window, shape):
    for graph in layers(ops.Conv, shape, window=window, groups=4 // shape[3]):
        check_images(graph)


def test_any_window_is_placed_rightly_or_left_to_a_preparation_for_its_size():
    random, x = np.random.default_rng(0), real(None, None, None, 2)
    for fit, _ in itertools.product(Fit, range(10)):
        strides, kernel = (tuple(random.integers(least, 5, 2).tolist()) for least in (1, 2))
        padding = tuple(map(tuple, random.integers(0, 2, (2, 2)).tolist()))
        window = Window(strides, (1, 1), padding if fit in (Fit.FLOOR, Fit.CEIL) else ops.NO_PADDING, fit, True)
        check_images(graph_of(ops.Conv(window), x, constant(3, *kernel, 2)), may_be_unfit=True)
        for pool in (ops.MaxPool(kernel, window), ops.AveragePool(kernel, window, count_padding=True)):
            check_images(graph_of(pool, x), may_be_unfit=True)


@pytest.mark.parametrize(
    ("window", "kernel", "extra"),
    [
        (Window(), (3, 2), (0, 0)),
        (Window((2, 2)), (2, 2), (0, 0)),
        (Window((2, 3), padding=PADDING), (3, 4), (1, 2)),
        (Window((1, 4), padding=((0, 0), (2, 2))), (1, 8), (0, 0)),
        (Window((2, 1), (1, 2), PADDING), (3, 3), (1, 0)),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolutions(groups, window, kernel, extra):
    for graph in layers(
        ops.ConvTranspose, (6, *kernel, 4 // groups), window=window, groups=groups, output_padding=extra
    ):
        check_images(graph)


def test_fully_connected_layers():
    for graph in layers(ops.FullyConnected, (7, 4)):
        check_images(graph)


@pytest.mark.parametrize("window", WINDOWS)
def test_pools(window):
    pools = [ops.MaxPool((3, 3), window), *(ops.AveragePool((3, 3), window, counts) for counts in (False, True))]
    pools += [ops.MaxPool((2, 2), window)] * (window.fit is Fit.CEIL)
    for op, (x, _) in itertools.product(pools, activations(None, None, None, 5)):
        check_images(graph_of(op, x, encoding=x.encoding))


def others(x, encoding):
    yield from (graph_of(ops.Softmax(axis), x, encoding=encoding and grid(1 / 256, -128)) for axis in (1, 3))
    for function, axes in itertools.product((Reduction.MEAN, Reduction.SUM, Reduction.MAX), ((1, 2), (3,), (1, 3))):
        yield graph_of(ops.Reduce(function, axes, keep_dims=len(axes) == 1), x, encoding=encoding)
    yield graph_of(ops.LayerNorm(2, 1e-3), x, constant(5), constant(5, seed=1), encoding=encoding)
    yield graph_of(
        ops.Resize(ops.Interpolation.LINEAR, ops.Sampling.HALF_PIXEL), x, integers(5, 8), encoding=x.encoding
    )
    yield graph_of(ops.Unary(UnaryFunction.SIGMOID), x, encoding=encoding)
    yield graph_of(ops.Clamp((-0.5, 1.0)), x, encoding=encoding)
    yield from (graph_of(ops.Convert(), x, encoding=y.encoding) for y, _ in activations() if y.encoding != x.encoding)


@pytest.mark.parametrize(("x", "encoding"), list(activations(None, None, None, 5)), ids=str)
def test_other_nodes(x, encoding):
    for graph in others(x, encoding):
        check_images(graph)


@pytest.mark.parametrize(("x", "encoding"), list(activations(None, None, None)), ids=str)
def test_matrix_products(x, encoding):
    series = [(2, 3, 4, 2, 4, 5), (1, 1, 1, 3, 1, 1), (3, 20, 9, 1, 9, 33), (2, 0, 3, 2, 3, 2), (1, 2, 70, 1, 70, 3)]
    graph = graph_of(ops.Matmul(), x, x.with_shape(x.shape), encoding=encoding)
    check_sizes(graph, series * 2, tolerance_of(graph), threads=2)
    graph = graph_of(ops.Matmul(), x, x.with_shape((None, None)), encoding=encoding)
    check_sizes(graph, [sizes[:3] + sizes[4:] for sizes in series], tolerance_of(graph))


def test_a_product_with_a_constant_on_either_side():
    series = [(2, 3), (1, 1), (4, 30), (2, 0), (3, 2)]
    check_sizes(graph_of(ops.Matmul(), real(None, None, 6), constant(1, 6, 7)), series, 1e-5)
    check_sizes(graph_of(ops.Matmul(), constant(7, 6), real(None, 6, None)), series, 1e-5)


@pytest.mark.parametrize("x", [real(None, None, dtype=HALF), quantized(None, None)], ids=str)
def test_values_within_a_segment_may_come_to_be_broadcast(x):
    """XNNPACK lets a result take an operand's memory, which is wrong once that operand is repeated."""

    def chain(builder, x, y):
        add = lambda op, *operands: builder.add(op, *operands, encoding=x.encoding)  # noqa: E731
        left, right = (add(ops.Clamp((-1.0, 1.0)), each) for each in (x, y))
        return add(ops.Clamp((-1.5, 1.5)), add(ops.Binary(BinaryFunction.ADD), left, right))

    series = [
        (9, 40, 9, 40),
        (1, 40, 9, 40),
        (9, 1, 1, 40),
        (9, 40, 1, 1),
        (1, 1, 1, 1),
        (1, 1, 5, 33),
        (20, 1, 20, 50),
    ]
    check_sizes(build(chain, x, x.with_shape(x.shape)), series, 2e-3)


def test_a_masked_softmax_whose_operands_come_to_be_broadcast():
    series = [(9, 40, 9, 40), (1, 40, 9, 40), (9, 40, 1, 40), (9, 1, 9, 40), (1, 1, 1, 1), (1, 50, 20, 50)]
    for zeros, replaces in itertools.product([False, True], repeat=2):
        graph = graph_of(ops.Softmax(1, zeros, mask_replaces=replaces), real(None, None), real(None, None))
        requests = [[x, np.where(mask > 0, 0, mask - 9)] for x, mask in requests_for(graph, series)]
        program, reference = resizable(graph), reference_of(graph)
        for inputs in requests:
            assert_agree(graph, program.run(inputs), reference(inputs), 1e-5)


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize("shape", [(20, 3, 3, 4), (4, 3, 3, 1), (17, 1, 1, 4)], ids=str)
@pytest.mark.parametrize("window", [WINDOWS[1], Window(fit=Fit.SAME), Window((2, 3), fit=Fit.SAME_LOWER)])
def test_each_algorithm_of_a_layer(window, shape, monkeypatch):
    single, _, signed, *_ = layers(ops.Conv, shape, window=window, groups=4 // shape[3])
    for graph in (single, signed):
        for algorithm in possible_algorithms(Fuser(graph, SymbolicShapes(graph)).layer_at(graph.nodes[0])):
            monkeypatch.setattr(AlgorithmSelector, "algorithm", lambda self, layer, algorithm=algorithm: algorithm)
            assert algorithm in [stage.algorithm for stage in check_images(graph).stages]


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (5, 3), (11, 2)])
@pytest.mark.parametrize("fit", [Fit.FLOOR, Fit.SAME])
def test_a_kernel_that_is_one_line(fit, taps, dilation, monkeypatch):
    op = ops.Conv(Window(dilations=(1, dilation), fit=fit))
    monkeypatch.setattr(AlgorithmSelector, "algorithm", lambda self, layer: Algorithm.WINOGRAD_LINE)
    graph = graph_of(op, real(None, None, None, 5), constant(19, 1, taps, 5), constant(19))
    program = check_sizes(graph, [(1, 1, 21), (2, 3, 300), (0, 1, 30), (1, 1, 22), (1, 2, 1001)], 1e-5, threads=2)
    assert Algorithm.WINOGRAD_LINE in [stage.algorithm for stage in program.stages]


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize(("has_before", "has_after"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
def test_chains(strides, has_before, has_after, monkeypatch):
    def chain(builder, x):
        y = (
            builder.add(ops.Conv(Window(fit=Fit.SAME), activation=(0, 6)), x, constant(19, 2, 3, 19))
            if has_before
            else x
        )
        y = builder.add(ops.Conv(Window(strides, fit=Fit.SAME), 19), y, constant(19, 3, 3, 1), constant(19))
        y = builder.add(ops.Conv(), y, constant(19, 1, 1, 19)) if has_after else y
        return builder.binary(BinaryFunction.ADD, x, y) if strides == (1, 1) else y

    monkeypatch.setattr(AlgorithmSelector, "algorithm", lambda self, layer: Algorithm.DIRECT)
    monkeypatch.setattr(AlgorithmSelector, "fuses", lambda self, chain: True)
    assert "by-lines" in [stage.algorithm for stage in check_images(build(chain, real(None, None, None, 19))).stages]


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize("channels", [3, 64, 301, 336])
def test_a_layer_of_floats_at_any_number_of_rows(channels):
    def layer(builder, x, residual):
        y = builder.add(ops.FullyConnected(activation=(-3, 3)), x, constant(channels, 37), constant(channels))
        return builder.binary(BinaryFunction.ADD, y, builder.broadcast(residual, [builder.size(x, 0), channels]))

    check_sizes(build(layer, real(None, 37), real(channels)), [1, 7, 0, 200, 1, 2], 1e-5, threads=2)


def network(channels, dtype=ElementType.FLOAT32):
    """It has values within segments, values between stages, and scratch memory. Its output is like its input."""

    def function(builder, x):
        y = builder.add(ops.Conv(Window(fit=Fit.SAME), activation=(-1, 1)), x, constant(channels, 3, 3, 4))
        y = builder.add(ops.AveragePool((2, 2), Window(fit=Fit.SAME)), y)
        y = builder.add(ops.Conv(Window(fit=Fit.SAME), channels), y, constant(channels, 3, 3, 1))
        y = builder.add(ops.Softmax(3), builder.add(ops.FullyConnected(), y, constant(4, channels)))
        y = builder.add(ops.Matmul(), builder.add(ops.Matmul(), y, builder.transpose(y, (0, 1, 3, 2))), y)
        return builder.unary(UnaryFunction.SIN, builder.slice(y, 2, -1, -999, -1))

    return build(function, real(None, None, None, 4, dtype=dtype))


def test_programs_share_an_arena_and_a_workspace():
    """Each grows them under the others, of which some then run with no resizing."""
    driver, graphs = driver_with(2), [network(channels) for channels in (3, 9, 40)]
    programs, references = [resizable(graph, driver=driver) for graph in graphs], [*map(reference_of, graphs)]
    requests = [*requests_for(graphs[0], [(1, 2, 2), (1, 5, 4), (2, 9, 9), (1, 0, 3), (2, 30, 11), (3, 40, 12)])]
    latest = {}
    for turn, inputs in enumerate(requests):
        number = turn % 3
        try:
            latest[number] = inputs, programs[number].run(inputs), [*map(np.array, references[number](inputs))]
        except UnfitError:  # as the height of 0 is
            latest.pop(number)
        for number, (own, got, want) in latest.items():
            assert_agree(graphs[number], got, want, 1e-4)  # another program's run leaves outputs as they are
            assert_agree(graphs[number], programs[number].run(own), want, 1e-4)
    assert len(latest) == 2


@pytest.mark.parametrize("count", [3, 20_000])
def test_outputs_may_be_fed_back(count):
    def function(builder, x, y):
        return builder.add(ops.Concat(0), builder.slice(y, 0, -1, -(2**40), -1), x), builder.unary(
            UnaryFunction.NEGATE, x
        )

    graph = build(function, real(None), real(None))
    program, reference = resizable(graph), reference_of(graph)
    (got,) = (want,) = [*requests_for(graph, [count])]
    for turn in range(6):
        cut = slice(count if turn % 2 else None)
        got, want = program.run([x[cut] for x in got]), [*map(np.array, reference([x[cut] for x in want]))]
        assert_agree(graph, got, want, 0)
