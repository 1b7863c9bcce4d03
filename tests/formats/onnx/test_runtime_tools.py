"""Small networks as ONNX Runtime's quantiser and optimiser write them, against what it then computes."""

from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
from onnx.helper import make_node
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from support.onnx_graphs import ints, onnx_runtime
from support.onnx_layers import Case, Fed, compare, noise, reals

#: Of the output's range. Steps that round the other way spread through the layers.
QUANTIZED = 0.02


def network(x, *layers):
    """Each layer is (output, operator, operands, attributes). An operand is a name, or the value of a constant."""
    nodes, operands = [], {"x": x}
    for output, kind, given, attributes in layers:
        names = [value if isinstance(value, str) else f"{output}_{at}" for at, value in enumerate(given)]
        operands |= {name: value for name, value in zip(names, given, strict=True) if not isinstance(value, str)}
        nodes.append(make_node(kind, names, [output], name=output, **attributes))
    return Case(nodes, operands, [layers[-1][0]], opset=17)


def weights(*shape, fan_in):
    return noise(*shape, scale=fan_in**-0.5)


VISION = network(
    Fed(noise(2, 3, 16, 16), free=(0,)),
    ("stem", "Conv", ["x", weights(16, 3, 3, 3, fan_in=27), noise(16)], {"pads": [1] * 4}),
    ("relu", "Relu", ["stem"], {}),
    ("pool", "MaxPool", ["relu"], {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ("depthwise", "Conv", ["pool", weights(16, 1, 3, 3, fan_in=9)], {"pads": [1] * 4, "group": 16}),
    ("gate", "Sigmoid", ["depthwise"], {}),
    ("swish", "Mul", ["depthwise", "gate"], {}),
    ("sum", "Add", ["swish", "pool"], {}),
    ("large", "Resize", ["sum", "", reals(1, 1, 2, 2)], {"mode": "nearest"}),
    ("joined", "Concat", ["large", "relu"], {"axis": 1}),
    ("mixed", "Conv", ["joined", weights(48, 32, 1, 1, fan_in=32), noise(48)], {}),
    ("leaky", "LeakyRelu", ["mixed"], {"alpha": 0.1}),
    ("smooth", "AveragePool", ["leaky"], {"kernel_shape": [2, 2]}),
    ("mean", "GlobalAveragePool", ["smooth"], {}),
    ("flat", "Flatten", ["mean"], {}),
    ("y", "Gemm", ["flat", weights(30, 48, fan_in=48), noise(30)], {"transB": 1}),
)
SPEECH = network(
    Fed(noise(1, 8, 20), free=(2,)),
    ("frames", "Conv", ["x", weights(24, 8, 3, fan_in=24), noise(24)], {"strides": [2]}),
    ("steps", "Transpose", ["frames"], {"perm": [2, 0, 1]}),
    ("memory", "LSTM", ["steps", weights(1, 128, 24, fan_in=24), weights(1, 128, 32, fan_in=32)], {"hidden_size": 32}),
    ("rows", "Squeeze", ["memory", ints(1)], {}),
    ("wide", "MatMul", ["rows", weights(32, 64, fan_in=32)], {}),
    ("biased", "Add", ["wide", noise(64, scale=0.1)], {}),
    ("gate", "Sigmoid", ["biased"], {}),
    ("swish", "Mul", ["biased", "gate"], {}),
    ("narrow", "MatMul", ["swish", weights(64, 32, fan_in=64)], {}),
    ("sum", "Add", ["narrow", "rows"], {}),
    ("y", "LayerNormalization", ["sum", noise(32), noise(32)], {}),
)


def saved(case, folder):
    model = case.model(with_free_dimensions=True)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_stem("optimized"))
    onnxruntime.InferenceSession(path, options)
    return path.with_stem("optimized")


def check_file(case, path, operators, tolerance):
    """Returns the plan on XNNPACK."""
    model = onnx.load(path)
    assert operators <= {node.op_type for node in model.graph.node}
    plan = compare(model, case.inputs, onnx_runtime(model)(case.inputs.values()), path.parent, tolerance)
    assert sum(step.macs for step in plan)
    return plan


@pytest.mark.parametrize(
    ("activations", "weight_type", "per_channel"),
    [
        (QuantType.QUInt8, QuantType.QInt8, True),
        (QuantType.QUInt8, QuantType.QUInt8, False),
        (QuantType.QInt8, QuantType.QInt8, True),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("form", "operators"),
    [
        (QuantFormat.QDQ, {"QuantizeLinear", "DequantizeLinear", "Conv"}),
        (QuantFormat.QOperator, {"QLinearConv", "QLinearAdd", "QLinearMul", "QLinearConcat", "QLinearAveragePool"}),
    ],
    ids=["qdq", "operators"],
)
def test_static_quantization(form, operators, activations, weight_type, per_channel, tmp_path):
    samples = iter([VISION.inputs])
    quantize_static(
        saved(VISION, tmp_path),
        path := tmp_path / "quantized.onnx",
        SimpleNamespace(get_next=lambda: next(samples, None)),
        form,
        per_channel=per_channel,
        reduce_range=weight_type is not activations,  # or ONNX Runtime's own sums may saturate
        activation_type=activations,
        weight_type=weight_type,
    )
    plan = check_file(VISION, path, operators, QUANTIZED)
    assert form is not QuantFormat.QDQ or [step.driver for step in plan] == ["xnnpack"]


@pytest.mark.parametrize("is_optimized", [False, True])
def test_dynamic_quantization(is_optimized, tmp_path):
    quantize_dynamic(saved(SPEECH, tmp_path), path := tmp_path / "quantized.onnx", reduce_range=True)
    operators = {"ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul" if is_optimized else "MatMulInteger"}
    plan = check_file(SPEECH, optimized(path) if is_optimized else path, operators, QUANTIZED)
    assert {step.driver for step in plan} == {"xnnpack"}


@pytest.mark.parametrize(
    ("case", "operators"), [(VISION, {"FusedConv", "QuickGelu"}), (SPEECH, {"QuickGelu"})], ids=["vision", "speech"]
)
def test_optimized(case, operators, tmp_path):
    check_file(case, optimized(saved(case, tmp_path)), operators, 1e-5)
