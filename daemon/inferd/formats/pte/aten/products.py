"""Convolutions, matrix products and distances."""

import math

from inferd.formats.composites import windows
from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.arithmetic import add
from inferd.formats.pte.aten.table import KernelContext, Number, operator
from inferd.graph import Tensor, ops
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require


def per_axis(values: list[int], count: int) -> list[int]:
    """One value stands for all spatial axes."""
    return values * count if len(values) == 1 else values


@operator("convolution.out")
def convolution(
    ctx: KernelContext,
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
    builder = ctx.builder
    space = x.rank - 2
    strides, dilations, padding = (per_axis(values, space) for values in (strides, dilations, padding))
    geometry = windows.Geometry(strides, dilations, padding, padding)
    x = windows.to_channels_last(builder, ctx.real(x))
    weights = ctx.real(weights)
    bias = bias and ctx.real(bias)
    if transposed:
        weights = windows.transposed_weights(builder, weights, groups)
        extra = per_axis(output_padding or [0], space)
    else:
        weights = windows.to_channels_last(builder, weights)
        extra = None
    return windows.to_channels_first(builder, windows.convolve(builder, x, weights, bias, geometry, groups, extra))


@operator("mm.out", "bmm.out")
def matmul(ctx: KernelContext, left: Tensor, right: Tensor) -> Tensor:
    return ctx.builder.add(ops.Matmul(), left, right)


@operator("addmm.out")
def add_matmul(ctx: KernelContext, term: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    product = ctx.wide(left).add(ops.Matmul(), ctx.widen(right))
    if alpha != 1:
        product *= ctx.widen(alpha)
    return product.tensor if beta == 0 else add(ctx, product.tensor, term, beta)  # a factor of 0 ignores even NaN


@operator("linear.out")
def linear(ctx: KernelContext, x: Tensor, weights: Tensor, bias: Tensor | None) -> Expr:
    require(x.rank and weights.rank == 2, "it needs an axis to combine, and a matrix of weights")
    has_plain_bias = not bias or (bias.is_constant and bias.shape == weights.shape[:1])
    if weights.is_constant and weights.value.size and weights.real_type.is_float and has_plain_bias:
        return ctx.expr(x).add(ops.FullyConnected(), weights, *filter(None, [bias]))
    rows = ctx.wide(x).unsqueeze(*[0] * (x.rank == 1))
    product = rows.add(ops.Matmul(), ctx.wide(weights).transpose((1, 0)))
    product = ctx.expr(ctx.builder.squeeze(product.tensor, [0] * (x.rank == 1)))
    return product + ctx.widen(bias) if bias else product


def _norm(differences: Expr, order: float) -> Expr:
    """Returns the norm of that order along the last axis."""
    require(order >= 0, "the order of the norm must not be negative")
    if order == 0:
        return differences.not_equal(0).to(differences.tensor.dtype).reduce(Reduction.SUM, [-1])
    if order == 1:
        return abs(differences).reduce(Reduction.SUM, [-1])
    if order == 2:
        return differences.apply(UnaryFunction.SQUARE).reduce(Reduction.SUM, [-1]).apply(UnaryFunction.SQRT)
    if order == math.inf:
        return abs(differences).reduce(Reduction.MAX, [-1]).maximum(0)
    return (abs(differences) ** order).reduce(Reduction.SUM, [-1]) ** (1 / order)


@operator("_cdist_forward.out")
def distances(ctx: KernelContext, left: Tensor, right: Tensor, order: float, compute_mode: int | None) -> Expr:
    """The mode only chooses between ways to the same result."""
    return _norm(ctx.wide(left).unsqueeze(-2) - ctx.wide(right).unsqueeze(-3), order)


@operator("_pdist_forward.out")
def pairwise_distances(ctx: KernelContext, x: Tensor, order: float) -> Expr:
    require(x.rank == 2, "the input must be a matrix")
    count = ctx.length(x, 0)
    rows = ctx.wide(x)
    is_pair = iota(ctx.builder, count.size, 0, 2) < iota(ctx.builder, count.size, 1, 2)
    pairs = is_pair.add(ops.NonZero()).reshape([(count * (count - 1) // 2).size, 2])
    return _norm(rows.take(0, pairs.take(1, 0)) - rows.take(0, pairs.take(1, 1)), order)
