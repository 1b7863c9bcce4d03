"""The operators of `com.microsoft` that ONNX Runtime's quantiser writes."""

from functools import partial

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import to_channels_first, to_channels_last
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import Grid
from inferd.formats.onnx.operators.pools import average_channels_last
from inferd.formats.onnx.operators.products import matrix_product, scaled, swapped
from inferd.formats.onnx.operators.quantizing import dynamic_steps
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import BinaryFunction, UnaryFunction
from inferd.graph.shapes import positive_axis, require


def _real(call: Call, position: int) -> Expr:
    """Dequantises the input at that position. Its scale and its zero point are the next two inputs."""
    return Expr(call.builder, Grid.at(call, position + 1).read(call.input(position)))


def _stored(call: Call, result: Expr, position: int) -> Tensor:
    """Quantises a result to the first input's type, with the scale and the zero point at that position."""
    return Grid.at(call, position).store_result(result.tensor, call.input(0).dtype)


def _binary(function: BinaryFunction, call: Call) -> Tensor:
    return _stored(call, _real(call, 0).combine(function, _real(call, 3)), 6)


operator("com.microsoft.QLinearAdd")(partial(_binary, BinaryFunction.ADD))
operator("com.microsoft.QLinearMul")(partial(_binary, BinaryFunction.MULTIPLY))


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(call: Call) -> Tensor:
    return _stored(call, _real(call, 0).apply(UnaryFunction.SIGMOID), 3)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(call: Call) -> Tensor:
    return _stored(call, _real(call, 0).add(ops.Unary(UnaryFunction.LEAKY_RELU, call.real("alpha", 0.01))), 3)


@operator("com.microsoft.QLinearSoftmax")
def softmax(call: Call) -> Tensor:
    builder = call.builder
    x = _real(call, 0)
    axis = positive_axis(call.integer("axis", -1), x.tensor.rank)
    sizes = builder.sizes(x.tensor)
    if call.integer("opset") < 13 and axis < len(sizes) - 1:  # over all axes from that one on
        rows = x.reshape([*sizes[:axis], builder.product(sizes[axis:])])
        return _stored(call, rows.add(ops.Softmax(axis)).reshape(sizes), 3)
    return _stored(call, x.add(ops.Softmax(axis)), 3)


@operator("com.microsoft.QLinearAveragePool")
def average_pool(call: Call) -> Tensor:
    builder = call.builder
    x = _real(call, 0).tensor
    if call.flag("channels_last"):
        return _stored(call, Expr(builder, average_channels_last(call, x)), 3)
    pooled = to_channels_first(builder, average_channels_last(call, to_channels_last(builder, x)))
    return _stored(call, Expr(builder, pooled), 3)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(call: Call) -> Tensor:
    x = _real(call, 0)
    shift = call.flag("channels_last")
    return _stored(call, x.reduce(ops.Reduction.MEAN, range(2 - shift, x.tensor.rank - shift), keep_dims=True), 3)


def _requantized(call: Call, position: int, target: int) -> Tensor:
    return Grid.at(call, target).store(_real(call, position).tensor, call.input(position).dtype)


@operator("com.microsoft.QLinearConcat")
def concat(call: Call) -> Tensor:
    builder = call.builder
    grid = Grid.at(call, 0)
    count = len(call.inputs())
    require(count > 2 and count % 3 == 2, "each part needs a scale and a zero point")
    parts = [_requantized(call, position, 0) for position in range(2, count, 3)]
    op = ops.Concat(positive_axis(call.integer("axis"), parts[0].rank))
    return grid.store(builder.add(op, *map(grid.read, parts)), parts[0].dtype)


@operator("com.microsoft.QLinearWhere")
def where(call: Call) -> Tensor:
    return call.builder.add(ops.Where(), call.input(0), _requantized(call, 1, 7), _requantized(call, 4, 7))


@operator("com.microsoft.QGemm")
def gemm(call: Call) -> Tensor:
    builder = call.builder
    inputs = Grid.at(call, 1)
    columns = Grid.at(call, 4, axis=0)
    require(call.input(0).rank == call.input(3).rank == 2, "it takes matrices")
    x = Expr(builder, swapped(builder, inputs.read(call.input(0)), call.integer("transA", 0)))
    weights = columns.read(swapped(builder, call.input(3), not call.integer("transB", 0)))
    if bias := call.optional(6):
        shape = [*builder.sizes(bias)[:-1], builder.size(weights, 0)]
        bias = inputs.of_sums(columns).read(builder.broadcast(bias, shape))
    if weights.is_constant and (not bias or bias.rank == 1):
        result = x.add(ops.FullyConnected(), weights, *filter(None, [bias]))
    else:
        result = x.add(ops.Matmul(), swapped(builder, weights, True))
        result = result + bias if bias else result
    result = scaled(result, call.real("alpha", 1.0))
    return Grid.at(call, 7).store_result(result.tensor, call.input(8).dtype) if call.optional(7) else result.tensor


def dequantized_product(call: Call, centred: Tensor, scale: Tensor, weights: Grid, bias: Tensor | None) -> Expr:
    """Multiplies integers less their zero point by the node's second input. The scale comes last, since it may vary."""
    result = Expr(call.builder, matrix_product(call.builder, centred, weights.read(call.input(1))))
    result *= Expr(call.builder, scale).to(result.tensor.dtype)
    return (result + Expr(call.builder, bias).to(result.tensor.dtype) if bias else result).to(weights.scale.dtype)


@operator("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(call: Call) -> Expr:
    centred = Grid.of_integers(call, 4).read_as_float(call.input(0))
    weights = Grid(call.builder, call.input(3), call.optional(5), axis=-1, broadcasts=True)
    return dequantized_product(call, centred, call.input(2), weights, call.optional(6))


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_matmul(call: Call) -> Expr:
    """It also stands for a layer that `dynamic_layers` has fused, whose scale may be anything that broadcasts."""
    builder = call.builder
    x = call.expr(0)
    stored = call.input(1)
    scale = call.input(2)
    bias = call.optional(4)
    require(stored.dtype in (ElementType.INT8, ElementType.UINT8), f"{stored} must be 8-bit integers")
    weights = _layer_weights(Grid.at(call, 2, axis=-1), stored)
    if weights and x.tensor.dtype is scale.dtype is ElementType.FLOAT32:
        op = ops.FullyConnected(quantize_input=True, input_grid=ops.InputGrid.TENSOR)
        if bias and bias.shape == weights.shape[:1]:
            return x.add(op, weights, bias)
        result = x.add(op, weights)
    else:
        steps, input_scale, zero_point = dynamic_steps(x)
        centred = Grid.of_integers(call, 3, axis=-1, broadcasts=True).read(stored)
        result = Expr(builder, matrix_product(builder, (steps - zero_point).tensor, centred)) * (input_scale * scale)
    return result + bias if bias else result


def _layer_weights(grid: Grid, stored: Tensor) -> Tensor | None:
    """Returns a quantised constant with a row for each output, if the matrix and its parameters make one."""
    if not (stored.is_constant and stored.rank == 2 and stored.value.size):
        return None
    if any(part.shape not in ((), (1,), stored.shape[1:]) for part in (grid.scale, grid.zero_point) if part):
        return None
    weights = grid.read(stored)
    return grid.builder.transpose(weights, (1, 0)) if weights.quantization else None
