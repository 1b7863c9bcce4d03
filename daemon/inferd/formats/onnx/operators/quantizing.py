"""The operators that quantise and dequantise."""

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.grids import Grid
from inferd.formats.onnx.table import Results, operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

_LAST_STEP = 255.0


def _grid(call: Call) -> Grid:
    axis = call.integer("axis", 1)
    if call.input(0).rank == 1 and axis == 1:  # the default names no axis of a list
        axis = 0
    return Grid(call.builder, call.input(1), call.optional(2), axis, call.integer("block_size", 0))


def _type_in(call: Call, name: str, default: ElementType) -> ElementType:
    return element_type(code) if (code := call.integer(name, 0)) else default


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(call: Call) -> Tensor:
    call.integer("saturate", 1)  # it concerns only 8-bit floats, which are refused as types
    grid = _grid(call)
    dtype = _type_in(call, "output_dtype", grid.zero_point.dtype if grid.zero_point else ElementType.UINT8)
    precision = _type_in(call, "precision", grid.scale.dtype)
    require(precision.is_float, f"it cannot divide in {precision}")
    return grid.store(call.input(0), dtype, precision)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(call: Call) -> Tensor:
    grid = _grid(call)
    return call.builder.convert(grid.read(call.input(0)), _type_in(call, "output_dtype", grid.scale.dtype))


def _saturated(x: Expr) -> Expr:
    return x.apply(UnaryFunction.ROUND).add(ops.Clamp((0.0, _LAST_STEP)))


def _calibrate(x: Expr) -> tuple[Expr, Expr]:
    axes = range(x.tensor.rank)
    low = x.reduce(Reduction.MIN, axes).minimum(0)
    high = x.reduce(Reduction.MAX, axes).maximum(0)
    span = high - low
    # The second term makes the scale of all zeros 1, with no comparison, which not every driver has.
    scale = span / _LAST_STEP + (1 - span.apply(UnaryFunction.CEIL).minimum(1))
    return scale, _saturated(-low / scale)


def dynamic_steps(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns the quantised values, scale and zero point of `DynamicQuantizeLinear`, but all in the input's type."""
    scale, zero_point = _calibrate(x)
    return ((x / scale).apply(UnaryFunction.ROUND) + zero_point).add(ops.Clamp((0.0, _LAST_STEP))), scale, zero_point


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: Call) -> Results:
    """The integers end in a rounding and a clamp, by which a pass knows that their conversion loses nothing."""
    x = call.expr(0)
    require(x.tensor.dtype is ElementType.FLOAT32, "it takes float32")
    scale, zero_point = _calibrate(x)
    steps = _saturated((x / scale).apply(UnaryFunction.ROUND) + zero_point)
    return steps.to(ElementType.UINT8), scale, zero_point.to(ElementType.UINT8)
