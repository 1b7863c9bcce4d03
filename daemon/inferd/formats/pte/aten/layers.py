"""Convolutions, matrix products, pools, resizing and normalisations."""

from inferd.formats.common import channels_first, make_window, spatial_pair, to_nhwc
from inferd.formats.composites import normalizing
from inferd.formats.composites.normalizing import batch_norm
from inferd.formats.pte.aten.arithmetic import add
from inferd.formats.pte.aten.table import Call, Int, Number, Result, operator, sizes
from inferd.formats.pte.memory import Absent
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction
from inferd.graph.shapes import positive_axis, require


def _pair(values: list[int], rank: int = 4, missing: int = 1) -> ops.Pair:
    """One value stands for all spatial axes."""
    return spatial_pair(values * (rank - 2) if len(values) == 1 else values, rank, missing)


@operator("convolution.out")
def convolution(
    call: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    builder = call.builder
    pads = _pair(padding, x.rank, 0)
    window = make_window(4, _pair(strides, x.rank), _pair(dilations, x.rank), pads, pads)
    op: ops.Operation = ops.Conv(window, groups)
    if transposed:
        op = ops.ConvTranspose(window, groups, _pair(output_padding, x.rank, 0))
        require(weights.rank == x.rank and groups > 0, "the weights do not fit the input")
        # From [input channels, output channels / groups, ...].
        _, per_group, *kernel = builder.sizes(weights)
        grouped = builder.reshape(weights, [groups, -1, per_group, *kernel])
        swapped = builder.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
        weights = builder.reshape(swapped, [builder.product([groups, per_group]), -1, *kernel])
    return channels_first(builder, op, x, to_nhwc(builder, weights), *filter(None, [bias]))


@operator("mm.out", "bmm.out")
def matmul(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return call.builder.add(ops.Matmul(), left, right)


@operator("addmm.out")
def add_matmul(call: Call, term: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    product = matmul(call, call.widen(left), call.widen(right))
    if alpha != 1:
        product = call.builder.binary(BinaryFunction.MULTIPLY, product, call.widen(alpha))
    return product if beta == 0 else add(call, product, term, beta)  # a factor of 0 ignores even NaN


def _pool_window(
    kernel: list[int], strides: list[int], pads: list[int], dilations: list[int], ceil: bool
) -> ops.Window:
    fit = ops.Fit.CEIL if ceil else ops.Fit.FLOOR
    return make_window(4, _pair(strides or kernel), _pair(dilations), _pair(pads), _pair(pads), fit)


def _on_images(call: Call, op: ops.Operation, x: Tensor) -> Tensor:
    """A pool also takes one image without a batch axis."""
    if x.rank == 3:
        return call.builder.squeeze(channels_first(call.builder, op, call.builder.unsqueeze(x, [0])), [0])
    return channels_first(call.builder, op, x)


@operator("max_pool2d_with_indices.out")
def max_pool(
    call: Call, x: Tensor, kernel: list[int], strides: list[int], padding: list[int], dilations: list[int], ceil: bool
) -> list[Result]:
    op = ops.MaxPool(_pair(kernel), _pool_window(kernel, strides, padding, dilations, ceil))
    return [_on_images(call, op, x), Absent("use of the indices of aten::max_pool2d_with_indices")]


@operator("avg_pool2d.out")
def average_pool(
    call: Call,
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    if divisor is not None:
        raise UnsupportedError("divisor_override")
    window = _pool_window(kernel, strides, padding, [1], ceil)
    return _on_images(call, ops.AveragePool(_pair(kernel), window, count_padding), x)


def _resize(
    call: Call,
    x: Tensor,
    shape: list[Int] | None,
    factors: list[float] | None,
    interpolation: ops.Interpolation,
    sampling: ops.Sampling,
) -> Tensor:
    builder, scales = call.builder, None
    require(x.rank == 4 and len(shape or factors or ()) == 2, "it needs an image, and two sizes or two factors")
    if factors and not shape:
        source = builder.convert(builder.pack(builder.sizes(x)[2:]), ElementType.FLOAT64)
        scaled = builder.binary(BinaryFunction.MULTIPLY, source, Tensor.constant([float(f) for f in factors]))
        packed = builder.convert(scaled, ElementType.INT64)
        if not all(float(factor).is_integer() for factor in factors):
            scales = float(factors[0]), float(factors[1])
    else:
        packed = builder.pack(sizes(shape or ()))
    return channels_first(builder, ops.Resize(interpolation, sampling, scales), x, packed)


@operator("upsample_nearest2d.vec_out")
def upsample_nearest(call: Call, x: Tensor, shape: list[Int] | None, factors: list[float] | None) -> Tensor:
    return _resize(call, x, shape, factors, ops.Interpolation.FLOOR, ops.Sampling.ASYMMETRIC)


@operator("upsample_bilinear2d.vec_out")
def upsample_linear(call: Call, x: Tensor, shape: list[Int] | None, align: bool, factors: list[float] | None) -> Tensor:
    sampling = ops.Sampling.ALIGN_CORNERS if align else ops.Sampling.HALF_PIXEL
    return _resize(call, x, shape, factors, ops.Interpolation.LINEAR, sampling)


@operator("_softmax.out")
def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if not x.rank:
        return call.builder.reshape(softmax(call, call.builder.reshape(x, [1]), dim, half_to_float), [])
    return call.builder.add(ops.Softmax(positive_axis(dim, x.rank)), call.cast(x))


@operator("_log_softmax.out")
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return normalizing.log_softmax(call.builder, call.widen(x), positive_axis(dim, x.rank))


@operator("native_layer_norm.out")
def layer_norm(
    call: Call, x: Tensor, shape: list[Int], scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> list[Result]:
    op = ops.LayerNorm(x.rank - len(shape), float(epsilon))
    statistics = Absent("use of the statistics of aten::native_layer_norm")
    return [call.builder.add(op, x, scale or call.cast(1), shift or call.cast(0)), statistics, statistics]


@operator("_native_batch_norm_legit_no_training.out")
def inference_batch_norm(
    call: Call,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Result]:
    result = batch_norm(call.builder, x, scale or call.cast(1), shift or call.cast(0), mean, variance, epsilon)
    statistics = Absent("use of the statistics of a batch norm")
    return [result, statistics, statistics]
