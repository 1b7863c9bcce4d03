"""Softmax and the normalisations, with the statistics that they also give."""

from collections.abc import Iterable

from inferd.formats.composites import normalizing
from inferd.formats.composites.arranging import full
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.table import Int, KernelContext, operator, size
from inferd.graph import Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require


@operator("_softmax.out", lifts_scalars=True)
def softmax(ctx: KernelContext, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ctx.builder.add(ops.Softmax(positive_axis(dim, x.rank)), ctx.cast(x))


@operator("_log_softmax.out", lifts_scalars=True)
def log_softmax(ctx: KernelContext, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return ctx.builder.add(ops.LogSoftmax(positive_axis(dim, x.rank)), ctx.cast(x))


def _statistics(x: Expr, axes: Iterable[int], epsilon: float) -> tuple[Expr, Expr]:
    """Returns the mean, and the inverse of the deviation. The axes stay."""
    axes = tuple(axes)
    mean = x.reduce(Reduction.MEAN, axes, keep_dims=True)
    variance = (x - mean).apply(UnaryFunction.SQUARE).reduce(Reduction.MEAN, axes, keep_dims=True)
    return mean, (variance + epsilon).apply(UnaryFunction.RSQRT)


@operator("native_layer_norm.out")
def layer_norm(
    ctx: KernelContext, x: Tensor, shape: list[Int], scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> list[Expr]:
    op = ops.LayerNorm(x.rank - len(shape), float(epsilon))
    result = ctx.expr(x).add(op, scale or ctx.cast(1), shift or ctx.cast(0))
    return [result, *_statistics(ctx.wide(x), range(op.axis, x.rank), epsilon)]


@operator("native_group_norm.out")
def group_norm(
    ctx: KernelContext,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    batch: Int,
    channels: Int,
    pixels: Int,
    groups: int,
    epsilon: float,
) -> list[Expr | Tensor]:
    result = normalizing.group_norm(ctx.builder, x, groups, scale, shift, epsilon)
    rows = ctx.wide(x).reshape([size(batch), groups, (ctx.expr(channels) // groups * size(pixels)).size])
    return [result, *(part.reshape([size(batch), groups]) for part in _statistics(rows, [2], epsilon))]


@operator("_native_batch_norm_legit_no_training.out")
def inference_batch_norm(
    ctx: KernelContext,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    """It computes no statistics, and gives empty ones."""
    scale = scale or ctx.cast(1)
    shift = shift or ctx.cast(0)
    empty = full(ctx.builder, [0], 0, ctx.dtype)
    return [normalizing.batch_norm(ctx.builder, x, scale, shift, mean, variance, epsilon), empty, empty]


@operator("_native_batch_norm_legit.out")
def batch_norm(
    ctx: KernelContext,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    if is_training:
        raise UnsupportedError("training")
    return inference_batch_norm(ctx, x, scale, shift, mean, variance, momentum, epsilon)


@operator("_native_batch_norm_legit.no_stats_out")
def batch_norm_by_own_statistics(
    ctx: KernelContext,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    is_training: bool,
    momentum: float,
    eps: float,
) -> list[Expr]:
    """Instance norm is exported as this."""
    require(is_training and x.rank >= 2, "it needs a channel axis, and has no statistics but the input's")
    values = ctx.wide(x)
    per_channel = [-1] + [1] * (x.rank - 2)
    mean, inverse = _statistics(values, (0, *range(2, x.rank)), eps)
    result = (values - mean) * (inverse * ctx.wide(scale).reshape(per_channel) if scale else inverse)
    if shift:
        result += ctx.wide(shift).reshape(per_channel)
    return [result, mean.reshape([-1]), inverse.reshape([-1])]
