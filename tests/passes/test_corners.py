"""Inputs for which a rule is nearly false get their right answer at every level, on every driver."""

import itertools

import numpy as np
import pytest

from inferd.formats.composites.control import branch
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Encoding, OperandError, Quantization, Tensor, ops
from inferd.graph.enums import OptimizationLevel
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd.passes.pipeline import optimize
from inferd.registry import REFERENCE, evaluate
from support.driver_cases import DRIVERS
from support.graphs import build, integers, real, stored_executor_of

FLOAT, INT32, INT64 = ElementType.FLOAT32, ElementType.INT32, ElementType.INT64
FLAG = Tensor(ElementType.BOOL, ())


def executors(function, *inputs):
    """The function takes and gives `Expr`s."""
    graph = build(lambda builder, *xs: function(*(Expr(builder, x) for x in xs)).tensor, *inputs)
    for level, driver in itertools.product(OptimizationLevel, (*DRIVERS, REFERENCE)):
        drivers = tuple(dict.fromkeys((driver, REFERENCE)))
        yield stored_executor_of(optimize(graph, level, evaluate), drivers=drivers)


def check(function, inputs, values, want):
    for executor in executors(function, *inputs):
        (got,) = executor.run("forward", [np.asarray(v, x.dtype.numpy) for v, x in zip(values, inputs, strict=True)])
        assert got.shape == np.shape(want)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-6)
        else:
            assert got.tolist() == want


def fixed(like, value, quantization=None):
    return Expr(like.builder, Tensor.constant(value, quantization))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def either(condition, if_true, if_false):
    """The arms are functions of their builder."""
    arms = (lambda builder, arm=arm: [arm(builder).tensor] for arm in (if_true, if_false))
    return Expr(condition.builder, branch(condition.builder, condition.tensor, *arms)[0])


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("is_table", [False, True])
def test_a_branch_that_rejects_its_constants_fails_only_when_it_is_taken(is_table, is_folded):
    def model(flag, x):
        index = (fixed(x, np.arange(2000)) + 5).take(0, 4).tensor if is_folded else Tensor.constant(9)
        source = Tensor.constant(ones(2, 2000)) if is_table else x.tensor
        return either(
            flag, lambda b: Expr(b, source).add(ops.Gather(0), index), lambda b: -Expr(b, x.tensor).take(0, 0)
        )

    for executor in executors(model, FLAG, real(2, 2000)):
        with pytest.raises(OperandError, match="index 9 is out of range"):
            executor.run("forward", [np.array(True), ones(2, 2000)])
        assert executor.run("forward", [np.array(False), ones(2, 2000)])[0].tolist() == [-1] * 2000


def test_joined_weights_with_the_same_scales_for_their_channels():
    def model(x):
        part = fixed(x, ones(2, 1, dtype=np.int8), Quantization.of([2, 3], axis=0)).to(FLOAT)
        return x + part.add(ops.Concat(1), part)

    check(model, [real()], [1], [[3, 3], [4, 4]])


@pytest.mark.parametrize("scales", [Quantization.of([2], axis=0), Quantization.of(2 * ones(1, 2, 1), 0, 1, 2)])
def test_a_batch_of_one_matrix_whose_scales_survive_no_reshape(scales):
    matrix = Tensor.constant(ones(1, 4, 1, dtype=np.int8), scales)
    check(lambda x: x.add(ops.Matmul(), matrix), [real(1, 4)], [ones(1, 4)], [[[8]]])


def test_no_channels_have_no_scales():
    x = Tensor(ElementType.INT8, (0, 2), Quantization.of(ones(0), axis=0))
    check(lambda x: x.to(FLOAT), [x], [ones(0, 2)], ones(0, 2))


def test_a_number_in_a_layer_norm_adds_an_axis():
    def model(x):
        centred = x - x.reduce(Reduction.MEAN, [1], True)
        deviation = ((centred**2).reduce(Reduction.MEAN, [1], True) + 3).apply(UnaryFunction.SQRT)
        return centred * (fixed(x, ones(1, 1, 1)) / deviation)

    check(model, [real(1, 2)], [[[1, 3]]], [[[-0.5, 0.5]]])


def test_a_number_in_a_softmax_guard_adds_an_axis():
    def model(x, mask):
        is_empty = mask.reduce(Reduction.MAX, [1], True).equal(fixed(x, -np.inf * ones(1, 1, 1)))
        return fixed(x, np.float32(0)).where(is_empty, (x + mask).add(ops.Softmax(1)))

    check(model, [real(1, 2), real(1, 2)], [ones(1, 2)] * 2, [[[0.5, 0.5]]])


@pytest.mark.parametrize("length", [None, 40])
def test_a_selection_among_sizes_is_broadcast(length):
    def model(x, others):
        shape = x.add(ops.ShapeOf())
        return others.where(shape.equal(-1), shape)

    check(model, [real(None), Tensor(INT64, (length,))], [ones(2), range(40)], [2] * 40)


def test_a_number_among_sizes_wraps_when_it_is_narrowed():
    def model(x):
        return x.add(ops.ShapeOf()).add(ops.Concat(0), integers(2**63 - 1)).to(INT32).to(INT64)

    check(model, [real(None)], [ones(2)], [2, -1])


@pytest.mark.parametrize(("keys", "depth", "want"), [(0, 4, 0), (3, 0, 1)])
def test_attention_to_nothing(keys, depth, want):
    def model(queries, keys, values):
        return queries.add(ops.Matmul(), keys.transpose((1, 0))).add(ops.Softmax(1)).add(ops.Matmul(), values)

    values = [ones(2, depth), ones(keys, depth), ones(keys, 2)]
    check(model, [real(None, None) for _ in values], values, want * ones(2, 2))


@pytest.mark.parametrize("height", [None, 0])
def test_a_convolution_of_nothing_but_padding(height):
    def model(x):
        padded = x.add(ops.Pad(), integers(0, 2, 0, 0, 0, 0, 0, 0))
        return padded.add(ops.Conv(), fixed(x, ones(1, 2, 1, 1)), fixed(x, np.float32([7])))

    check(model, [real(1, height, 1, 1)], [ones(1, 0, 1, 1)], [[[[7]]]])


def test_a_pool_of_nothing_but_padding_is_refused():
    with pytest.raises(OperandError, match="nothing but padding"):
        ops.MaxPool((2, 1), ops.Window(padding=((1, 1), (0, 0)))).infer(real(1, 0, 1, 1))


def test_a_convolution_with_computed_weights_keeps_the_sizes_that_are_known():
    def model(x, weights):  # the lookup needs to know the number of channels
        return fixed(x, np.float32([4, 5, 6])).add(ops.GatherNd(), x.add(ops.Conv(), weights).to(INT64))

    inputs = [real(1, None, 1, 1), real(1, 2, 1, 1)]
    check(model, inputs, [ones(1, 2, 1, 1), ones(1, 2, 1, 1)], [[[6]]])
    for executor in executors(model, *inputs):
        with pytest.raises(OperandError, match="takes at least 2"):
            executor.run("forward", [ones(1, 1, 1, 1), ones(1, 2, 1, 1)])


def through_16_bits(x):
    return Expr(x.builder, x.builder.convert(x.tensor, Encoding(ElementType.INT16, Quantization.of(0.5)))).to(FLOAT)


def through_int32(x):
    return x.apply(UnaryFunction.ROUND).to(INT32).to(FLOAT)


@pytest.mark.parametrize("trip", [through_16_bits, through_int32])
def test_integers_have_no_negative_zero(trip):
    def in_a_branch(flag, x):
        return either(flag, lambda b: trip(Expr(b, x.tensor)), lambda b: Expr(b, x.tensor))

    check(lambda x: 1 / trip(x), [real()], [-0.1], np.inf)
    check(lambda *xs: in_a_branch(*xs).combine(BinaryFunction.ATAN2, -1), [FLAG, real()], [True, -0.1], np.pi)
