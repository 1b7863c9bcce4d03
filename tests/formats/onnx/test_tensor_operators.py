"""The operators that are no layers, against ONNX Runtime: with constant operands, older opsets, other types."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from inferd.graph import OperandError
from support.models import load
from support.onnx_graphs import EACH_DRIVER, assert_same, ints, noise, one_node, onnx_runtime, saved, whole

X = noise(2, 4, 3, 6)
HALF, DOUBLE, POSITIVE = X.astype(np.float16), X.astype(np.float64), np.abs(X) + 1
COUNTS, FLAGS = whole(-9, 9, 2, 4, 3, 6, dtype=np.int32), X > 0
BYTES, ROW = whole(0, 256, 3, 5, dtype=np.uint8), noise(6)
EDGES = np.float32([-np.inf, -3, -0.5, 0, 0.5, 1.5, 2.5, np.inf, np.nan])
LAST, FIRST = 2**63 - 1, -(2**63)
REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")


def case(kind, *operands, **options):
    return pytest.param(kind, operands, options, id=kind)


def each(kinds, *operands, **options):
    return [case(kind, *operands, **options) for kind in kinds.split()]


ELEMENTWISE = [
    *each("Abs Neg Sign Ceil Floor Round Exp Erf Sin Cos Tan Atan Sinh Cosh Tanh Asinh Sigmoid Softplus Softsign", X),
    *each("Relu HardSwish HardSigmoid Elu Selu Celu LeakyRelu ThresholdedRelu Shrink Mish Gelu Identity", X),
    *each("HardSigmoid Selu Softsign Mish Gelu Erf Softmax LogSoftmax", HALF),
    *each("Sqrt Log Reciprocal Acosh", POSITIVE),
    *each("Asin Acos Atanh", np.tanh(X) * 0.99),
    *each("Abs Neg Sign Relu", COUNTS),
    *each("IsNaN IsInf Round", EDGES),
    case("IsInf", EDGES, detect_negative=0),
    case("IsInf", EDGES, detect_positive=0),
    case("IsInf", EDGES, detect_positive=0, detect_negative=0),
    *each("Elu Celu LeakyRelu ThresholdedRelu", X, alpha=0.3),
    case("Swish", X, alpha=0.3, opset=24),
    case("Selu", X, alpha=2.0, gamma=0.5),
    case("HardSigmoid", X, alpha=0.9, beta=0.1, opset=7),
    case("Gelu", X, approximate="tanh"),
    case("Shrink", COUNTS, bias=1.5, lambd=2.5),
    case("PRelu", X, noise(4, 1, 1), opset=9),
    *each("Add Sub Mul Div Less Greater LessOrEqual GreaterOrEqual", X, noise(4, 1, 1)),
    *each("Add Sub Mul Div Mod Equal Max Min BitwiseAnd BitwiseOr BitwiseXor", COUNTS, np.int32([2, -3, 4, -5, 7, 1])),
    *each("Add Mul", ints(2**53 + 1, -7), ints(3)),
    *each("And Or Xor Equal", FLAGS, ROW > 0),
    case("Not", FLAGS),
    case("BitwiseNot", BYTES),
    case("Mod", X, np.float32(-0.7), fmod=1),
    case("Mod", COUNTS, np.int32(-4), fmod=1),
    *(case("BitShift", BYTES, np.uint8([0, 1, 2, 5, 7]), direction=way) for way in ("LEFT", "RIGHT")),
    *each("Sum Mean Max Min", X, ROW, noise(3, 1)),
    *each("Sum Mean Max Min", X),
    *(case("Pow", X, np.float32(exponent)) for exponent in (2, 3, 0, 4)),
    case("Pow", ROW, np.float32([[2]])),
    case("Pow", POSITIVE, ROW),
    case("Pow", X, ints(3)),
    case("Pow", np.abs(COUNTS), np.float32(1.5)),
    case("Pow", COUNTS, whole(0, 5, 6)),
    case("Where", FLAGS, ROW, np.float32(7)),
    case("Clip", X, min=-0.5, max=0.7, opset=7),
    case("Clip", EDGES[:-1], max=0.7, opset=10),
    case("Clip", EDGES[:-1], np.float32(0)),
    case("Clip", X, np.float32(1), np.float32(-1)),
    case("Clip", COUNTS, None, np.int32(3)),
    case("Clip", DOUBLE, np.float64(-0.1), np.float64(0.3)),
    *(case("Cast", X * 9, to=to) for to in (TensorProto.INT8, TensorProto.BOOL, TensorProto.FLOAT16)),
    case("Cast", BYTES, to=TensorProto.INT8),
    case("Cast", FLAGS, to=TensorProto.DOUBLE, opset=7),
    case("CastLike", X * 9, np.int16(0)),
    case("BitCast", X, to=TensorProto.UINT32, opset=26),
    *each("Softmax LogSoftmax Hardmax", X, opset=11),
    *each("Softmax LogSoftmax Hardmax", X, axis=1),
    *each("Softmax LogSoftmax", DOUBLE * 300),
    case("Det", noise(2, 3, 3)),
    case("Dropout", X, ratio=0.3, opset=7),
    case("Dropout", X, np.float32(0.3), np.False_, outputs=2),
]
MOVEMENT = [
    *each("Shape Size Flatten Transpose", X),
    case("Shape", X, start=-3, end=9),
    case("Shape", X, start=3, end=1),
    *(case("Flatten", X, axis=axis) for axis in (-1, 0, 4)),
    case("Transpose", COUNTS, perm=[0, 2, 1, 3]),
    *(case("Reshape", X, ints(*sizes)) for sizes in ((0, -1, 0, 2), (-1,), (0, 0, 18), (2, 0, -1))),
    case("Reshape", noise(1, 1), ints()),
    case("Reshape", noise(0, 3), ints(3, 0), allowzero=1),
    case("Unsqueeze", X, ints(-1, 0)),
    case("Unsqueeze", np.float32(3), ints(0)),
    case("Unsqueeze", X, axes=[4, 1], opset=11),
    case("Squeeze", noise(1, 3, 1, 2), ints(-2)),
    case("Squeeze", noise(1, 3, 1, 2), axes=[2, 0], opset=7),
    case("Expand", noise(3, 1), ints(2, 1, 4)),
    case("Expand", X, ints(1)),
    case("Concat", X, noise(2, 4, 0, 6), noise(2, 4, 1, 6), axis=-2),
    case("Split", X, axis=-1, outputs=3, opset=7),
    case("Split", X, axis=1, split=[1, 3], outputs=2, opset=11),
    case("Split", X, ints(2, 0, 4), axis=3, outputs=3, opset=13),
    case("Split", noise(7, 2), num_outputs=3, outputs=3),
    case("Slice", X, starts=[1], ends=[100], axes=[2], opset=9),
    case("Slice", X, ints(1, -5), ints(LAST, -1), ints(1, -1), ints(1, 2)),
    case("Slice", X, ints(LAST, -2), ints(FIRST, 0), ints(3, 1), ints(-2, -1)),
    case("Slice", X, ints(-99), ints(FIRST), ints(3), ints(-1)),
    case("Slice", X, np.int32([0, 3]), np.int32([1, 2])),
    case("Pad", X, pads=[0, 1, 0, 2, 0, 0, 1, 1], value=1.5, opset=7),
    case("Pad", X, ints(0, 1, -1, 2, 0, -2, 1, 0), np.float32(-2)),
    case("Pad", COUNTS, ints(1, 2), np.int32(7), ints(-1)),
    case("Pad", ints(1, 2), ints(1, 1), np.int64(3)),
    *(case("Pad", X, ints(2, 1, 3, 0), None, ints(3, 1), mode=mode) for mode in ("reflect", "edge", "wrap")),
    *(case("Pad", X, ints(-1, 2), None, ints(3), mode=mode) for mode in ("reflect", "edge")),
    case("Tile", X, ints(2, 1, 3, 2)),
    case("Tile", BYTES, ints(0, 2)),
    case("ReverseSequence", X, ints(2, 1, 0, 2)),
    case("ReverseSequence", X, ints(3, 4), batch_axis=0, time_axis=1),
    case("DepthToSpace", noise(2, 8, 2, 3), blocksize=2, opset=7),
    case("DepthToSpace", noise(2, 8, 2, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", X, blocksize=3),
    case("CenterCropPad", X, ints(7, 3), axes=[1, 3]),
]
INDEXING = [
    case("Gather", X, ints([0, -1], [2, 2]), axis=2),
    case("Gather", COUNTS, np.int32(-1), axis=-1, opset=11),
    case("Gather", X, ints()),
    case("GatherElements", X, whole(-3, 3, 2, 2, 5, 6), axis=2),
    case("GatherND", X, ints([1, -1], [0, 2]), opset=11),
    case("GatherND", X, whole(-3, 3, 2, 4, 5, 1), batch_dims=2),
    case("Scatter", noise(3, 3), ints([1, 0, 2], [0, 2, 1]), noise(2, 3), opset=9),
    case("ScatterND", X, ints([1, -1], [0, 2]), noise(2, 3, 6), opset=11),
    *(
        case(kind, noise(3, 4), indices, noise(*shape), reduction=reduction, **axis)
        for reduction in ("add", "mul", "max", "min")
        for kind, indices, shape, axis in (
            ("ScatterElements", ints([1, 1, -1], [0, 2, 0]), (2, 3), {"axis": 1}),
            ("ScatterND", ints([1], [-2], [0]), (3, 4), {}),
        )
    ),
    case("TensorScatter", X, noise(2, 4, 2, 6), ints(1, 0), opset=24),
    case("TensorScatter", X, noise(2, 3, 3, 6), ints(3, 6), axis=1, mode="circular", opset=24),
    case("OneHot", ints([0, -1], [9, 2]), np.int64(4), np.float32([-1, 3]), axis=1),
    case("OneHot", np.float32([1, 2]), np.float32([3]), np.float32([0, 1]), opset=9),
    case("TopK", X, k=2, axis=1, outputs=2, opset=9),
    *(case("TopK", COUNTS, ints(4), largest=largest, outputs=2) for largest in (0, 1)),
    *each("NonZero", FLAGS),
    case("NonZero", np.zeros((2, 2), np.float32)),
    case("Compress", X, np.bool_([0, 1, 1]), axis=-1),
    case("Compress", X, np.bool_([1, 0, 1]), opset=9),
    *(case("Unique", COUNTS.astype(np.int64), sorted=order, outputs=4) for order in (0, 1)),
    *(case("Unique", whole(0, 2, 2, 9), axis=-1, sorted=order, outputs=4) for order in (0, 1)),
    case("Trilu", X),
    case("Trilu", COUNTS.astype(np.int64), np.int64(-1), upper=0),
    case("EyeLike", noise(3, 5), k=1, dtype=TensorProto.INT64),
    case("AffineGrid", noise(1, 2, 3), ints(1, 3, 4, 5)),
    case("AffineGrid", noise(2, 3, 4), ints(2, 1, 2, 3, 4), align_corners=1),
]
COMBINING = [
    *(case(f"Reduce{name}", X, axes=[-1, 1], keepdims=0, opset=11) for name in REDUCTIONS),
    *(case(f"Reduce{name}", X, ints(2, 0)) for name in REDUCTIONS),
    *(case(f"Reduce{name}", COUNTS, ints(-2), keepdims=0) for name in REDUCTIONS[:-1]),
    *(case(f"Reduce{name}", HALF, ints(1)) for name in ("Sum", "Mean", "L2")),
    *each("ReduceMean ReduceMax", X, keepdims=0),
    *each("ReduceMax ReduceMin", FLAGS, ints(0)),
    *each("ReduceSum ReduceMax ReduceProd", noise(2, 0), ints(1)),
    case("ReduceSum", X, ints(1), opset=13),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ReduceLogSum", POSITIVE, ints(1)),
    case("ReduceLogSumExp", X * 500, ints(3), keepdims=0),
    *each("ArgMax ArgMin", COUNTS, axis=-2, opset=11),
    *each("ArgMax ArgMin", COUNTS, axis=3, keepdims=0, select_last_index=1),
    *(case("CumSum", X, np.int32(-3), exclusive=a, reverse=b) for a in (0, 1) for b in (0, 1)),
    case("CumSum", COUNTS, np.int64(0), opset=11),
    case("CumProd", X, np.int64(3), exclusive=1, opset=26),
    case("MeanVarianceNormalization", X, opset=9),
]
#: The values of their first operand are sizes.
MAKING = [
    case("Range", *ints(10, -3, -4)),
    case("Range", *np.float32([0.5, 3, 0.25])),
    case("Range", *np.int32([3, 3, 1])),
    case("ConstantOfShape", ints(2, 3)),
    case("ConstantOfShape", ints(), value=numpy_helper.from_array(ints(7))),
    *each("HannWindow HammingWindow BlackmanWindow", np.int64(9), periodic=0),
    case("Constant", value_floats=[1.5, 2.0]),
    case("Constant", value_int=-4),
]


def assert_each_way(tmp_path, kind, operands, options, ways):
    model, inputs = one_node(kind, *operands, **options)
    want = onnx_runtime(model)(inputs)
    for given, free in ways:
        model, inputs = one_node(kind, *operands, **options, given=given, free=free)
        for drivers in EACH_DRIVER:
            assert_same(load(saved(tmp_path, model), drivers=drivers).run("forward", inputs), want)


@pytest.mark.parametrize(("kind", "operands", "options"), [*ELEMENTWISE, *MOVEMENT, *INDEXING, *COMBINING])
def test_operator(tmp_path, kind, operands, options):
    """With a fixed shape, with free dimensions, and with those and every operand given at run time."""
    assert_each_way(tmp_path, kind, operands, options, {(1, 0), (1, 1), (len(operands), 1)})


@pytest.mark.parametrize(("kind", "operands", "options"), MAKING)
def test_generator(tmp_path, kind, operands, options):
    assert_each_way(tmp_path, kind, operands, options, {(0, 0), (len(operands), 0)})


@pytest.mark.parametrize(
    ("kind", "operands", "options"),
    [
        *each("Expm1 Log1p", np.float32([1e-9, -0.5, 3]), opset=29),
        *each("ReduceL1 ReduceSumSquare ReduceL2", X, noop_with_empty_axes=1),
        case(
            "ScatterND",
            COUNTS,
            ints([1], [1], [0]),
            whole(-9, 9, 3, 4, 3, 6, dtype=np.int32),
            reduction="mean",
            opset=29,
        ),
        case("SpaceToDepth", X, blocksize=3, mode="CRD", opset=28),
        case("Celu", X, alpha=-2.0),
    ],
)
def test_what_onnx_runtime_lacks_against_the_evaluator(tmp_path, kind, operands, options):
    model, inputs = one_node(kind, *operands, **options, free=1)
    want = ReferenceEvaluator(model).run(None, {"x0": inputs[0]})
    assert_same(load(saved(tmp_path, model)).run("forward", inputs), want)


@pytest.mark.parametrize(
    ("kind", "operands", "options", "want"),
    [
        ("ReduceL2", [np.float16([300, 400])], {}, np.float16([500])),
        ("ReduceMean", [ints(2**60 + 1, 2**60 + 3)], {}, ints(2**60 + 2)),
        ("ReduceLogSumExp", [np.float32([-np.inf, -np.inf])], {}, np.float32([-np.inf])),
        ("Mean", [np.float16([6e4]), np.float16([6e4])], {}, np.float16([6e4])),
        ("Pow", [ints(3), np.int32(39)], {}, ints(3**39)),
        ("OneHot", [ints(-1, 1), np.int64(2), ints(0, 1)], {"opset": 9}, ints([0, 0], [0, 1])),
        ("Pad", [ints(1), ints(1, 0), np.int64(2**60 + 1)], {}, ints(2**60 + 1, 1)),
        ("ScatterND", [ints(LAST), ints([0]), ints(LAST - 3)], {"reduction": "mean", "opset": 29}, ints(LAST - 2)),
        ("ScatterND", [ints(1, 2), np.zeros((1, 0), np.int64), ints([3, 4])], {"opset": 29}, ints(3, 4)),
    ],
)
def test_edges_of_types_and_opsets(tmp_path, kind, operands, options, want):
    model, inputs = one_node(kind, *operands, **options)
    np.testing.assert_array_equal(load(saved(tmp_path, model)).run("forward", inputs)[0], want, strict=True)


@pytest.mark.parametrize(
    ("kind", "operands", "options", "reason"),
    [
        ("Gather", [X, ints(2)], {}, "index 2 is out of range"),
        ("ReduceSum", [X, ints(4)], {}, "an axis is out of range for rank 4"),
        ("Unsqueeze", [X, ints(1, -5)], {}, "the axes are not distinct"),
        ("Squeeze", [X, ints(0)], {}, "cannot be reshaped"),
        ("Reshape", [X, ints(0, 5, -1)], {}, "cannot be reshaped"),
        ("CumSum", [ROW, np.int64(1)], {}, "the axis is out of range"),
        ("Split", [X, ints(1, 2)], {"outputs": 2}, "do not add up"),
        ("Slice", [X, ints(0), ints(2), ints(0), ints(0)], {}, "no range leads from 0 to 2 by 0"),
        ("Pad", [ROW, ints(-4, -3)], {}, "takes more than the axis has"),
        ("Tile", [ROW, ints(-1)], {}, "negative|reshaped|broadcast"),
        ("TopK", [ROW, ints(7)], {"outputs": 2}, "cannot take 7 of 6"),
        ("TensorScatter", [X, noise(2, 4, 2, 6), ints(2, 0)], {"opset": 24}, "index 3 is out of range"),
        ("Div", [COUNTS, np.int32(0)], {}, "divided by zero"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_operands_are_the_fault_of_the_request(tmp_path, kind, operands, options, reason):
    model, inputs = one_node(kind, *operands, **options, given=len(operands), free=1)
    executor = load(saved(tmp_path, model))
    with pytest.raises(OperandError, match=reason):
        executor.run("forward", inputs)


def draws(tmp_path, kind, *operands, **options):
    """Two runs of one executor."""
    model, inputs = one_node(kind, *operands, free=1, **options)
    executor = load(saved(tmp_path, model))
    return [np.array(executor.run("forward", inputs)[0]) for _ in range(2)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("is_like", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "quartiles"),
    [("Uniform", {"low": -1.0, "high": 7.0}, [1, 3, 5]), ("Normal", {"mean": 3.0, "scale": 2.0}, [1.651, 3, 4.349])],
)
def test_random_numbers(tmp_path, kind, options, quartiles, is_like, dtype):
    like = np.zeros((200, 200), dtype)
    stated = {} if is_like else {"shape": like.shape, "dtype": helper.np_dtype_to_tensor_dtype(like.dtype)}
    arguments = (f"Random{kind}Like", like) if is_like else (f"Random{kind}",)
    first, second = draws(tmp_path, *arguments, seed=1.5, **options, **stated)
    assert (first.dtype, first.shape) == (like.dtype, like.shape)
    np.testing.assert_allclose(np.quantile(first.astype(np.float64), [0.25, 0.5, 0.75]), quartiles, atol=0.1)
    assert (first != second).mean() > 0.9
    np.testing.assert_array_equal(draws(tmp_path, *arguments, seed=1.5, **options, **stated)[0], first)


def test_multinomial(tmp_path):
    logits = np.float32([[0, np.log(3), -np.inf], [100, 100, 100]])
    samples, _ = draws(tmp_path, "Multinomial", logits, sample_size=20000, seed=2.0)
    assert (samples.dtype, samples.shape) == (np.int32, (2, 20000))
    shares = [np.bincount(row, minlength=3) / 20000 for row in samples]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [1 / 3] * 3], atol=0.015)
