"""Operators that combine, rank or search the elements along axes."""

from functools import partial

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.pte.aten.arithmetic import comparison_type
from inferd.formats.pte.aten.table import Int, KernelContext, Operand, operator, size
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import positive_axis, require

_Dims = list[int] | int | None
_ON_BOOL = {Reduction.SUM: Reduction.MAX, Reduction.PRODUCT: Reduction.MIN}


def _axes(x: Tensor, dims: _Dims) -> tuple[int, ...]:
    """Returns the axes to reduce, which are all of them if none is given.

    A scalar has an axis 0, which changes nothing.
    """
    listed = [dims] if isinstance(dims, int) else dims
    if not (listed and x.rank):
        return tuple(range(x.rank))
    return tuple(sorted(positive_axis(dim, x.rank) for dim in listed))


def _reduce(function: Reduction, ctx: KernelContext, x: Tensor, dims: _Dims, keep_dims: bool) -> Tensor:
    function = _ON_BOOL.get(function, function) if ctx.dtype is ElementType.BOOL else function
    return ctx.builder.add(ops.Reduce(function, _axes(x, dims), keep_dims), ctx.cast(x))


def _reduce_as(
    function: Reduction, ctx: KernelContext, x: Tensor, dims: _Dims, keep_dims: bool, dtype: int | None
) -> Tensor:
    return _reduce(function, ctx, x, dims, keep_dims)


def _reduce_all(function: Reduction, ctx: KernelContext, x: Tensor) -> Tensor:
    return _reduce(function, ctx, x, None, False)


def _reduce_all_as(function: Reduction, ctx: KernelContext, x: Tensor, dtype: int | None) -> Tensor:
    return _reduce(function, ctx, x, None, False)


operator("amax.out")(partial(_reduce, Reduction.MAX))
operator("amin.out")(partial(_reduce, Reduction.MIN))
operator("sum.IntList_out")(partial(_reduce_as, Reduction.SUM))
operator("mean.out")(partial(_reduce_as, Reduction.MEAN))
operator("prod.int_out")(partial(_reduce_as, Reduction.PRODUCT))
operator("max.unary_out")(partial(_reduce_all, Reduction.MAX))
operator("min.unary_out")(partial(_reduce_all, Reduction.MIN))
operator("mean.dtype_out")(partial(_reduce_all_as, Reduction.MEAN))
operator("prod.out")(partial(_reduce_all_as, Reduction.PRODUCT))


@operator("any.out", "any.dims_out")
def any_along(ctx: KernelContext, x: Tensor, dims: _Dims, keep_dims: bool) -> Expr:
    """Here alone, an empty list means no axes."""
    return ctx.expr(x).to(ElementType.BOOL).reduce(Reduction.MAX, () if dims == [] else _axes(x, dims), keep_dims)


@operator("any.all_out")
def any_at_all(ctx: KernelContext, x: Tensor) -> Expr:
    return any_along(ctx, x, None, False)


@operator("var_mean.correction_out")
def variance_and_mean(
    ctx: KernelContext, x: Tensor, dims: _Dims, correction: float | None, keep_dims: bool
) -> list[Expr]:
    values = ctx.wide(x)
    axes = _axes(x, dims)
    squares = (values - values.reduce(Reduction.MEAN, axes, keep_dims=True)).apply(UnaryFunction.SQUARE)
    count = ctx.wide(ctx.builder.product(ctx.builder.size(x, axis) for axis in axes))
    freedom = (count - (1 if correction is None else correction)).maximum(0)
    return [squares.reduce(Reduction.SUM, axes, keep_dims) / freedom, values.reduce(Reduction.MEAN, axes, keep_dims)]


@operator("var.correction_out", "var.out")
def variance(ctx: KernelContext, x: Tensor, dims: _Dims, correction: float | None, keep_dims: bool) -> Expr:
    """In `var.out` the correction is a flag, which counts as 0 or 1."""
    return variance_and_mean(ctx, x, dims, correction, keep_dims)[0]


def _arg_reduce(function: Reduction, ctx: KernelContext, x: Tensor, dim: int | None, keep_dims: bool) -> Tensor:
    if dim is None or not x.rank:
        index = ctx.builder.add(ops.ArgReduce(function, 0), ctx.builder.reshape(x, [-1]))
        return ctx.builder.reshape(index, [1] * x.rank * keep_dims)
    return ctx.builder.add(ops.ArgReduce(function, positive_axis(dim, x.rank), keep_dims), x)


def _extreme(function: Reduction, ctx: KernelContext, x: Tensor, dim: int, keep_dims: bool) -> list[Tensor]:
    return [_reduce(function, ctx, x, dim, keep_dims), _arg_reduce(function, ctx, x, dim, keep_dims)]


def _running_extreme(function: Reduction, ctx: KernelContext, x: Tensor, dim: int) -> list[Expr]:
    """Of equal elements, and of NaNs, the index is that of the latest."""
    axis = positive_axis(dim, x.rank)
    values = ctx.expr(x)
    values = values.to(ElementType.UINT8) if x.dtype is ElementType.BOOL else values
    extremes = values.add(ops.Cumulative(function, axis))
    indices = iota(ctx.builder, ctx.builder.size(x, axis), axis, x.rank)
    records = indices.where(values.equal(extremes) | values.not_equal(values), 0)
    return [extremes, records.add(ops.Cumulative(Reduction.MAX, axis))]


for _reduction in (Reduction.MAX, Reduction.MIN):
    operator(f"arg{_reduction}.out")(partial(_arg_reduce, _reduction))
    operator(f"{_reduction}.dim_{_reduction}")(partial(_extreme, _reduction))
    operator(f"cum{_reduction}.out", lifts_scalars=True)(partial(_running_extreme, _reduction))


def _cumulative(function: Reduction, ctx: KernelContext, x: Tensor, dim: int, dtype: int | None) -> Tensor:
    return ctx.builder.add(ops.Cumulative(function, positive_axis(dim, x.rank)), ctx.cast(x))


operator("cumsum.out", lifts_scalars=True)(partial(_cumulative, Reduction.SUM))
operator("cumprod.out", lifts_scalars=True)(partial(_cumulative, Reduction.PRODUCT))


@operator("topk.values", lifts_scalars=True)
def top(ctx: KernelContext, x: Tensor, count: Int, dim: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    return top_k(ctx.builder, x, dim, size(count), largest)


@operator("sort.values", lifts_scalars=True)
def sort(ctx: KernelContext, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return top_k(ctx.builder, x, dim, ctx.builder.size(x, dim), descending)


@operator("sort.values_stable", lifts_scalars=True)
def stable_sort(
    ctx: KernelContext, x: Tensor, stable: bool | None, dim: int, descending: bool
) -> tuple[Tensor, Tensor]:
    return sort(ctx, x, dim, descending)


@operator("bucketize.Tensor_out", "bucketize.Scalar_out")
def bucketize(ctx: KernelContext, x: Operand, boundaries: Tensor, as_int32: bool, right: bool) -> Expr:
    """Counts the boundaries that are not above, so NaN lands after the last."""
    require(boundaries.rank == 1, "the boundaries must be a list")
    dtype = comparison_type(x, boundaries)
    values = ctx.expr(ctx.cast(x, dtype)).unsqueeze(-1)
    edges = ctx.expr(boundaries).to(dtype)
    return (~(edges > values if right else edges >= values)).to(ctx.dtype).reduce(Reduction.SUM, [-1])
