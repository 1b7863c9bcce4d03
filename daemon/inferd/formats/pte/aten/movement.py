"""Operators that copy and rearrange tensors. The graph is logical, so memory formats mean nothing to it."""

from functools import partial

from inferd.formats.composites import arranging
from inferd.formats.composites.arranging import iota, move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import frames
from inferd.formats.pte.aten.table import Call, Int, Number, operator, size, sizes
from inferd.formats.pte.memory import Symbolic
from inferd.graph import Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require


@operator("alias_copy.out", "detach_copy.out", "lift_fresh_copy.out", "_conj_physical.out")
@operator("et_copy::_h2d_copy.out", "et_copy::_d2h_copy.out")
def alias(call: Call, x: Tensor) -> Tensor:
    return x


@operator("clone.out")
def clone(call: Call, x: Tensor, memory_format: int | None) -> Tensor:
    return x


@operator("_to_copy.out", "dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
def to_copy(call: Call, x: Tensor, non_blocking: bool, order: list[int] | int | None) -> Tensor:
    return call.cast(x)


@operator("copy.out", "copy_")
def copy(call: Call, target: Tensor | None, source: Tensor, non_blocking: bool) -> Tensor:
    if target:
        return call.builder.broadcast(source, call.builder.sizes(target))
    return source if call.out.is_dynamic else call.builder.broadcast(source, call.out.sizes)


@operator("view_copy.out")
def view(call: Call, x: Tensor, shape: list[Int]) -> Tensor:
    return call.builder.reshape(x, sizes(shape))


@operator("unsqueeze_copy.out")
def unsqueeze(call: Call, x: Tensor, dim: int) -> Tensor:
    return call.builder.unsqueeze(x, [dim])


@operator("squeeze_copy.dim_out", "squeeze_copy.dims_out")
def squeeze(call: Call, x: Tensor, dims: list[int] | int) -> Tensor:
    """An axis that is not of size 1 stays; the result's rank shows whether the free ones go."""
    given = [dims] if isinstance(dims, int) else dims
    axes = [positive_axis(dim, x.rank) for dim in given] if x.rank else []
    ones = [axis for axis in axes if x.shape[axis] == 1]
    free = [axis for axis in axes if x.shape[axis] is None]
    return call.builder.squeeze(x, ones if len(call.out.sizes) == x.rank - len(ones) else ones + free)


@operator("permute_copy.out")
def permute(call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return call.builder.transpose(x, [positive_axis(dim, x.rank) for dim in dims])


@operator("transpose_copy.int_out", lifts_scalars=True)
def swap_axes(call: Call, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    first = positive_axis(first, x.rank)
    second = positive_axis(second, x.rank)
    order[first] = second
    order[second] = first
    return call.builder.transpose(x, order)


@operator("t_copy.out")
def transpose_matrix(call: Call, x: Tensor) -> Tensor:
    return x if x.rank < 2 else call.builder.transpose(x, (1, 0))


@operator("expand_copy.out")
def expand(call: Call, x: Tensor, shape: list[Int], implicit: bool) -> Tensor:
    return call.builder.broadcast(x, [1 if wanted == -1 else size(wanted) for wanted in shape])


@operator("repeat.out")
def repeat(call: Call, x: Tensor, repeats: list[Int]) -> Tensor:
    require(len(repeats) >= x.rank, "there are fewer repeats than axes")
    return arranging.tile(call.builder, call.builder.unsqueeze(x, range(len(repeats) - x.rank)), sizes(repeats))


@operator("cat.out")
def concatenate(call: Call, parts: list[Tensor], dim: int) -> Tensor:
    require(parts, "it has nothing to join")
    # PyTorch lets a tensor of shape [0] join one of any rank.
    parts = [part for part in parts if part.shape != (0,)] or parts
    return call.builder.add(ops.Concat(positive_axis(dim, parts[0].rank)), *map(call.cast, parts))


@operator("stack.out")
def stack(call: Call, parts: list[Tensor], dim: int) -> Tensor:
    return arranging.stack(call.builder, [*map(call.cast, parts)], dim)


@operator("slice_copy.Tensor_out")
def take_slice(call: Call, x: Tensor, dim: int, start: Int | None, stop: Int | None, step: int) -> Tensor:
    require(step > 0, "the step must be positive")
    return call.builder.slice(x, dim, size(start or 0), TO_THE_END if stop is None else size(stop), step)


@operator("narrow_copy.out")
def narrow(call: Call, x: Tensor, dim: int, start: Int, length: Int) -> Tensor:
    first = call.expr(start)
    total = call.length(x, dim)
    first = (first + total).where(first < 0, first)
    stop = first + size(length)
    stop = stop.checked((first >= 0) & (first <= stop) & (stop <= total), "the part is not inside the axis")
    return call.builder.slice(x, dim, first.size, stop.size)


@operator("split_with_sizes_copy.out")
def split(call: Call, x: Tensor, lengths: list[Int], dim: int) -> list[Tensor]:
    return arranging.split(call.builder, x, dim, sizes(lengths))


@operator("split_copy.Tensor_out")
def split_evenly(call: Call, x: Tensor, length: Int, dim: int) -> list[Tensor]:
    whole = len(call.outputs) - 1
    rest = call.length(x, dim) - call.expr(length) * whole
    return arranging.split(call.builder, x, dim, [*[size(length)] * whole, rest.size])


@operator("unbind_copy.int_out")
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [call.builder.squeeze(part, [dim]) for part in split(call, x, [1] * len(call.outputs), dim)]


@operator("flip.out", lifts_scalars=True)
def flip(call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return arranging.reverse(call.builder, x, dims)


@operator("roll.out", lifts_scalars=True)
def roll(call: Call, x: Tensor, shifts: list[Int], dims: list[int]) -> Tensor:
    builder = call.builder
    if not dims:
        return builder.reshape(roll(call, builder.reshape(x, [-1]), shifts, [0]), builder.sizes(x))
    require(len(shifts) == len(dims), "it needs one shift for each axis")
    for shift, dim in zip(shifts, dims, strict=True):
        cut = (-call.expr(shift) % call.length(x, dim).maximum(1)).size
        parts = builder.slice(x, dim, cut, TO_THE_END), builder.slice(x, dim, 0, cut)
        x = builder.add(ops.Concat(positive_axis(dim, x.rank)), *parts)
    return x


def _sides(x: Tensor, amounts: list[Int]) -> tuple[list[Size], list[Size]]:
    """Returns what goes before and after each axis, from pairs that start at the last one."""
    require(len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank, "the padding does not fit the rank")
    every = sizes([*amounts, *[0] * (2 * x.rank - len(amounts))])
    return every[-2::-2], every[::-2]


@operator("constant_pad_nd.out")
def pad_with_value(call: Call, x: Tensor, amounts: list[Int], value: Number) -> Tensor:
    return arranging.pad(call.builder, x, *_sides(x, amounts), call.cast(value))


def _pad_from_itself(mode: ops.PadMode, call: Call, x: Tensor, amounts: list[Int]) -> Tensor:
    """What is cropped from one end can still be repeated at the other, so cropping comes last."""
    before, after = ([Expr(call.builder, amount) for amount in side] for side in _sides(x, amounts))
    x = arranging.pad(call.builder, x, [n.maximum(0).size for n in before], [n.maximum(0).size for n in after], 0, mode)
    return arranging.pad(call.builder, x, [n.minimum(0).size for n in before], [n.minimum(0).size for n in after])


for _name, _mode in (("reflection", ops.PadMode.REFLECT), ("replication", ops.PadMode.EDGE)):
    operator(*(f"{_name}_pad{rank}d.out" for rank in (1, 2, 3)))(partial(_pad_from_itself, _mode))


@operator("tril.out")
def lower_triangle(call: Call, x: Tensor, diagonal: Int) -> Expr:
    rows, columns = (iota(call.builder, call.builder.size(x, axis), axis, 2) for axis in (-2, -1))
    return call.expr(x).where(columns - rows <= size(diagonal), call.cast(0))


@operator("diagonal_copy.out")
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Expr:
    builder = call.builder
    axes = (positive_axis(first, x.rank), positive_axis(second, x.rank))
    matrices = builder.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    rows = call.length(x, first)
    columns = call.length(x, second)
    top = max(-offset, 0)
    left = max(offset, 0)
    steps = iota(builder, (rows - top).minimum(columns - left).maximum(0).size)
    flat = call.expr(matrices).reshape([*builder.sizes(matrices)[:-2], (rows * columns).size])
    return flat.take(-1, (steps + top) * columns + steps + left)


@operator("unfold_copy.out")
def unfold(call: Call, x: Tensor, dim: int, length: int, step: int) -> Tensor:
    builder = call.builder
    if not x.rank:
        return builder.slice(builder.reshape(x, [1]), 0, 0, length)
    require(length >= 0 and step > 0, "the length must not be negative, and the step must be positive")
    slack = call.length(x, dim) - length
    count = slack.checked(slack >= 0, "the window is longer than the axis") // step + 1
    windows = frames(builder, x, dim, count.size, length, step)
    return move_axis(builder, windows, positive_axis(dim, x.rank) + 1, -1)


def _as_stored(call: Call, x: Tensor) -> Tensor:
    return call.builder.reshape(call.builder.transpose(x, call.memory_order), [-1])


@operator("as_strided_copy.out")
def as_strided(call: Call, x: Tensor, shape: list[Int], strides: list[Int], offset: Int | None) -> Tensor:
    builder = call.builder
    stored = _as_stored(call, x)
    require(len(shape) == len(strides), "it needs one stride for each axis")
    is_dense = all(
        length == 1 or stride == builder.product(sizes(shape[axis + 1 :]))
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    )
    if is_dense:
        return builder.reshape(narrow(call, stored, 0, offset or 0, _count(call, shape)), sizes(shape))
    positions = call.expr(offset or 0)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        positions += iota(builder, size(length), axis, len(shape)) * size(stride)
    return builder.add(ops.Gather(0, wrap_negative=False), stored, positions.tensor)


def _count(call: Call, shape: list[Int]) -> Int:
    count = call.builder.product(sizes(shape))
    return count if isinstance(count, int) else Symbolic(count)


@operator("resize.out")
def resize(call: Call, x: Tensor, shape: list[Int], memory_format: int | None) -> Tensor:
    """PyTorch leaves new elements undefined; here they are zeros."""
    if memory_format:
        raise UnsupportedError("a memory format")
    stored = _as_stored(call, x)
    growth = call.expr(_count(call, shape)) - call.length(stored, 0)
    return call.builder.reshape(arranging.pad_axis(call.builder, stored, 0, 0, growth.size), sizes(shape))
