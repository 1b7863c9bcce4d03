"""Operators that copy and rearrange tensors. The graph is logical, so memory formats mean nothing to it."""

from functools import partial

from inferd.formats.composites import arranging
from inferd.formats.composites.arranging import iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import frames
from inferd.formats.pte.aten.table import Int, KernelContext, Number, operator, size, sizes
from inferd.formats.pte.memory import RuntimeScalar
from inferd.graph import Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require


@operator("alias_copy.out", "detach_copy.out", "lift_fresh_copy.out", "_conj_physical.out")
@operator("et_copy::_h2d_copy.out", "et_copy::_d2h_copy.out")
def alias(ctx: KernelContext, x: Tensor) -> Tensor:
    return x


@operator("clone.out")
def clone(ctx: KernelContext, x: Tensor, memory_format: int | None) -> Tensor:
    return x


@operator("_to_copy.out", "dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
def to_copy(ctx: KernelContext, x: Tensor, non_blocking: bool, order: list[int] | int | None) -> Tensor:
    return ctx.cast(x)


@operator("copy.out", "copy_")
def copy(ctx: KernelContext, target: Tensor | None, source: Tensor, non_blocking: bool) -> Tensor:
    if target:
        return ctx.builder.broadcast(source, ctx.builder.sizes(target))
    return source if ctx.out.is_dynamic else ctx.builder.broadcast(source, ctx.out.sizes)


@operator("view_copy.out")
def view(ctx: KernelContext, x: Tensor, shape: list[Int]) -> Tensor:
    return ctx.builder.reshape(x, sizes(shape))


@operator("unsqueeze_copy.out")
def unsqueeze(ctx: KernelContext, x: Tensor, dim: int) -> Tensor:
    return ctx.builder.unsqueeze(x, [dim])


@operator("squeeze_copy.dim_out", "squeeze_copy.dims_out")
def squeeze(ctx: KernelContext, x: Tensor, dims: list[int] | int) -> Tensor:
    """An axis that is not of size 1 stays; the result's rank shows whether the free ones go."""
    given = [dims] if isinstance(dims, int) else dims
    axes = [positive_axis(dim, x.rank) for dim in given] if x.rank else []
    ones = [axis for axis in axes if x.shape[axis] == 1]
    free = [axis for axis in axes if x.shape[axis] is None]
    return ctx.builder.squeeze(x, ones if len(ctx.out.sizes) == x.rank - len(ones) else ones + free)


@operator("permute_copy.out")
def permute(ctx: KernelContext, x: Tensor, dims: list[int]) -> Tensor:
    return ctx.builder.transpose(x, [positive_axis(dim, x.rank) for dim in dims])


@operator("transpose_copy.int_out", lifts_scalars=True)
def swap_axes(ctx: KernelContext, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    first = positive_axis(first, x.rank)
    second = positive_axis(second, x.rank)
    order[first] = second
    order[second] = first
    return ctx.builder.transpose(x, order)


@operator("t_copy.out")
def transpose_matrix(ctx: KernelContext, x: Tensor) -> Tensor:
    return x if x.rank < 2 else ctx.builder.transpose(x, (1, 0))


@operator("expand_copy.out")
def expand(ctx: KernelContext, x: Tensor, shape: list[Int], implicit: bool) -> Tensor:
    return ctx.builder.broadcast(x, [1 if wanted == -1 else size(wanted) for wanted in shape])


@operator("repeat.out")
def repeat(ctx: KernelContext, x: Tensor, repeats: list[Int]) -> Tensor:
    require(len(repeats) >= x.rank, "there are fewer repeats than axes")
    return arranging.tile(ctx.builder, ctx.builder.unsqueeze(x, range(len(repeats) - x.rank)), sizes(repeats))


@operator("cat.out")
def concatenate(ctx: KernelContext, parts: list[Tensor], dim: int) -> Tensor:
    require(parts, "it has nothing to join")
    # PyTorch lets a tensor of shape [0] join one of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    return ctx.builder.add(ops.Concat(positive_axis(dim, parts[0].rank)), *map(ctx.cast, parts))


@operator("stack.out")
def stack(ctx: KernelContext, parts: list[Tensor], dim: int) -> Tensor:
    return arranging.stack(ctx.builder, [*map(ctx.cast, parts)], dim)


@operator("slice_copy.Tensor_out")
def take_slice(ctx: KernelContext, x: Tensor, dim: int, start: Int | None, stop: Int | None, step: int) -> Tensor:
    require(step > 0, "the step must be positive")
    return ctx.builder.slice(x, dim, size(start or 0), TO_THE_END if stop is None else size(stop), step)


@operator("narrow_copy.out")
def narrow(ctx: KernelContext, x: Tensor, dim: int, start: Int, length: Int) -> Tensor:
    first = ctx.expr(start)
    total = ctx.length(x, dim)
    first = (first + total).where(first < 0, first)
    stop = first + size(length)
    stop = stop.checked((first >= 0) & (first <= stop) & (stop <= total), "the part is not inside the axis")
    return ctx.builder.slice(x, dim, first.size, stop.size)


@operator("split_with_sizes_copy.out")
def split(ctx: KernelContext, x: Tensor, lengths: list[Int], dim: int) -> list[Tensor]:
    return arranging.split(ctx.builder, x, dim, sizes(lengths))


@operator("split_copy.Tensor_out")
def split_evenly(ctx: KernelContext, x: Tensor, length: Int, dim: int) -> list[Tensor]:
    whole = len(ctx.outputs) - 1
    rest = ctx.length(x, dim) - ctx.expr(length) * whole
    return arranging.split(ctx.builder, x, dim, [*[size(length)] * whole, rest.size])


@operator("unbind_copy.int_out")
def unbind(ctx: KernelContext, x: Tensor, dim: int) -> list[Tensor]:
    return [ctx.builder.squeeze(part, [dim]) for part in split(ctx, x, [1] * len(ctx.outputs), dim)]


@operator("flip.out", lifts_scalars=True)
def flip(ctx: KernelContext, x: Tensor, dims: list[int]) -> Tensor:
    return arranging.reverse(ctx.builder, x, dims)


@operator("roll.out", lifts_scalars=True)
def roll(ctx: KernelContext, x: Tensor, shifts: list[Int], dims: list[int]) -> Tensor:
    builder = ctx.builder
    if not dims:
        return builder.reshape(roll(ctx, builder.reshape(x, [-1]), shifts, [0]), builder.sizes(x))
    require(len(shifts) == len(dims), "it needs one shift for each axis")
    for shift, dim in zip(shifts, dims, strict=True):
        cut = (-ctx.expr(shift) % ctx.length(x, dim).maximum(1)).size
        parts = builder.slice(x, dim, cut, TO_THE_END), builder.slice(x, dim, 0, cut)
        x = builder.add(ops.Concat(positive_axis(dim, x.rank)), *parts)
    return x


def _sides(x: Tensor, amounts: list[Int]) -> tuple[list[Size], list[Size]]:
    """Returns what goes before and after each axis, from pairs that start at the last one."""
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "the padding does not fit the rank")
    every = sizes([*amounts, *[0] * (2 * x.rank - len(amounts))])
    return every[-2::-2], every[::-2]


@operator("constant_pad_nd.out")
def pad_with_value(ctx: KernelContext, x: Tensor, amounts: list[Int], value: Number) -> Tensor:
    return arranging.pad(ctx.builder, x, *_sides(x, amounts), ctx.cast(value))


def _pad_from_itself(mode: ops.PadMode, ctx: KernelContext, x: Tensor, amounts: list[Int]) -> Tensor:
    """What is cropped from one end can still be repeated at the other, so cropping comes last."""
    before, after = ([Expr(ctx.builder, amount) for amount in side] for side in _sides(x, amounts))
    x = arranging.pad(ctx.builder, x, [n.maximum(0).size for n in before], [n.maximum(0).size for n in after], 0, mode)
    return arranging.pad(ctx.builder, x, [n.minimum(0).size for n in before], [n.minimum(0).size for n in after])


for _name, _mode in (("reflection", ops.PadMode.REFLECT), ("replication", ops.PadMode.EDGE)):
    operator(*(f"{_name}_pad{rank}d.out" for rank in (1, 2, 3)))(partial(_pad_from_itself, _mode))


@operator("tril.out")
def lower_triangle(ctx: KernelContext, x: Tensor, diagonal: Int) -> Expr:
    rows, columns = (iota(ctx.builder, ctx.builder.size(x, axis), axis, 2) for axis in (-2, -1))
    return ctx.expr(x).where(columns - rows <= size(diagonal), ctx.cast(0))


@operator("diagonal_copy.out")
def diagonal(ctx: KernelContext, x: Tensor, offset: int, first: int, second: int) -> Expr:
    builder = ctx.builder
    axes = (positive_axis(first, x.rank), positive_axis(second, x.rank))
    matrices = builder.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    rows = ctx.length(x, first)
    columns = ctx.length(x, second)
    top = max(-offset, 0)
    left = max(offset, 0)
    indices = iota(builder, (rows - top).minimum(columns - left).maximum(0).size)
    flat = ctx.expr(matrices).reshape([*builder.sizes(matrices)[:-2], (rows * columns).size])
    return flat.take(-1, (indices + top) * columns + indices + left)


@operator("unfold_copy.out")
def unfold(ctx: KernelContext, x: Tensor, dim: int, length: int, step: int) -> Tensor:
    builder = ctx.builder
    if not x.rank:
        return builder.slice(builder.reshape(x, [1]), 0, 0, length)
    require(length >= 0 and step > 0, "the length must not be negative, and the step must be positive")
    slack = ctx.length(x, dim) - length
    count = slack.checked(slack >= 0, "the window is longer than the axis") // step + 1
    windows = frames(builder, x, dim, count.size, length, step)
    return move_axis(builder, windows, positive_axis(dim, x.rank) + 1, -1)


def _as_stored(ctx: KernelContext, x: Tensor) -> Tensor:
    return ctx.builder.reshape(ctx.builder.transpose(x, ctx.memory_order), [-1])


@operator("as_strided_copy.out")
def as_strided(ctx: KernelContext, x: Tensor, shape: list[Int], strides: list[Int], offset: Int | None) -> Tensor:
    builder = ctx.builder
    stored = _as_stored(ctx, x)
    require(len(shape) == len(strides), "it needs one stride for each axis")
    is_dense = all(
        length == 1 or stride == builder.product(sizes(shape[axis + 1 :]))
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    )
    if is_dense:
        return builder.reshape(narrow(ctx, stored, 0, offset or 0, _count(ctx, shape)), sizes(shape))
    positions = ctx.expr(offset or 0)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        positions += iota(builder, size(length), axis, len(shape)) * size(stride)
    return builder.add(ops.Gather(0, wrap_negative=False), stored, positions.tensor)


def _count(ctx: KernelContext, shape: list[Int]) -> Int:
    count = ctx.builder.product(sizes(shape))
    return count if isinstance(count, int) else RuntimeScalar(count)


@operator("resize.out")
def resize(ctx: KernelContext, x: Tensor, shape: list[Int], memory_format: int | None) -> Tensor:
    """PyTorch leaves new elements undefined; here they are zeros."""
    if memory_format:
        raise UnsupportedError("a memory format")
    stored = _as_stored(ctx, x)
    growth = ctx.expr(_count(ctx, shape)) - ctx.length(stored, 0)
    return ctx.builder.reshape(arranging.pad_axis(ctx.builder, stored, 0, 0, growth.size), sizes(shape))
