"""The operators of `com.microsoft` that ONNX Runtime's quantiser writes."""

from functools import partial

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.pools import average_channels_last
from inferd.formats.onnx.operators.products import matrix_product, scaled, swapped
from inferd.formats.onnx.operators.quantizing import dynamic_quantize
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import positive_axis, require


def _real(node: OnnxNode, position: int) -> Expr:
    """Dequantises the input at that position. Its scale and its zero point are the next two inputs."""
    return Expr(node.builder, QuantParams.from_inputs(node, position + 1).dequantize(node.input(position)))


def _stored(node: OnnxNode, result: Expr, position: int) -> Tensor:
    """Quantises a result to the first input's type, with the scale and the zero point at that position."""
    return QuantParams.from_inputs(node, position).quantize_result(result.tensor, node.input(0).dtype)


def _binary(function: BinaryFunction, node: OnnxNode) -> Tensor:
    return _stored(node, _real(node, 0).combine(function, _real(node, 3)), 6)


operator("com.microsoft.QLinearAdd")(partial(_binary, BinaryFunction.ADD))
operator("com.microsoft.QLinearMul")(partial(_binary, BinaryFunction.MULTIPLY))


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(node: OnnxNode) -> Tensor:
    return _stored(node, _real(node, 0).apply(UnaryFunction.SIGMOID), 3)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(node: OnnxNode) -> Tensor:
    return _stored(node, _real(node, 0).add(ops.Unary(UnaryFunction.LEAKY_RELU, node.real("alpha", 0.01))), 3)


@operator("com.microsoft.QLinearSoftmax")
def softmax(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = _real(node, 0)
    axis = positive_axis(node.integer("axis", -1), x.tensor.rank)
    sizes = builder.sizes(x.tensor)
    if node.integer("opset") < 13 and axis < len(sizes) - 1:  # over all axes from that one on
        rows = x.reshape([*sizes[:axis], builder.product(sizes[axis:])])
        return _stored(node, rows.add(ops.Softmax(axis)).reshape(sizes), 3)
    return _stored(node, x.add(ops.Softmax(axis)), 3)


@operator("com.microsoft.QLinearAveragePool")
def average_pool(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = _real(node, 0).tensor
    if node.flag("channels_last"):
        return _stored(node, Expr(builder, average_channels_last(node, x)), 3)
    pooled = to_channels_first(builder, average_channels_last(node, to_channels_last(builder, x)))
    return _stored(node, Expr(builder, pooled), 3)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(node: OnnxNode) -> Tensor:
    x = _real(node, 0)
    shift = node.flag("channels_last")
    return _stored(node, x.reduce(ops.Reduction.MEAN, range(2 - shift, x.tensor.rank - shift), keep_dims=True), 3)


def _requantized(node: OnnxNode, position: int, target: int) -> Tensor:
    return QuantParams.from_inputs(node, target).quantize(_real(node, position).tensor, node.input(position).dtype)


@operator("com.microsoft.QLinearConcat")
def concat(node: OnnxNode) -> Tensor:
    builder = node.builder
    params = QuantParams.from_inputs(node, 0)
    count = len(node.inputs())
    require(count > 2 and count % 3 == 2, "each part needs a scale and a zero point")
    parts = [_requantized(node, position, 0) for position in range(2, count, 3)]
    op = ops.Concat(positive_axis(node.integer("axis"), parts[0].rank))
    return params.quantize(builder.add(op, *map(params.dequantize, parts)), parts[0].dtype)


@operator("com.microsoft.QLinearWhere")
def where(node: OnnxNode) -> Tensor:
    return node.builder.add(ops.Where(), node.input(0), _requantized(node, 1, 7), _requantized(node, 4, 7))


@operator("com.microsoft.QGemm")
def gemm(node: OnnxNode) -> Tensor:
    builder = node.builder
    inputs = QuantParams.from_inputs(node, 1)
    columns = QuantParams.from_inputs(node, 4, axis=0)
    require(node.input(0).rank == node.input(3).rank == 2, "it takes matrices")
    x = Expr(builder, swapped(builder, inputs.dequantize(node.input(0)), node.integer("transA", 0)))
    weights = columns.dequantize(swapped(builder, node.input(3), not node.integer("transB", 0)))
    if bias := node.optional(6):
        shape = [*builder.sizes(bias)[:-1], builder.size(weights, 0)]
        bias = inputs.for_bias(columns).dequantize(builder.broadcast(bias, shape))
    if weights.is_constant and (not bias or bias.rank == 1):
        result = x.add(ops.FullyConnected(), weights, *filter(None, [bias]))
    else:
        result = x.add(ops.Matmul(), swapped(builder, weights, True))
        result = result + bias if bias else result
    result = scaled(result, node.real("alpha", 1.0))
    return (
        QuantParams.from_inputs(node, 7).quantize_result(result.tensor, node.input(8).dtype)
        if node.optional(7)
        else result.tensor
    )


def dequantized_product(
    node: OnnxNode, centred: Tensor, scale: Tensor, weights: QuantParams, bias: Tensor | None
) -> Expr:
    """Multiplies integers less their zero point by the node's second input. The scale comes last, since it may vary."""
    result = Expr(node.builder, matrix_product(node.builder, centred, weights.dequantize(node.input(1))))
    result *= Expr(node.builder, scale).to(result.tensor.dtype)
    return (result + Expr(node.builder, bias).to(result.tensor.dtype) if bias else result).to(weights.scale.dtype)


@operator("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(node: OnnxNode) -> Expr:
    centred = QuantParams.from_zero_point(node, 4).dequantize_to_float(node.input(0))
    weights = QuantParams(node.builder, node.input(3), node.optional(5), axis=-1, broadcasts=True)
    return dequantized_product(node, centred, node.input(2), weights, node.optional(6))


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_matmul(node: OnnxNode) -> Expr:
    """It also stands for a layer that `dynamic_layers` has fused, whose scale may be anything that broadcasts."""
    builder = node.builder
    x = node.expr(0)
    stored = node.input(1)
    scale = node.input(2)
    bias = node.optional(4)
    require(stored.dtype in (ElementType.INT8, ElementType.UINT8), f"{stored} must be 8-bit integers")
    weights = _layer_weights(QuantParams.from_inputs(node, 2, axis=-1), stored)
    if weights and x.tensor.dtype is scale.dtype is ElementType.FLOAT32:
        op = ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.TENSOR)
        if bias and bias.shape == weights.shape[:1]:
            return x.add(op, weights, bias)
        result = x.add(op, weights)
    else:
        quantized, input_scale, zero_point = dynamic_quantize(x)
        centred = QuantParams.from_zero_point(node, 3, axis=-1, broadcasts=True).dequantize(stored)
        result = Expr(builder, matrix_product(builder, (quantized - zero_point).tensor, centred)) * (
            input_scale * scale
        )
    return result + bias if bias else result


def _layer_weights(params: QuantParams, stored: Tensor) -> Tensor | None:
    """Returns a quantised constant with a row for each output, if the matrix and its parameters make one."""
    if not (stored.is_constant and stored.rank == 2 and stored.value.size):
        return None
    if any(part.shape not in ((), (1,), stored.shape[1:]) for part in (params.scale, params.zero_point) if part):
        return None
    weights = params.dequantize(stored)
    return params.builder.transpose(weights, (1, 0)) if weights.quantization else None
