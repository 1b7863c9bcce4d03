"""Convolutions and matrix products of quantised tensors, and of plain integers."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.convolutions import convolution
from inferd.formats.onnx.operators.products import matrix_product
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.builder import TO_THE_END
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

#: Float32 holds every integer up to this.
_MAX_EXACT_INTEGER = 2**24
#: No 8-bit integer is further than this from another, and so from its zero point.
_MAX_DIFFERENCE = 255
_MAX_PIECES = 64


@operator("QLinearConv")
def quantized_conv(node: OnnxNode) -> Tensor:
    inputs = QuantParams.from_inputs(node, 1)
    weights = QuantParams.from_inputs(node, 4, axis=0)
    bias = node.optional(8)
    real = convolution(
        node,
        inputs.dequantize(node.input(0)),
        weights.dequantize(node.input(3)),
        bias and inputs.for_bias(weights).dequantize(bias),
    )
    return QuantParams.from_inputs(node, 6).quantize_result(real, node.input(7).dtype)


@operator("QLinearMatMul")
def quantized_matmul(node: OnnxNode) -> Tensor:
    left = QuantParams.from_inputs(node, 1, axis=-2, broadcasts=True).dequantize(node.input(0))
    right = QuantParams.from_inputs(node, 4, axis=-1, broadcasts=True).dequantize(node.input(3))
    return QuantParams.from_inputs(node, 6).quantize_result(
        matrix_product(node.builder, left, right), node.input(7).dtype
    )


def _largest_sum(weights: Tensor, summed: tuple[int, ...]) -> float:
    """Returns a bound on any partial sum of products with 8-bit inputs less their zero point."""
    if not weights.is_constant:
        return _MAX_DIFFERENCE**2 * float(np.prod([weights.shape[axis] or np.inf for axis in summed]))
    # The inputs reach only so far up and down together, so weights of opposite signs do not add to each other's worst.
    values = weights.real_value()
    sums = (np.maximum(signed, 0).sum(summed, np.float64).max(initial=0) for signed in (values, -values))
    return _MAX_DIFFERENCE * float(max(sums))


def _pieces(builder: GraphBuilder, x: Tensor, axis: int, size: int, length: int) -> list[Tensor]:
    """Cuts `x` into pieces of that length, along an axis that has no scales of its own."""
    stops = {start: start + length if start + length < size else TO_THE_END for start in range(0, size, length)}
    if not x.is_constant:
        return [builder.slice(x, axis, *bounds) for bounds in stops.items()]
    return [Tensor.constant(part, x.quantization) for part in np.split(x.value, [*stops][1:], axis)]


def _exact_sums(
    builder: GraphBuilder,
    layer: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    weights: Tensor,
    summed: tuple[int, ...],
    split_axis: int | None,
) -> Expr:
    """Computes an integer layer exactly, as int32: in float32 if it can, in pieces if need be, and else in float64.

    `summed` are the axes of the weights that it sums over. It is split along the first, and the input's `split_axis`.
    """

    def whole(x: Tensor, weights: Tensor) -> Expr:
        # The rounding changes nothing, and shows a pass that the conversion loses nothing.
        return Expr(builder, layer(x, weights)).apply(UnaryFunction.ROUND).to(ElementType.INT32)

    if _largest_sum(weights, summed) <= _MAX_EXACT_INTEGER:
        return whole(x, weights)
    if split_axis is not None and (size := weights.shape[summed[0]]):
        for count in range(2, min(size, _MAX_PIECES) + 1):
            cut = partial(_pieces, builder, size=size, length=-(-size // count))
            parts = cut(weights, summed[0])
            if all(_largest_sum(part, summed) <= _MAX_EXACT_INTEGER for part in parts):
                return reduce(Expr.__add__, map(whole, cut(x, split_axis), parts))
    wide = layer(builder.convert(x, ElementType.FLOAT64), builder.convert(weights, ElementType.FLOAT64))
    return Expr(builder, wide).to(ElementType.INT64).to(ElementType.INT32)


def _centred(node: OnnxNode, input_axis: int | None, weights_axis: int, broadcasts: bool) -> tuple[Tensor, Tensor]:
    """Returns the input and the weights, each less its zero point."""
    x = node.input(0)
    weights = node.input(1)
    for operand in (x, weights):
        require(operand.dtype in (ElementType.INT8, ElementType.UINT8), f"{operand} must be 8-bit integers")
    params = QuantParams.from_zero_point(node, 3, weights_axis, broadcasts)
    centred = params.dequantize(weights) if weights.is_constant else params.dequantize_to_float(weights)
    return QuantParams.from_zero_point(node, 2, input_axis, broadcasts).dequantize_to_float(x), centred


@operator("MatMulInteger")
def integer_matmul(node: OnnxNode) -> Expr:
    x, weights = _centred(node, -2, -1, broadcasts=True)
    require(x.rank and weights.rank, "it takes no scalars")
    return _exact_sums(node.builder, partial(matrix_product, node.builder), x, weights, (max(weights.rank - 2, 0),), -1)


@operator("ConvInteger")
def integer_conv(node: OnnxNode) -> Expr:
    x, weights = _centred(node, None, 0, broadcasts=False)
    require(x.rank == weights.rank > 2, f"{x} and {weights} are no image and its weights")
    split_axis = 1 if node.integer("group", 1) == 1 else None
    return _exact_sums(
        node.builder, partial(convolution, node, bias=None), x, weights, (*range(1, weights.rank),), split_axis
    )
