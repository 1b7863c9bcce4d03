"""MediaPipe's custom layers. Their options are the bytes of LiteRT's C structs."""

from collections.abc import Sequence

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve, positions_of_maxima
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.node import TfliteNode, activation_bounds
from inferd.formats.tflite.operators.convolutions import transposed
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def _geometry(node: TfliteNode) -> Geometry:
    padding, stride_w, stride_h = node.operator.custom_options.fields(3)
    fit = item((ops.Fit.SAME, ops.Fit.FLOOR), padding - 1, "padding")
    geometry = Geometry((stride_h, stride_w), (1, 1), (0, 0), (0, 0), fit)
    geometry.check(node.input(0))
    return geometry


def _kernel(node: TfliteNode) -> ops.Pair:
    *_, width, height = node.operator.custom_options.fields(5)
    return height, width


@operator("Convolution2DTransposeBias (custom)")
def _transpose_conv_bias(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    weights = node.input(1)
    geometry = _geometry(node)
    require(weights.rank == 4 and weights.is_fixed, "the weights must have a fixed shape of rank 4")
    full_sizes = []
    sizes = []
    for axis, stride in enumerate(geometry.strides, 1):
        last = Expr(builder, builder.size(x, axis)) - 1
        length = weights.fixed_shape[axis]
        full_sizes.append(last * stride + length)
        # Unlike in TRANSPOSE_CONV, this is the padding that a forward convolution would give the input.
        cropped = (length - 1 - last % stride).maximum(0) * int(geometry.fit is ops.Fit.SAME)
        sizes.append((full_sizes[-1] - cropped).size)

    def make_layer(cropping: Geometry, extra: Sequence[int]) -> Tensor:
        return convolve(builder, x, weights, node.input(2), cropping, output_padding=extra)

    return transposed(builder, geometry, full_sizes, sizes, make_layer)


@operator("MaxPoolingWithArgmax2D (custom)")
def _max_pool_with_argmax(node: TfliteNode) -> tuple[Expr, Expr]:
    """The second output is the row-major position in the window, plus 0.1, as a real number."""
    builder = node.builder
    x = node.input(0)
    geometry = _geometry(node)
    kernel = _kernel(node)
    pooled = node.expr(0).add(ops.MaxPool(kernel, geometry.window))
    positions = Expr(builder, positions_of_maxima(builder, x, pooled.tensor, kernel, geometry))
    width = builder.size(x, 2)

    def in_window(axis: int, at: Expr) -> Expr:
        before, _ = geometry.padding(builder, axis, builder.size(x, axis + 1), kernel[axis])
        return at + before - iota(builder, builder.size(pooled.tensor, axis + 1), axis + 1, 4) * geometry.strides[axis]

    index = in_window(0, positions // width) * kernel[1] + in_window(1, positions % width)
    bounds = activation_bounds(node.operator.custom_options.fields(6)[5])
    return pooled if bounds == ops.UNBOUNDED else pooled.add(ops.Clamp(bounds)), index.to(ElementType.FLOAT32) + 0.1


@operator("MaxUnpooling2D (custom)")
def _max_unpool(node: TfliteNode) -> Expr:
    builder = node.builder
    height, width = _kernel(node)
    if tuple(_geometry(node).strides) != (height, width):
        raise UnsupportedError("strides that differ from the window")
    batch, rows, columns, channels = sizes = builder.sizes(node.input(0))
    places = (iota(builder, height, 2, 6) * width + iota(builder, width, 4, 6)).to(ElementType.FLOAT32)
    chosen = node.expr(1).reshape(sizes).apply(ops.UnaryFunction.TRUNC).unsqueeze(2, 4)
    spread = node.expr(0).unsqueeze(2, 4).where(chosen.equal(places), 0)
    return spread.reshape([batch, builder.product([rows, height]), builder.product([columns, width]), channels])
