"""What exporters spell out is recognised, near misses are not, and the answers stay."""

import math

import numpy as np
import pytest

from inferd.formats.composites.control import scan
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.validation import validate
from inferd.passes.pipeline import optimize
from inferd.registry import evaluate
from support.graphs import build, constant, executor_of, integers, labels, random_inputs, real, run
from support.models import assert_close

FLOAT, INT8, INT16 = ElementType.FLOAT32, ElementType.INT8, ElementType.INT16
NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
CASES = []


def case(*left, shape=(2, 3, 4), tolerance=1e-6):
    """The function takes and gives an `Expr`, and `left` are the labels after optimising."""

    def register(function):
        CASES.append(pytest.param(function, shape, list(left), tolerance, id=function.__name__))

    return register


def erf(x):
    return x.apply(UnaryFunction.ERF)


def mean(x, axis=-1):
    return x.reduce(Reduction.MEAN, [axis], keep_dims=True)


def matmul(left, right):
    return left.add(ops.Matmul(), right)


def softmax(x):
    return x.add(ops.Softmax(x.tensor.rank - 1))


def qdq(x, scale=0.05, dtype=INT8):
    builder, encoding = x.builder, Encoding(dtype, Quantization.of(scale, 3))
    stored = builder.reinterpret(builder.convert(x.tensor, encoding), Encoding(dtype))
    return Expr(builder, builder.reinterpret(stored, encoding)).to(FLOAT)


def dequantized(x, *shape, axis=0):
    stored = np.random.default_rng(3).integers(-127, 127, shape).astype(np.int8)
    scales = np.linspace(0.002, 0.004, shape[axis])
    return Expr(x.builder, Tensor.constant(stored, Quantization.of(scales, 0, axis))).to(FLOAT)


@case("gelu")
def gelu_as_pytorch(x):
    return x * (erf(x / math.sqrt(2)) + 1) * 0.5


@case("multiply", "gelu")
def gelu_of_a_product_as_keras(x):
    x = x * 3
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@case("gelu_tanh")
def gelu_by_tanh(x):
    return x * (0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).apply(UnaryFunction.TANH)))


@case("divide", "erf", "add", "multiply", "multiply")
def another_slope_is_no_gelu(x):
    return x * (erf(x / 1.414) + 1) * 0.5


@case("hard_swish")
def hard_swish(x):
    return x * (x + 3).add(ops.Clamp((0.0, 6.0))) / 6


@case("hard_swish")
def hard_swish_by_hard_sigmoid(x):
    return (x * (1 / 6) + 0.5).add(ops.Clamp((0.0, 1.0))) * x


@case("multiply", "add", "multiply")
def another_hard_sigmoid_is_no_hard_swish(x):
    return (x * 0.2 + 0.5).add(ops.Clamp((0.0, 1.0))) * x


@case("layer_norm")
def layer_norm_as_pytorch(x):
    return (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-3).apply(UnaryFunction.SQRT) * constant(4) + constant(
        4, seed=1
    )


@case("layer_norm")
def layer_norm_as_tensorflow(x):
    centred = x - mean(x)
    factor = (mean(centred * centred) + 1e-3).apply(UnaryFunction.RSQRT) * constant(4)
    return x * factor + (constant(4, seed=1) - mean(x) * factor)


@case("reduce_mean", "subtract", "square", "reduce_mean", "add", "sqrt", "divide")
def a_norm_of_an_inner_axis_stays(x):
    return (x - mean(x, 1)) / (mean((x - mean(x, 1)) ** 2, 1) + 1e-3).apply(UnaryFunction.SQRT)


@case("attention")
def attention(x):
    return matmul(softmax(constant(3, 3) + matmul(x, x.transpose((0, 2, 1))) / 2), x)


@case("greater", "where", "attention", shape=(9, 3, 3))
def attention_with_pytorchs_guard(x):
    lowest = Expr(x.builder, Tensor.constant(np.float32(-np.inf)))
    scores = matmul(x, x.transpose((0, 2, 1)) * 0.5).where(x > 0.3, lowest)
    is_empty = ~(~scores.equal(lowest)).reduce(Reduction.MAX, [-1], keep_dims=True)
    return matmul(lowest.maximum(0).where(is_empty, softmax(scores)), x)


@case("softmax")
def the_guard_in_onnx(x):
    shares = softmax(x)
    return Expr(x.builder, Tensor.constant(np.float32(0))).where(shares.not_equal(shares), shares)


@case("slice", "attention", shape=(2, 3, 3))
def attention_with_the_guard_of_onnxs_operator(x):
    mask = Expr(x.builder, x.builder.slice(x.tensor, 0, 0, 1))
    shares, is_masked = softmax(matmul(x * 2, x.transpose((0, 2, 1))) + mask), mask.reduce(Reduction.MAX, [-1], True)
    return matmul(Expr(x.builder, Tensor.constant(np.float32(0))).where(is_masked.equal(-np.inf), shares), x)


@case("log_softmax")
def log_softmax(x):
    shifted = x - x.reduce(Reduction.MAX, [1], True)
    return shifted - shifted.apply(UnaryFunction.EXP).reduce(Reduction.SUM, [1], True).apply(UnaryFunction.LOG)


@case("convert", "reshape", "convert")
def integers_that_are_only_reshaped_stay_quantized(x):
    encoding = Encoding(INT8, Quantization.of(0.1))
    stored = x.builder.reinterpret(x.builder.convert(x.tensor, encoding), Encoding(INT8))
    return Expr(x.builder, x.builder.reinterpret(x.builder.reshape(stored, [-1]), encoding)).to(FLOAT)


@case("multiply", "round", "round", "add")
def a_sum_of_trips_through_integers(x):
    first, second = (y.apply(UnaryFunction.ROUND).to(ElementType.INT32) for y in (x * 200, x))
    return (first + second).to(FLOAT)


@case("transpose", "matmul", "softmax", "matmul", "add", shape=(2, 3, 3))
def attention_whose_scores_are_read_stays(x):
    scores = matmul(x, x.transpose((0, 2, 1)))
    return matmul(softmax(scores), x) + scores


@case("transpose", "conv", "transpose", shape=(2, 3, 5, 4))
def padding_and_affine_terms(x):
    padded = x.add(ops.Pad(), integers(0, 0, 1, 0, 0, 0, 2, 1)).transpose(NHWC)
    y = padded.add(ops.Conv(ops.Window(padding=((1, 0), (0, 0)))), constant(4, 2, 2, 3)).transpose(NCHW)
    return (y - constant(4, 1, 1)) / constant(4, 1, 1, seed=2)


@case("pad", "conv", shape=(2, 5, 4, 3))
def padding_with_ones_stays(x):
    return x.add(ops.Pad(1.0), integers(0, 1, 0, 0, 0, 0, 1, 0)).add(ops.Conv(), constant(4, 2, 2, 3))


@case("reshape", "conv", "reshape")
def a_convolution_in_one_dimension(x):
    y = x.unsqueeze(1).add(ops.Conv(), constant(5, 1, 2, 4)).reshape([2, 2, 5])
    return (y * constant(5) + constant(5, seed=1)).add(ops.Clamp((0.0, 1.0)))


@case("slice", "gather", "reduce_sum", "arg_max", shape=(2, 3, 5, 4))
def transposes_pass_cuts_and_reductions(x):
    y = x.transpose(NCHW).add(ops.Slice((1,), (1,)), integers(1), integers(4)).take(3, integers(4, 0))
    return y.reduce(Reduction.SUM, [2]).add(ops.ArgReduce(Reduction.MAX, 1))


@case("convert", "transpose", "conv", "max_pool", "transpose", "convert", shape=(2, 3, 5, 4), tolerance=0.01)
def qdq_convolution(x):
    weights = dequantized(x, 4, 3, 2, 2).transpose(NHWC)
    y = qdq(qdq(x).transpose(NHWC).add(ops.Conv(), weights).transpose(NCHW).add(ops.Clamp((0.0, 6.0))), 0.02)
    return qdq(y.transpose(NHWC).add(ops.MaxPool((2, 2))).transpose(NCHW), 0.02)


@case("convert", "fully_connected", "convert", tolerance=0.01)
def qdq_product_with_a_bias(x):
    return qdq(matmul(qdq(x), dequantized(x, 4, 5, axis=1)) + constant(5))


@case("convert", "convert", "cumulative_sum")
def a_lone_pair_still_rounds(x):
    return qdq(x, 0.5).add(ops.Cumulative(Reduction.SUM, 0))


@case("divide", "round", "multiply", "fully_connected", "divide", "round", "multiply", tolerance=1e-4)
def sixteen_bits(x):
    return qdq(matmul(qdq(x, 5e-5, INT16), dequantized(x, 4, 5, axis=1)), 1e-4, INT16)


@case("clamp", "convert", "convert", "add")
def sixteen_bits_with_a_subnormal_scale(x):
    return qdq(x.add(ops.Clamp((0.0, 6.0))), 3e-43, INT16) + x


@case("multiply", "round", "clamp")
def a_trip_through_integers(x):
    return (x * 200).apply(UnaryFunction.ROUND).add(ops.Clamp((0.0, 255.0))).to(ElementType.UINT8).to(FLOAT)


@case("multiply", "convert", "convert")
def a_trip_that_truncates_stays(x):
    return (x * 200).to(ElementType.INT32).to(FLOAT)


@case("random", "random", "subtract", "abs", "greater")
def random_numbers_are_not_merged(x):
    first, second = (Expr(x.builder, integers(3)).add(ops.Random(ops.Distribution.NORMAL)) for _ in range(2))
    return abs(first - second) > 0


@pytest.mark.parametrize(("function", "shape", "left", "tolerance"), CASES)
def test_what_is_left(function, shape, left, tolerance):
    original = build(lambda builder, x: function(Expr(builder, x)).tensor, real(*shape))
    inputs = random_inputs(original)
    for level in OptimizationLevel:
        graph = optimize(original, level, evaluate)
        validate(graph)
        assert_close(run(graph, inputs), run(original, inputs), min(tolerance, 1e-4))
        assert_close(executor_of(graph).run("forward", inputs), run(original, inputs), tolerance)
    assert labels(graph) == left


@pytest.mark.parametrize("size", [6, None])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_convolution_with_computed_weights_reaches_xnnpack(groups, size):
    op = ops.Conv(ops.Window((2, 1), (1, 2), ((1, 0), (2, 1))), groups, activation=(-1.0, 2.0))
    others = real(8, 3, 2, 4 // groups), real(8)
    original = build(lambda builder, *operands: builder.add(op, *operands), real(2, 7, size, 4), *others)
    inputs = [constant(*(dim or 6 for dim in x.shape)).value for x in original.inputs]
    executor = executor_of(optimize(original, OptimizationLevel.BASIC, evaluate))
    assert_close(executor.run("forward", inputs), run(original, inputs), 1e-6)
    assert {step.driver for step in executor.report("forward") if step.macs} == {"xnnpack"}


def test_weights_that_are_folded_outside_a_loop_are_packed_inside_it():
    def recurrence(builder, x):
        weights = Expr(builder, constant(40, 40)) * 0.1

        def turn(inner, values):
            return [(matmul(Expr(inner, values[0]), weights) + values[1]).apply(UnaryFunction.TANH).tensor] * 2

        return tuple(scan(builder, [constant(2, 40)], [x], turn))

    original = build(recurrence, real(7, 2, 40))
    graph, inputs = optimize(original, OptimizationLevel.BASIC, evaluate), random_inputs(original)
    assert labels(graph.nodes[0].bodies[0]) == ["fully_connected", "add", "tanh"]
    executor = executor_of(graph)
    assert_close(executor.run("forward", inputs), run(original, inputs), 1e-6)
    assert [(step.driver, step.macs) for step in executor.report("forward")] == [("xnnpack", 7 * 2 * 40 * 40)]
