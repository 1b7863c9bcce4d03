"""Operators that combine the elements along axes, and normalisations."""

from collections.abc import Sequence

import numpy as np

from inferd.formats.composites.accumulating import cumulative
from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import local_response_norm
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_REDUCTIONS = {
    "MEAN": Reduction.MEAN,
    "REDUCE_ALL": Reduction.MIN,
    "REDUCE_ANY": Reduction.MAX,
    "REDUCE_MAX": Reduction.MAX,
    "REDUCE_MIN": Reduction.MIN,
    "REDUCE_PROD": Reduction.PRODUCT,
    "SUM": Reduction.SUM,
}
_WINDOW_FUNCTIONS = {
    1: (Reduction.SUM, BinaryFunction.ADD),
    2: (Reduction.PRODUCT, BinaryFunction.MULTIPLY),
    3: (Reduction.MIN, BinaryFunction.MINIMUM),
    4: (Reduction.MAX, BinaryFunction.MAXIMUM),
    5: (Reduction.MIN, BinaryFunction.AND),
    6: (Reduction.MAX, BinaryFunction.OR),
}
_MIN_NORM = 1e-6


@operator(*_REDUCTIONS)
def _reduce(node: TfliteNode) -> Tensor | Expr:
    x = node.input(0)
    function = _REDUCTIONS[node.operator.name]
    keep_dims = bool(node.options["keep_dims"])
    axes = sorted({positive_axis(axis, x.rank) for axis in node.constants(1, "axes")} if x.rank else ())
    if function is Reduction.MEAN and x.real_type.is_integer:
        total = node.expr(0).to(ElementType.INT64).reduce(Reduction.SUM, axes, keep_dims)
        count = node.builder.product(node.builder.size(x, axis) for axis in axes)
        return (total / Expr(node.builder, count).maximum(1)).to(x.dtype)
    x = node.copied(0) if function in (Reduction.MAX, Reduction.MIN) else x
    return node.emit(ops.Reduce(function, tuple(axes), keep_dims), x)


@operator("ARG_MAX", "ARG_MIN")
def _arg_reduce(node: TfliteNode) -> Expr:
    x = Expr(node.builder, node.stored(0))
    function = Reduction[node.operator.name.removeprefix("ARG_")]
    return x.add(ops.ArgReduce(function, node.axis(1, x.tensor.rank))).to(node.encoding.dtype)


@operator("CUMSUM")
def _cumsum(node: TfliteNode) -> Tensor:
    x = node.input(0)
    is_exclusive = bool(node.options["exclusive"])
    is_reversed = bool(node.options["reverse"])
    return cumulative(node.builder, Reduction.SUM, x, node.axis(1, x.rank), is_exclusive, is_reversed)


@operator("REDUCE_WINDOW")
def _reduce_window(node: TfliteNode) -> Expr:
    if (code := node.options["function"]) not in _WINDOW_FUNCTIONS:
        raise UnsupportedError(f"function {code}")
    reduction, combination = _WINDOW_FUNCTIONS[code]
    settings = [node.constants(position, "a window") for position in (2, 3, 4)]
    return reduced_windows(node.expr(0), reduction, *settings).combine(combination, node.expr(1).reshape([]))


def reduced_windows(x: Expr, reduction: Reduction, *settings: Sequence[int]) -> Expr:
    """The settings are the windows' lengths, strides and dilations, each for all axes."""
    builder = x.builder
    require(all(len(values) == x.tensor.rank and min(values, default=1) > 0 for values in settings), "bad window")
    for axis, (length, stride, dilation) in enumerate(zip(*settings, strict=True)):
        if length == stride == 1:
            continue
        slack = Expr(builder, builder.size(x.tensor, axis)) - Expr(builder, length - 1) * dilation - 1
        starts = iota(builder, (slack // stride + 1).maximum(0).size, 0, 2) * stride
        x = x.take(axis, starts + iota(builder, length, 1, 2) * dilation).reduce(reduction, [axis + 1])
    return x


@operator("BUCKETIZE")
def _bucketize(node: TfliteNode) -> Expr:
    dtype = ElementType.FLOAT64 if node.input(0).dtype is ElementType.FLOAT64 else ElementType.FLOAT32
    boundaries = np.array(node.options.reals("boundaries"), dtype.numpy)
    require(np.all(boundaries[:-1] <= boundaries[1:]), "the boundaries must be sorted")
    is_below = node.expr(0).to(dtype).unsqueeze(-1) < Tensor.constant(boundaries)
    return (~is_below).to(ElementType.INT32).reduce(Reduction.SUM, [-1])


@operator("SOFTMAX")
def _softmax(node: TfliteNode) -> Tensor:
    x = node.expr(0)
    beta = node.options.real("beta")
    return node.emit(ops.Softmax(positive_axis(-1, x.tensor.rank)), (x if beta == 1 else x * beta).tensor)


@operator("LOG_SOFTMAX")
def _log_softmax(node: TfliteNode) -> Tensor:
    return node.real(0).add(ops.LogSoftmax(node.input(0).rank - 1)).tensor


@operator("L2_NORMALIZATION")
def _l2_normalization(node: TfliteNode) -> Expr:
    if node.activation != ops.UNBOUNDED:
        raise UnsupportedError("a fused activation")
    x = node.real(0)
    norm = x.apply(UnaryFunction.SQUARE).reduce(Reduction.SUM, [-1], keep_dims=True).apply(UnaryFunction.SQRT)
    return x / norm.maximum(_MIN_NORM)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(node: TfliteNode) -> Tensor:
    x = node.input(0)
    radius = node.options["radius"]
    require(x.rank == 4, "the input must have rank 4")
    radius = min(radius, x.shape[3] or radius)
    return local_response_norm(
        node.builder, x, -1, (radius, radius), *map(node.options.real, ("bias", "alpha", "beta"))
    )
