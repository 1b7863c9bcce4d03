"""The operators that quantise and dequantise."""

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.quantization import QuantParams
from inferd.formats.onnx.table import Results, operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

_UINT8_MAX = 255.0


def _read_params(node: OnnxNode) -> QuantParams:
    axis = node.integer("axis", 1)
    if node.input(0).rank == 1 and axis == 1:  # the default names no axis of a list
        axis = 0
    return QuantParams(node.builder, node.input(1), node.optional(2), axis, node.integer("block_size", 0))


def _type_in(node: OnnxNode, name: str, default: ElementType) -> ElementType:
    return element_type(code) if (code := node.integer(name, 0)) else default


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(node: OnnxNode) -> Tensor:
    node.integer("saturate", 1)  # it concerns only 8-bit floats, which are refused as types
    params = _read_params(node)
    dtype = _type_in(node, "output_dtype", params.zero_point.dtype if params.zero_point else ElementType.UINT8)
    precision = _type_in(node, "precision", params.scale.dtype)
    require(precision.is_float, f"it cannot divide in {precision}")
    return params.quantize(node.input(0), dtype, precision)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(node: OnnxNode) -> Tensor:
    params = _read_params(node)
    return node.builder.convert(params.dequantize(node.input(0)), _type_in(node, "output_dtype", params.scale.dtype))


def _saturated(x: Expr) -> Expr:
    return x.apply(UnaryFunction.ROUND).add(ops.Clamp((0.0, _UINT8_MAX)))


def _calibrate(x: Expr) -> tuple[Expr, Expr]:
    axes = range(x.tensor.rank)
    low = x.reduce(Reduction.MIN, axes).minimum(0)
    high = x.reduce(Reduction.MAX, axes).maximum(0)
    span = high - low
    # The second term makes the scale of all zeros 1, with no comparison, which not every driver has.
    scale = span / _UINT8_MAX + (1 - span.apply(UnaryFunction.CEIL).minimum(1))
    return scale, _saturated(-low / scale)


def dynamic_quantize(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns the quantised values, scale and zero point of `DynamicQuantizeLinear`, but all in the input's type."""
    scale, zero_point = _calibrate(x)
    return ((x / scale).apply(UnaryFunction.ROUND) + zero_point).add(ops.Clamp((0.0, _UINT8_MAX))), scale, zero_point


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: OnnxNode) -> Results:
    """The integers end in a rounding and a clamp, by which a pass knows that their conversion loses nothing."""
    x = node.expr(0)
    require(x.tensor.dtype is ElementType.FLOAT32, "it takes float32")
    scale, zero_point = _calibrate(x)
    quantized = _saturated((x / scale).apply(UnaryFunction.ROUND) + zero_point)
    return quantized.to(ElementType.UINT8), scale, zero_point.to(ElementType.UINT8)
