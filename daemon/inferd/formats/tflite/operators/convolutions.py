"""Convolutions and pools."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import layer
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_FITS = (ops.Fit.SAME, ops.Fit.FLOOR)


def _geometry(call: Call, axes: str = "hw") -> Geometry:
    strides = [call.options[f"stride_{axis}"] for axis in axes]
    dilations = [call.options.get(f"dilation_{axis}", 1) for axis in axes]
    no_padding = [0] * len(axes)
    fit = item(_FITS, call.options["padding"], "padding")
    return Geometry(strides, dilations, no_padding, no_padding, fit)


def _channels(call: Call, otherwise: int) -> int:
    """Returns the input's channels. If they are free, the declared number is taken, and checked when the layer runs."""
    declared = call.declared(0).tensor.shape[3:] or (None,)
    return call.input(0).shape[3] or declared[0] or otherwise


def _require_rank(rank: int, x: Tensor, weights: Tensor) -> None:
    require(x.rank == weights.rank == rank, f"input and weights must have rank {rank}")
    require(all(weights.shape), "the weights must have a fixed shape that is not empty")


@operator("CONV_2D")
def _conv(call: Call) -> Tensor:
    x = call.input(0)
    weights = call.input(1)
    _require_rank(4, x, weights)
    groups = _channels(call, 0) // weights.fixed_shape[3] or 1
    op = ops.Conv(_geometry(call).window, groups, activation=call.activation)
    return layer(call.builder, op, x, weights, call.optional(2), call.encoding)


@operator("DEPTHWISE_CONV_2D")
def _depthwise_conv(call: Call) -> Tensor:
    x = call.input(0)
    weights = call.input(1)
    _require_rank(4, x, weights)
    groups = _channels(call, weights.fixed_shape[3] // max(call.options["depth_multiplier"], 1))
    op = ops.Conv(_geometry(call).window, groups, activation=call.activation)
    weights = call.builder.transpose(weights, (3, 1, 2, 0))
    return layer(call.builder, op, x, weights, call.optional(2), call.encoding)


@operator("CONV_3D")
def _conv_3d(call: Call) -> Tensor:
    weights = call.builder.transpose(call.input(1), (4, 0, 1, 2, 3))
    result = convolve(call.builder, call.input(0), weights, call.optional(2), _geometry(call, "dhw"))
    return call.clamped(Expr(call.builder, result))


def transposed(
    builder: GraphBuilder,
    geometry: Geometry,
    spreads: Sequence[Expr],
    sizes: Sequence[Size],
    spread_out: Callable[[Geometry, Sequence[int]], Tensor],
) -> Tensor:
    """Adds a transposed convolution with the given output sizes. It would have `full_sizes` if nothing were cropped.

    `make_layer` adds the layer, from a geometry and an output padding.
    """
    excess = [(spread - size).size for spread, size in zip(spreads, sizes, strict=True)]
    known = [amount for amount in excess if isinstance(amount, int)]
    if len(known) == len(excess):
        before = [max(amount, 0) // 2 for amount in known]
        after = [max(amount, 0) - first for amount, first in zip(known, before, strict=True)]
        cropping = replace(geometry, before=before, after=after, fit=ops.Fit.FLOOR)
        return spread_out(cropping, [max(-amount, 0) for amount in known])
    result = spread_out(replace(geometry, fit=ops.Fit.FLOOR), [stride - 1 for stride in geometry.strides])
    for axis, (amount, size) in enumerate(zip(excess, sizes, strict=True), 1):
        start = Expr(builder, amount).maximum(0) // 2
        result = builder.slice(result, axis, start.size, (start + size).size)
    return builder.reshape(result, [builder.size(result, 0), *sizes, builder.size(result, -1)])


def _to_given_shape(
    call: Call, weights: Tensor, geometry: Geometry, spread_out: Callable[[Geometry, Sequence[int]], Tensor]
) -> Tensor:
    """The first input is the output's shape. The forward convolution must lead from it to the shape of the third."""
    builder = call.builder
    shape = call.sizes(0)
    x = call.input(2)
    _require_rank(len(geometry.strides) + 2, x, weights)
    require(len(shape) == x.rank, "the output's shape differs in rank from the input")
    geometry.check(x)
    spreads = []
    for axis, (stride, dilation) in enumerate(zip(geometry.strides, geometry.dilations, strict=True), 1):
        size = Expr(builder, builder.size(x, axis))
        extent = (weights.fixed_shape[axis] - 1) * dilation + 1
        forward = (Expr(builder, shape[axis]) - (1 if geometry.fit is ops.Fit.SAME else extent)) // stride + 1
        spreads.append(((size - 1) * stride + extent).checked(forward.equal(size), "the output's shape does not fit"))
    result = transposed(builder, geometry, spreads, shape[1:-1], spread_out)
    # Converters write a batch of 1 into a constant shape, also where the batch is free.
    return builder.reshape(result, [builder.size(x, 0), *shape[1:]])


@operator("TRANSPOSE_CONV")
def _transpose_conv(call: Call) -> Tensor:
    def spread_out(geometry: Geometry, extra: Sequence[int]) -> Tensor:
        op = ops.ConvTranspose(geometry.window, 1, (extra[0], extra[1]), activation=call.activation)
        return layer(call.builder, op, call.input(2), call.input(1), call.optional(3), call.encoding)

    return _to_given_shape(call, call.input(1), _geometry(call), spread_out)


@operator("CONV_3D_TRANSPOSE")
def _conv_3d_transpose(call: Call) -> Tensor:
    weights = call.builder.transpose(call.input(1), (3, 0, 1, 2, 4))

    def spread_out(geometry: Geometry, extra: Sequence[int]) -> Tensor:
        return convolve(call.builder, call.input(2), weights, call.optional(3), geometry, output_padding=extra)

    return call.clamped(Expr(call.builder, _to_given_shape(call, weights, _geometry(call, "dhw"), spread_out)))


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(call: Call) -> Tensor:
    kind = ops.MaxPool if call.operator.name == "MAX_POOL_2D" else ops.AveragePool
    kernel = call.options["filter_h"], call.options["filter_w"]
    return call.emit(kind(kernel, _geometry(call).window, activation=call.activation), call.copied(0))


@operator("L2_POOL_2D")
def _l2_pool(call: Call) -> Tensor:
    pool = ops.AveragePool((call.options["filter_h"], call.options["filter_w"]), _geometry(call).window)
    return call.clamped(call.expr(0).apply(UnaryFunction.SQUARE).add(pool).apply(UnaryFunction.SQRT))
