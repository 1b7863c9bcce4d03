"""With free sizes too, nothing stands between layers that could fuse."""

import pytest

from inferd.formats.composites.arranging import pad
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve
from inferd.graph import ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.passes.pipeline import optimize
from inferd.planning.shapes import shape_arithmetic
from inferd.registry import evaluate
from support.graphs import build, constant, real, run
from support.models import assert_close


def work(function, *shape, sizes=(1, 2, 3)):
    """The labels of what is left to compute, which gives the same answers."""
    original = build(lambda b, x: function(Expr(b, x)).tensor, real(*shape))
    graph = optimize(original, OptimizationLevel.ALL, evaluate)
    for free in sizes:
        inputs = [constant(*(size or free for size in shape)).value]
        assert_close(run(graph, inputs), run(original, inputs), 1e-4)
    arithmetic = shape_arithmetic(graph)
    return [node.op.label for node in graph.nodes if node not in arithmetic]


def line_conv(x, channels=4, margin=1):
    """On [batch, channels, length], as ONNX has it."""
    weights, geometry = constant(channels, 3, x.tensor.shape[1]), Geometry([1], [1], [margin], [margin])
    rows = convolve(x.builder, x.transpose((0, 2, 1)).tensor, weights, None, geometry)
    return Expr(x.builder, rows).transpose((0, 2, 1))


def leaky(x):
    return x.add(ops.Unary(UnaryFunction.LEAKY_RELU, 0.1))


def filled_like(x, value):
    return Expr(x.builder, x.builder.scalar(value, x.tensor.dtype)).add(ops.Broadcast(), x.add(ops.ShapeOf()))


def channels(x, start, stop):
    return Expr(x.builder, x.builder.slice(x.tensor, 1, start, stop))


def gated(x):
    x = line_conv(x, 8)
    x = x + filled_like(x, 0)
    return channels(x, 0, 4).apply(UnaryFunction.TANH) * channels(x, 4, 8).apply(UnaryFunction.SIGMOID)


BETWEEN_LINE_CONVS = {
    "a residual": (lambda x: leaky(line_conv(leaky(x)) + x), ["leaky_relu", "conv", "add", "leaky_relu"]),
    "a gate": (gated, ["conv", "slice", "tanh", "slice", "sigmoid", "multiply"]),
    "padding": (lambda x: Expr(x.builder, pad(x.builder, x.tensor, [0, 0, 1], [0, 0, 2])), []),
}


@pytest.mark.parametrize("name", BETWEEN_LINE_CONVS)
def test_a_1d_network_is_reshaped_only_at_its_ends(name):
    between, wanted = BETWEEN_LINE_CONVS[name]
    labels = work(lambda x: line_conv(between(line_conv(x))), None, 4, None)
    assert labels == ["transpose", "reshape", "conv", *wanted, "conv", "reshape", "transpose"]


def regrouped(x, first, sizes, second):
    x = x.transpose(first)
    return x.reshape(sizes(x.builder, *x.builder.sizes(x.tensor))).transpose(second)


@pytest.mark.parametrize(
    ("first", "sizes", "second", "transposes"),
    [
        ((0, 3, 1, 2), lambda b, n, c, h, w: [n, c, b.product([h, w])], (0, 2, 1), 0),
        ((0, 3, 1, 2), lambda b, n, c, h, w: [n, 2, 3, h, w], (0, 1, 3, 4, 2), 1),
        ((0, 1, 3, 2), lambda b, n, h, c, w: [n, b.product([h, c]), w], (0, 2, 1), 1),
        ((0, 2, 1, 3), lambda b, n, w, h, c: [n, b.product([w, h, 2]), 3], (0, 2, 1), 2),
    ],
)
def test_transposes_meet_across_a_reshape(first, sizes, second, transposes):
    labels = work(lambda x: regrouped(x, first, sizes, second), None, None, None, 6, sizes=(0, 1, 2, 3))
    assert labels.count("transpose") == transposes


def test_a_product_of_merged_batches_is_done_on_the_batches():
    def product(x):
        batch, heads, rows, width = x.builder.sizes(x.tensor)
        merged = x.builder.product([batch, heads])
        return x.reshape([merged, rows, width]).add(
            ops.Matmul(), x.transpose((0, 1, 3, 2)).reshape([merged, width, rows])
        )

    assert work(product, None, 2, None, 4) == ["transpose", "matmul", "reshape"]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: (x * 1 + 0) / 1 - 0, []),
        (lambda x: x * (-filled_like(x, 0)).apply(UnaryFunction.EXP), []),
        (lambda x: filled_like(x, 0) - x, ["subtract"]),
        (lambda x: (x * 0 + 0).combine(BinaryFunction.ATAN2, x), ["multiply", "add", "atan2"]),
    ],
)
def test_arithmetic_goes_if_it_changes_nothing(function, wanted):
    assert work(function, None, 8) == wanted


def conv(x, padding=ops.NO_PADDING):
    return x.add(ops.Conv(ops.Window(padding=padding)), constant(2, 1, 3, 4))


def swish(x):
    return x.apply(UnaryFunction.HARD_SWISH)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: conv(swish(x) * 0.3 + 0.2), ["hard_swish", "conv"]),
        (lambda x: conv(swish(x) * 0.3 + 0.2, ((0, 0), (1, 1))), ["hard_swish", "add", "conv"]),
        (lambda x: conv(x * 0.3 + 3), ["add", "conv"]),
        (lambda x: conv(leaky(x / 3)), ["leaky_relu", "conv"]),
        (lambda x: conv(leaky(x / -3)), ["divide", "leaky_relu", "conv"]),
        (lambda x: conv(x * 1e-6), ["multiply", "conv"]),
    ],
)
def test_numbers_fold_into_the_next_convolution(function, wanted):
    assert work(function, None, None, 5, 4) == wanted
