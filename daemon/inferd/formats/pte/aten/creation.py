"""Operators that make tensors from numbers, or at random."""

from functools import partial

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.pte.aten.table import Int, KernelContext, Number, Operand, as_tensor, operator, size, sizes
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Distribution, UnaryFunction
from inferd.graph.shapes import require

#: Each type holds this many evenly spaced numbers below 1 exactly.
_UNIFORM_LEVELS = {ElementType.FLOAT16: 2**11, ElementType.BFLOAT16: 2**8}


@operator("scalar_tensor.out")
def scalar_tensor(ctx: KernelContext, value: Number) -> Tensor:
    return ctx.cast(value)


@operator("full.out")
def full(ctx: KernelContext, shape: list[Int], value: Number) -> Tensor:
    return ctx.builder.broadcast(ctx.cast(value), sizes(shape))


@operator("zeros.out")
def zeros(ctx: KernelContext, shape: list[Int]) -> Tensor:
    return full(ctx, shape, 0)


@operator("ones.out")
def ones(ctx: KernelContext, shape: list[Int]) -> Tensor:
    return full(ctx, shape, 1)


@operator("empty.out", "empty_strided.out", "dim_order_ops::_empty_dim_order.out")
def empty(ctx: KernelContext, shape: list[Int], layout: list[Int] | int | None) -> Tensor:
    return full(ctx, shape, 0)


@operator("fill.Scalar_out", "fill.Tensor_out")
def fill(ctx: KernelContext, x: Tensor, value: Operand) -> Tensor:
    return ctx.builder.broadcast(ctx.builder.reshape(ctx.cast(value), []), ctx.builder.sizes(x))


@operator("full_like.out")
def full_like(ctx: KernelContext, x: Tensor, value: Number, memory_format: int | None) -> Tensor:
    return fill(ctx, x, value)


@operator("arange.start_out")
def arange(ctx: KernelContext, start: Number, stop: Number, step: Number) -> Tensor:
    is_real = any(as_tensor(bound).dtype.is_float for bound in (start, stop, step))
    dtype = ElementType.FLOAT64 if is_real else ElementType.INT64
    return ctx.builder.add(ops.Range(), *(ctx.cast(bound, dtype) for bound in (start, stop, step)))


@operator("arange.out")
def arange_from_zero(ctx: KernelContext, stop: Number) -> Tensor:
    return arange(ctx, 0, stop, 1)


def _draw(ctx: KernelContext, shape: list[Size], distribution: Distribution = Distribution.UNIFORM) -> Expr:
    return ctx.expr(ctx.builder.add(ops.Random(distribution), ctx.builder.pack(shape)))


def _random(distribution: Distribution, ctx: KernelContext, shape: list[Int]) -> Expr:
    numbers = _draw(ctx, sizes(shape), distribution)
    if distribution is Distribution.UNIFORM and (levels := _UNIFORM_LEVELS.get(ctx.dtype)):
        return (numbers * levels).apply(UnaryFunction.FLOOR) / levels  # rounding could reach 1
    return numbers


operator("rand.out")(partial(_random, Distribution.UNIFORM))
operator("randn.out")(partial(_random, Distribution.NORMAL))


@operator("randperm.out")
def random_order(ctx: KernelContext, count: Int) -> Tensor:
    return top_k(ctx.builder, _draw(ctx, [size(count)]).tensor, 0, size(count))[1]


@operator("native_dropout.out")
def dropout(ctx: KernelContext, x: Tensor, fraction: float, is_training: bool | None) -> list[Expr | Tensor]:
    require(0 <= fraction <= 1, "the fraction to drop must be from 0 to 1")
    if is_training is False:
        return [x, ctx.builder.broadcast(as_tensor(True), ctx.builder.sizes(x))]
    kept = _draw(ctx, ctx.builder.sizes(x)) >= fraction
    return [ctx.wide(x) * ctx.widen(kept.tensor) * (1 / (1 - fraction) if fraction < 1 else 0), kept]
