"""The operators of quantised models, one at a time, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from inferd.graph.errors import UnsupportedError
from support.onnx_graphs import ints
from support.onnx_layers import Fed, check, each, microsoft, node, noise, pinned, reals, seven_bits, steps, uniform

U8, I8 = np.uint8, np.int8
#: Of an output that spans at least half its type. Kernels round ties in their own ways.
ONE_STEP = 1 / 127


def qparams(scale, zero_point, dtype=U8):
    return np.float32(scale), dtype(zero_point)


def quantized(*shape, scale=0.02, zero_point=120, dtype=U8):
    return Fed(steps(dtype, *shape)), *qparams(scale, zero_point, dtype)


def per_channel(*shape, axis=0):
    return seven_bits(*shape), uniform(0.01, 0.02, shape[axis]), np.zeros(shape[axis], I8)


def nibbles(dtype, *shape):
    return (steps(U8, *shape) // 16).view(dtype)


@each(
    node("QuantizeLinear", Fed(noise(3, 50)), np.float32(0.01), opset=10, tolerance=0),
    node("QuantizeLinear", Fed(np.arange(-9, 9, dtype=np.float32) / 4), reals(0.5), I8([3]), tolerance=0),
    node("QuantizeLinear", Fed(noise(2, 3, 5)), uniform(0.01, 0.02, 3), steps(I8, 3), opset=13, tolerance=0),
    node(
        "QuantizeLinear",
        Fed(noise(2, 3, 5)),
        pinned(uniform(0.01, 0.02, 5)),
        pinned(steps(U8, 5)),
        axis=-1,
        tolerance=0,
    ),
    node("QuantizeLinear", Fed(noise(3, 10)), uniform(0.01, 0.02, 3, 3), steps(U8, 3, 3), block_size=4, tolerance=0),
    node("QuantizeLinear", Fed(noise(40)), np.float32(1e-4), output_dtype=TensorProto.INT16, tolerance=0),
    node("QuantizeLinear", Fed(noise(40)), *qparams(-0.01, 7, I8), tolerance=0),
    node("DequantizeLinear", *quantized(3, 5), opset=10),
    node("DequantizeLinear", Fed(steps(I8, 3, 4)), reals(0.5, 0, -2), steps(I8, 3), axis=0),
    node("DequantizeLinear", Fed(steps(np.int32, 4)), uniform(1, 2, 4), axis=0),
    node("DequantizeLinear", Fed(steps(U8, 4, 3)), np.float16(0.1), U8(9), tolerance=0),
    node(
        "DequantizeLinear",
        nibbles(ml_dtypes.int4, 9, 3),
        Fed(noise(3, 3)),
        nibbles(ml_dtypes.int4, 3, 3),
        axis=0,
        block_size=4,
    ),
    microsoft("QuantizeLinear", Fed(noise(40)), *qparams(1e-4, 30000, np.uint16), tolerance=0),
    microsoft("DequantizeLinear", *quantized(40, dtype=np.int16)),
    *(
        node("DynamicQuantizeLinear", Fed(x), outputs=3, tolerance=0)
        for x in (noise(3, 50), uniform(1, 2, 9), uniform(-3, -1, 9), reals(0, 0), reals(-1, 254, 0.5, 1.5, 2.5))
    ),
)
def test_conversions(case, tmp_path):
    check(case, tmp_path)


@each(
    node("MatMulInteger", Fed(steps(U8, 2, 3, 300)), seven_bits(300, 8), pinned(U8(7)), steps(I8, 8) // 4),
    node("MatMulInteger", Fed(steps(I8, 3, 70)), steps(I8, 70, 8)),
    node("MatMulInteger", Fed(steps(U8, 3, 2000) | 129), steps(U8, 2000, 8) | 129),
    node("MatMulInteger", Fed(steps(U8, 3, 900) | 129), Fed(steps(U8, 900, 8) | 129, free=(1,)), U8(2), U8(1)),
    node("MatMulInteger", Fed(steps(U8, 3, 900) | 129), Fed(steps(U8, 900, 8) | 129), accelerated=False),
    node(
        "ConvInteger",
        Fed(steps(U8, 2, 4, 6, 5)),
        steps(U8, 6, 2, 3, 3),
        pinned(U8(99)),
        U8(130),
        group=2,
        pads=[1, 1, 1, 1],
    ),
    node("ConvInteger", Fed(steps(U8, 1, 300, 9) | 129), steps(U8, 4, 300, 3) | 129, strides=[2]),
    node("ConvInteger", Fed(steps(U8, 1, 600, 4) | 129), steps(U8, 2, 300, 3) | 129, group=2, accelerated=False),
)
def test_integer_layers_are_exact(case, tmp_path):
    case.tolerance = 0
    check(case, tmp_path)


@each(
    node(
        "QLinearConv",
        *quantized(2, 4, 7, 6, dtype=I8, zero_point=-5),
        *per_channel(6, 2, 3, 3),
        *qparams(0.06, 3, I8),
        steps(np.int16, 6).astype(np.int32),
        group=2,
        pads=[1, 1, 1, 1],
    ),
    node(
        "QLinearConv",
        *quantized(2, 4, 9),
        *per_channel(1100, 4, 3),
        *qparams(0.06, 99),
        steps(np.int16, 1100).astype(np.int32),
        strides=[2],
    ),
    node(
        "QLinearConv",
        *quantized(1, 4, 5, 5),
        steps(U8, 8, 4, 2, 2),
        *qparams(0.01, 133),
        *qparams(0.06, 99),
        auto_pad="SAME_UPPER",
    ),
    node("QLinearConv", *quantized(1, 2, 4, 4, 4), *per_channel(3, 2, 2, 2, 2), *qparams(0.06, 99)),
    node("QLinearMatMul", *quantized(2, 5, 20), *per_channel(20, 60, axis=1), *qparams(0.06, 99)),
    node("QLinearMatMul", *quantized(2, 5, 20), *quantized(2, 20, 6), *qparams(0.2, 99)),
    microsoft(
        "QGemm",
        *quantized(5, 20),
        *per_channel(30, 20),
        steps(np.int16, 30).astype(np.int32),
        *qparams(0.06, 99),
        transB=1,
    ),
    microsoft(
        "QGemm",
        *quantized(20, 5),
        *quantized(20, 6),
        steps(np.int16, 5, 1).astype(np.int32),
        *qparams(0.1, 99),
        transA=1,
        alpha=0.5,
    ),
    microsoft("QLinearAdd", *quantized(4, 30), *quantized(30, scale=0.01), *qparams(0.02, 99)),
    microsoft("QLinearMul", *quantized(4, 30), steps(U8, 4, 1), *qparams(0.01, 3), *qparams(0.02, 99)),
    microsoft("QLinearSigmoid", *quantized(90), *qparams(1 / 256, 0)),
    microsoft("QLinearLeakyRelu", *quantized(90, dtype=I8, zero_point=5), *qparams(0.01, -70, I8), alpha=0.2),
    microsoft(
        "QLinearAveragePool",
        *quantized(2, 3, 7, 6),
        *qparams(0.01, 99),
        kernel_shape=[3, 2],
        pads=[1, 0, 1, 1],
        count_include_pad=1,
    ),
    microsoft(
        "QLinearAveragePool",
        *quantized(2, 7, 6, 3),
        *qparams(0.01, 99),
        kernel_shape=[2, 2],
        strides=[2, 2],
        ceil_mode=1,
        channels_last=1,
    ),
    microsoft("QLinearGlobalAveragePool", *quantized(2, 20, 3, 2), *qparams(0.008, 99)),
    microsoft("QLinearGlobalAveragePool", *quantized(2, 3, 2, 20), *qparams(0.008, 99), channels_last=1),
    microsoft(
        "QLinearConcat", *qparams(0.02, 120), *quantized(2, 30), *quantized(2, 9, scale=0.013, zero_point=7), axis=-1
    ),
    microsoft("QLinearWhere", Fed(noise(4, 9) > 0), *quantized(4, 9), *quantized(9, scale=0.013), *qparams(0.015, 99)),
)
def test_quantized_layers(case, tmp_path):
    case.tolerance = ONE_STEP
    check(case, tmp_path)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax(opset, tmp_path):
    case = microsoft(
        "QLinearSoftmax", *quantized(9, 3, 2, scale=0.05), *qparams(1 / 256, 0), axis=1, tolerance=ONE_STEP
    )
    case.nodes[0].attribute.add(name="opset", i=opset, type="INT")
    check(case, tmp_path)


def packed_matmul(bits, zero_points=None, inputs=80, bias=None, **settings):
    blocks = -(-inputs // 32)
    scales = noise(6, blocks) * (np.arange(6) != 2)[:, None]
    operands = Fed(noise(2, 3, inputs)), steps(U8, 6, blocks, 4 * bits), scales, zero_points, None, bias
    return microsoft("MatMulNBits", *operands, K=inputs, N=6, bits=bits, block_size=32, **settings)


def packed_gather(data, scales, zero_points=None, **settings):
    return microsoft(
        "GatherBlockQuantized", data, Fed(ints([0, -1, 3], [2, 99, 2])), scales, zero_points, block_size=16, **settings
    )


@each(
    microsoft("QGemm", *quantized(5, 20), *per_channel(20, 30, axis=1)),
    microsoft("DynamicQuantizeMatMul", Fed(noise(2, 3, 40)), *per_channel(40, 50, axis=1), noise(50)),
    microsoft("DynamicQuantizeMatMul", Fed(noise(3, 40)), steps(U8, 40, 5), *qparams(0.01, 99)),
    microsoft(
        "MatMulIntegerToFloat",
        Fed(steps(U8, 2, 3, 40)),
        seven_bits(40, 5),
        pinned(np.float32(0.1)),
        uniform(1, 2, 5),
        pinned(U8(9)),
        None,
        noise(5),
    ),
    microsoft(
        "MatMulIntegerToFloat",
        Fed(steps(U8, 3, 40)),
        steps(U8, 40, 5),
        uniform(1, 2, 5),
        pinned(np.float32(0.1)),
        U8(3),
        U8(99),
    ),
    packed_matmul(4, inputs=64, bias=noise(6), accuracy_level=1),
    packed_matmul(4, steps(U8, 12)),
    packed_matmul(4, uniform(0, 15, 6, 3)),
    packed_matmul(8, steps(U8, 6, 3)),
    packed_matmul(2, inputs=64),
    packed_gather(nibbles(ml_dtypes.int4, 5, 40), noise(5, 3)),
    packed_gather(nibbles(ml_dtypes.uint4, 5, 32), noise(5, 2)),
    packed_gather(nibbles(ml_dtypes.uint4, 20, 6), noise(2, 6), nibbles(ml_dtypes.uint4, 2, 6), quantize_axis=0),
    packed_gather(nibbles(ml_dtypes.int4, 20, 6), noise(2, 6), quantize_axis=0, gather_axis=1),
    packed_gather(steps(U8, 5, 24), noise(5, 3), steps(U8, 5, 2)),
    packed_gather(steps(U8, 5, 32), noise(5, 2), bits=8),
)
def test_quantized_weights(case, tmp_path):
    check(case, tmp_path)


def packed_blocks(name, elements, size):
    data = steps(U8, 4, size)
    # Bit 6 is an exponent's highest wherever a scale may lie, and the scales must stay finite.
    for columns in (slice(0, 4), slice(-4, None)):
        data[:, columns] &= 0xBF
    return node(
        "DequantizePacked", Fed(data.ravel()), format=f"gguf:{name}", shape=[2, 2 * elements], opset=29, tolerance=0
    )


@each(
    *(
        packed_blocks(name, 32, size)
        for name, size in {
            "q4_0": 18,
            "q4_1": 20,
            "q5_0": 22,
            "q5_1": 24,
            "q8_0": 34,
            "q8_1": 36,
            "iq4_nl": 18,
            "mxfp4": 17,
        }.items()
    ),
    *(
        packed_blocks(name, 256, size)
        for name, size in {
            "q2_k": 84,
            "q3_k": 110,
            "q4_k": 144,
            "q5_k": 176,
            "q6_k": 210,
            "q8_k": 292,
            "tq2_0": 66,
            "iq4_xs": 136,
        }.items()
    ),
    packed_blocks("q1_0", 128, 18),
    packed_blocks("q2_0", 64, 18),
)
def test_packed_blocks(case, tmp_path):
    check(case, tmp_path, ReferenceEvaluator(case.model()).run(None, case.inputs))


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        (packed_blocks("iq2_xxs", 256, 66), "gguf:iq2_xxs"),
        (packed_matmul(4, weight_prepacked=1), "packed for a GPU"),
        (packed_matmul(3), "3 bits"),
        (packed_matmul(4, Fed(steps(U8, 12))), "input 3 known only at run time"),
    ],
    ids=str,
)
def test_refusals(case, feature, tmp_path):
    with pytest.raises(UnsupportedError, match=feature):
        case.load(tmp_path)


def test_full_range_weights_do_not_saturate(tmp_path):
    x, weights = np.full((2, 64), 255, U8), np.full((64, 3), -128, I8)
    check(node("MatMulInteger", Fed(x), weights, tolerance=0), tmp_path, [np.full((2, 3), -128 * 255 * 64, np.int32)])
