"""Shape rules, quantisation and validation."""

import numpy as np
import pytest

from inferd.graph import ElementType, Graph, GraphBuilder, Node, OperandError, Quantization, Tensor, ops
from inferd.graph.errors import ModelError
from inferd.graph.validation import validate
from inferd_reference.kernel import KERNELS
from support.graphs import build, constant, integers, labels, quantized, real

ADD, RELU = ops.Binary(ops.BinaryFunction.ADD), ops.Clamp((0.0, np.inf))


def test_the_table_lists_every_operation_and_the_reference_runs_it():
    def leaves(kind):
        return {leaf for child in kind.__subclasses__() for leaf in leaves(child)} or {kind}

    assert leaves(ops.Operation) == set(ops.OPERATIONS) == {*KERNELS, ops.If, ops.While, ops.Scan}


@pytest.mark.parametrize(
    ("op", "operands", "shape"),
    [
        (ADD, [real(None, 1, None), real(4, 3)], (None, 4, 3)),
        (
            ops.Conv(ops.Window((2, 2), fit=ops.Fit.SAME)),
            [real(None, 7, None, None), constant(5, 3, 3, 2)],
            (None, 4, None, 5),
        ),
        (ops.MaxPool((2, 2), ops.Window((2, 2), fit=ops.Fit.CEIL)), [real(1, 5, 4, 1)], (1, 3, 2, 1)),
        (
            ops.MaxPool((2, 2), ops.Window((2, 2), padding=((1, 1), (0, 0)), fit=ops.Fit.CEIL)),
            [real(1, 5, 2, 1)],
            (1, 3, 1, 1),
        ),
        (ops.Reshape(), [real(None, 6), integers(-1, 2, 3)], (None, 2, 3)),
        (ops.Concat(0), [real(None, 3), real(2, None)], (None, 3)),
        (ops.Slice((0,), (-2,)), [real(5), integers(-1), integers(-99)], (3,)),
    ],
)
def test_shapes(op, operands, shape):
    assert GraphBuilder().add(op, *operands).shape == shape


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        (ADD, [real(2), real(3)], r"\[2\] and \[3\] do not broadcast"),
        (ADD, [real(2), real(2, dtype=ElementType.INT32)], "differ in type"),
        (ADD, [real(2)], "wrong number of operands"),
        (ops.Conv(), [real(1, 4, 4, 3), constant(5, 3, 3, 2)], "channels of input and weights differ: 3 and 2"),
        (ops.Conv(), [real(1, 2, 4, 2), constant(5, 3, 3, 2)], "2 is too small for a window of 3"),
        (ops.FullyConnected(), [real(1, 2), constant(5, 2), constant(4)], "one value for each channel"),
        (ops.Reshape(), [real(5), integers(-1, 2)], r"\[5\] cannot be reshaped to \[-1, 2\]"),
        (ops.Concat(0), [quantized(2), quantized(2, scale=1)], "differ in type"),
        (ops.Softmax(2), [real(2, 2)], "not distinct axes of rank 2"),
        (ops.Broadcast(), [real(1), integers(-2)], "negative size"),
    ],
)
def test_operands_that_do_not_fit(op, operands, message):
    with pytest.raises(OperandError, match=message):
        GraphBuilder().add(op, *operands)


def test_sizes_that_are_known_stay_so_beside_free_ones():
    graph = build(lambda builder, x: builder.unsqueeze(x, [1]), real(None, 4))
    assert graph.outputs[0].shape == (None, 1, 4)
    assert labels(build(lambda builder, x: builder.unsqueeze(x, [1]), real(3, 4))) == ["reshape"]


def test_quantising_rounds_ties_to_even_and_saturates():
    stored = Quantization.of(0.5, 10).quantize(np.float32([0.25, 0.75, -99, np.inf, np.nan]), ElementType.UINT8)
    assert stored.tolist() == [10, 12, 0, 255, 10]


def test_scales_apply_by_channel_and_by_block():
    ones = np.ones((2, 3), np.int8)
    assert Quantization.of([2, 3], [0, -1], axis=0).dequantize(ones).tolist() == [[2, 2, 2], [6, 6, 6]]
    assert Quantization.of([[1, 2], [3, 4]], axis=1, block_size=2).dequantize(ones).tolist() == [[1, 1, 2], [3, 3, 4]]


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_scale_must_be_positive(scale):
    with pytest.raises(OperandError, match="not a positive number"):
        Quantization.of(scale)


X, Y = real(2), real(2)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph((), (Node(RELU, (X,), (Y,)),), (Y,)), "node 0, clamp.*read before it is written"),
        (Graph((X,), (), (Y,)), "its outputs: .*read before it is written"),
        (Graph((X,), (Node(RELU, (X,), (X,)),), (X,)), "defined twice"),
        (Graph((X,), (Node(RELU, (X,), (real(3),)),), ()), r"gives float32\[2\], not float32\[3\]"),
        (Graph((X,), (Node(ops.Transpose((0,)), (X,), (quantized(2),)),), ()), "not quantised int8"),
        (Graph((quantized(2, zero_point=200),), (), ()), "zero point does not fit int8"),
        (Graph((Tensor(ElementType.INT8, (3,), Quantization.of([1, 2], axis=0)),), (), ()), "needs scales of shape"),
    ],
)
def test_validation_names_the_fault(graph, message):
    with pytest.raises(ModelError, match=message):
        validate(graph)
