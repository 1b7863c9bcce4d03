"""Convolutions and pools."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import layer
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_FITS = (ops.Fit.SAME, ops.Fit.FLOOR)


def _geometry(node: TfliteNode, axes: str = "hw") -> Geometry:
    strides = [node.options[f"stride_{axis}"] for axis in axes]
    dilations = [node.options.get(f"dilation_{axis}", 1) for axis in axes]
    no_padding = [0] * len(axes)
    fit = item(_FITS, node.options["padding"], "padding")
    return Geometry(strides, dilations, no_padding, no_padding, fit)


def _channels(node: TfliteNode, otherwise: int) -> int:
    """Returns the input's channels. If they are free, the declared number is taken, and checked when the layer runs."""
    declared = node.declared(0).tensor.shape[3:] or (None,)
    return node.input(0).shape[3] or declared[0] or otherwise


def _require_rank(rank: int, x: Tensor, weights: Tensor) -> None:
    require(x.rank == weights.rank == rank, f"input and weights must have rank {rank}")
    require(all(weights.shape), "the weights must have a fixed shape that is not empty")


@operator("CONV_2D")
def _conv(node: TfliteNode) -> Tensor:
    x = node.input(0)
    weights = node.input(1)
    _require_rank(4, x, weights)
    groups = _channels(node, 0) // weights.fixed_shape[3] or 1
    op = ops.Conv(_geometry(node).window, groups, activation=node.activation)
    return layer(node.builder, op, x, weights, node.optional(2), node.encoding)


@operator("DEPTHWISE_CONV_2D")
def _depthwise_conv(node: TfliteNode) -> Tensor:
    x = node.input(0)
    weights = node.input(1)
    _require_rank(4, x, weights)
    groups = _channels(node, weights.fixed_shape[3] // max(node.options["depth_multiplier"], 1))
    op = ops.Conv(_geometry(node).window, groups, activation=node.activation)
    weights = node.builder.transpose(weights, (3, 1, 2, 0))
    return layer(node.builder, op, x, weights, node.optional(2), node.encoding)


@operator("CONV_3D")
def _conv_3d(node: TfliteNode) -> Tensor:
    weights = node.builder.transpose(node.input(1), (4, 0, 1, 2, 3))
    result = convolve(node.builder, node.input(0), weights, node.optional(2), _geometry(node, "dhw"))
    return node.clamped(Expr(node.builder, result))


def transposed(
    builder: GraphBuilder,
    geometry: Geometry,
    full_sizes: Sequence[Expr],
    sizes: Sequence[Size],
    make_layer: Callable[[Geometry, Sequence[int]], Tensor],
) -> Tensor:
    """Adds a transposed convolution with the given output sizes. It would have `full_sizes` if nothing were cropped.

    `make_layer` adds the layer, from a geometry and an output padding.
    """
    excess = [(spread - size).size for spread, size in zip(full_sizes, sizes, strict=True)]
    known = [amount for amount in excess if isinstance(amount, int)]
    if len(known) == len(excess):
        before = [max(amount, 0) // 2 for amount in known]
        after = [max(amount, 0) - first for amount, first in zip(known, before, strict=True)]
        cropping = replace(geometry, before=before, after=after, fit=ops.Fit.FLOOR)
        return make_layer(cropping, [max(-amount, 0) for amount in known])
    result = make_layer(replace(geometry, fit=ops.Fit.FLOOR), [stride - 1 for stride in geometry.strides])
    for axis, (amount, size) in enumerate(zip(excess, sizes, strict=True), 1):
        start = Expr(builder, amount).maximum(0) // 2
        result = builder.slice(result, axis, start.size, (start + size).size)
    return builder.reshape(result, [builder.size(result, 0), *sizes, builder.size(result, -1)])


def _to_given_shape(
    node: TfliteNode, weights: Tensor, geometry: Geometry, make_layer: Callable[[Geometry, Sequence[int]], Tensor]
) -> Tensor:
    """The first input is the output's shape. The forward convolution must lead from it to the shape of the third."""
    builder = node.builder
    shape = node.sizes(0)
    x = node.input(2)
    _require_rank(len(geometry.strides) + 2, x, weights)
    require(len(shape) == x.rank, "the output's shape differs in rank from the input")
    geometry.check(x)
    full_sizes = []
    for axis, (stride, dilation) in enumerate(zip(geometry.strides, geometry.dilations, strict=True), 1):
        size = Expr(builder, builder.size(x, axis))
        extent = (weights.fixed_shape[axis] - 1) * dilation + 1
        forward = (Expr(builder, shape[axis]) - (1 if geometry.fit is ops.Fit.SAME else extent)) // stride + 1
        full_sizes.append(
            ((size - 1) * stride + extent).checked(forward.equal(size), "the output's shape does not fit")
        )
    result = transposed(builder, geometry, full_sizes, shape[1:-1], make_layer)
    # Converters write a batch of 1 into a constant shape, also where the batch is free.
    return builder.reshape(result, [builder.size(x, 0), *shape[1:]])


@operator("TRANSPOSE_CONV")
def _transpose_conv(node: TfliteNode) -> Tensor:
    def make_layer(geometry: Geometry, extra: Sequence[int]) -> Tensor:
        op = ops.ConvTranspose(geometry.window, 1, (extra[0], extra[1]), activation=node.activation)
        return layer(node.builder, op, node.input(2), node.input(1), node.optional(3), node.encoding)

    return _to_given_shape(node, node.input(1), _geometry(node), make_layer)


@operator("CONV_3D_TRANSPOSE")
def _conv_3d_transpose(node: TfliteNode) -> Tensor:
    weights = node.builder.transpose(node.input(1), (3, 0, 1, 2, 4))

    def make_layer(geometry: Geometry, extra: Sequence[int]) -> Tensor:
        return convolve(node.builder, node.input(2), weights, node.optional(3), geometry, output_padding=extra)

    return node.clamped(Expr(node.builder, _to_given_shape(node, weights, _geometry(node, "dhw"), make_layer)))


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(node: TfliteNode) -> Tensor:
    kind = ops.MaxPool if node.operator.name == "MAX_POOL_2D" else ops.AveragePool
    kernel = node.options["filter_h"], node.options["filter_w"]
    return node.emit(kind(kernel, _geometry(node).window, activation=node.activation), node.copied(0))


@operator("L2_POOL_2D")
def _l2_pool(node: TfliteNode) -> Tensor:
    pool = ops.AveragePool((node.options["filter_h"], node.options["filter_w"]), _geometry(node).window)
    return node.clamped(node.expr(0).apply(UnaryFunction.SQUARE).add(pool).apply(UnaryFunction.SQRT))
