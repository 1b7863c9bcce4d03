"""An int32 accumulator never wraps: not for a bias near its limit, nor for a layer that is very deep."""

import numpy as np
import pytest
from onnx import helper

from inferd.graph import ElementType, Encoding, Quantization, Tensor, ops
from inferd.registry import REFERENCE
from support.driver_cases import DRIVERS
from support.graphs import build, quantized, real, run
from support.models import assert_close, load, onnx_model
from support.onnx_graphs import EACH_DRIVER, noise, onnx_runtime, saved, whole

BIASES = np.int32([2**31 - 1, -(2**31), 2**31 - 3000, 3000 - 2**31])
#: The operator, its attributes, the shapes of input and weights, and the weights' axis of output channels.
LAYERS = {
    "convolution": ("Conv", {}, (1, 8, 5, 5), (4, 8, 3, 3), 0),
    "depthwise": ("Conv", {"group": 4}, (1, 4, 5, 5), (4, 1, 3, 3), 0),
    "transposed": ("ConvTranspose", {}, (1, 8, 5, 5), (8, 4, 2, 2), 1),
    "gemm": ("Gemm", {"transB": 1}, (9, 8), (4, 8), 0),
    "bias after a product": ("MatMul", {}, (9, 8), (8, 4), 1),
}


def qdq_layer(name, dtype, per_channel):
    """Its biases are about 21 and -21, which the output can hold."""
    kind, attributes, shape, weights_shape, axis = LAYERS[name]
    limits, scales = np.iinfo(dtype), np.full(4 if per_channel else (), 2e-7, np.float32)
    constants = {
        "x_scale": np.float32(0.05),
        "y_scale": np.float32(0.25),
        "zero": dtype(limits.min + 110),
        "w": whole(limits.min + 1, limits.max, *weights_shape, dtype=dtype),
        "w_scale": scales,
        "w_zero": np.full(scales.shape, 0 if dtype is np.int8 else 121, dtype),
        "b": BIASES,
        "b_scale": scales * np.float32(0.05),
    }
    layer = [helper.make_node(kind, ["xr", "wr", "br"], ["sums"], **attributes)]
    if kind == "MatMul":
        layer = [helper.make_node(kind, ["xr", "wr"], ["p"]), helper.make_node("Add", ["p", "br"], ["sums"])]
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x_scale", "zero"], ["xq"]),
        helper.make_node("DequantizeLinear", ["xq", "x_scale", "zero"], ["xr"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale", "w_zero"], ["wr"], axis=axis),
        helper.make_node("DequantizeLinear", ["b", "b_scale"], ["br"], axis=0),
        *layer,
        helper.make_node("QuantizeLinear", ["sums", "y_scale", "zero"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": list(shape)}, ["y"], constants)
    model.ir_version = 10
    return model, [3 * noise(*shape)]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", LAYERS)
def test_a_bias_near_its_limit(name, dtype, per_channel, tmp_path):
    model, inputs = qdq_layer(name, dtype, per_channel)
    (want,) = onnx_runtime(model)(inputs)
    assert np.ptp(want.astype(int)) > 160
    for drivers in EACH_DRIVER:
        (got,) = load(saved(tmp_path, model), drivers=drivers).run("forward", inputs)
        np.testing.assert_allclose(got.astype(int), want, rtol=0, atol=1)


@pytest.mark.parametrize("driver", [*DRIVERS, REFERENCE])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_layer_whose_products_alone_pass_the_limit(is_dynamic, driver):
    depth = 70_000
    weights = Tensor.constant(np.full((2, depth), 127, np.int8), Quantization.of(1 / 127))
    if is_dynamic:
        x, value, encoding = real(1, depth), np.ones((1, depth), np.float32), None
    else:
        x, value = quantized(1, depth, scale=1 / 255, zero_point=-128), np.full((1, depth), 127, np.int8)
        encoding = Encoding(ElementType.INT8, Quantization.of(1000))
    op = ops.FullyConnected(quantize_input=is_dynamic)
    graph = build(lambda builder, x: builder.add(op, x, weights, encoding=encoding), x)
    want = np.float32([[depth] * 2]) if is_dynamic else np.int8([[70, 70]])
    assert_close(run(graph, [value], driver), [want], 1e-4)
