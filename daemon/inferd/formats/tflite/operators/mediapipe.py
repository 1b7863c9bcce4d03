"""MediaPipe's custom layers. Their options are the bytes of LiteRT's C structs."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve, positions_of_maxima
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.call import Call, activation_bounds
from inferd.formats.tflite.operators.convolutions import transposed
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def _geometry(call: Call) -> Geometry:
    padding, stride_w, stride_h = call.operator.custom_options.fields(3)
    fit = item((ops.Fit.SAME, ops.Fit.FLOOR), padding - 1, "padding")
    geometry = Geometry((stride_h, stride_w), (1, 1), (0, 0), (0, 0), fit)
    geometry.check(call.input(0))
    return geometry


def _kernel(call: Call) -> ops.Pair:
    *_, width, height = call.operator.custom_options.fields(5)
    return height, width


@operator("Convolution2DTransposeBias (custom)")
def _transpose_conv_bias(call: Call) -> Tensor:
    builder = call.builder
    x = call.input(0)
    weights = call.input(1)
    geometry = _geometry(call)
    require(weights.rank == 4 and weights.is_fixed, "the weights must have a fixed shape of rank 4")
    spreads = []
    sizes = []
    for axis, stride in enumerate(geometry.strides, 1):
        last = Expr(builder, builder.size(x, axis)) - 1
        length = weights.fixed_shape[axis]
        spreads.append(last * stride + length)
        # Unlike in TRANSPOSE_CONV, this is the padding that a forward convolution would give the input.
        cropped = (length - 1 - last % stride).maximum(0) * int(geometry.fit is ops.Fit.SAME)
        sizes.append((spreads[-1] - cropped).size)

    def spread_out(cropping: Geometry, extra: Sequence[int]) -> Tensor:
        return convolve(builder, x, weights, call.input(2), cropping, output_padding=extra)

    return transposed(builder, geometry, spreads, sizes, spread_out)


@operator("MaxPoolingWithArgmax2D (custom)")
def _max_pool_with_argmax(call: Call) -> tuple[Expr, Expr]:
    """The second output is the row-major position in the window, plus 0.1, as a real number."""
    builder = call.builder
    x = call.input(0)
    geometry = _geometry(call)
    kernel = _kernel(call)
    pooled = call.expr(0).add(ops.MaxPool(kernel, geometry.window))
    positions = Expr(builder, positions_of_maxima(builder, x, pooled.tensor, kernel, geometry))
    width = builder.size(x, 2)

    def in_window(axis: int, at: Expr) -> Expr:
        before, _ = geometry.padding(builder, axis, builder.size(x, axis + 1), kernel[axis])
        return at + before - iota(builder, builder.size(pooled.tensor, axis + 1), axis + 1, 4) * geometry.strides[axis]

    index = in_window(0, positions // width) * kernel[1] + in_window(1, positions % width)
    bounds = activation_bounds(call.operator.custom_options.fields(6)[5])
    return pooled if bounds == ops.UNBOUNDED else pooled.add(ops.Clamp(bounds)), index.to(ElementType.FLOAT32) + 0.1


@operator("MaxUnpooling2D (custom)")
def _max_unpool(call: Call) -> Expr:
    builder = call.builder
    height, width = _kernel(call)
    if tuple(_geometry(call).strides) != (height, width):
        raise UnsupportedError("strides that differ from the window")
    batch, rows, columns, channels = sizes = builder.sizes(call.input(0))
    places = (iota(builder, height, 2, 6) * width + iota(builder, width, 4, 6)).to(ElementType.FLOAT32)
    chosen = call.expr(1).reshape(sizes).apply(ops.UnaryFunction.TRUNC).unsqueeze(2, 4)
    spread = call.expr(0).unsqueeze(2, 4).where(chosen.equal(places), 0)
    return spread.reshape([batch, builder.product([rows, height]), builder.product([columns, width]), channels])
