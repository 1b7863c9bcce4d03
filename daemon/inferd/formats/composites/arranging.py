"""Making, joining, cutting and reordering tensors. Axes may count from the end, and sizes may be free."""

from collections.abc import Sequence
from itertools import pairwise

from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size, scalar
from inferd.graph.shapes import positive_axis, require


def iota(builder: GraphBuilder, count: Size, axis: int = 0, rank: int = 1) -> Expr:
    """Returns 0, 1, 2 and so on in int64, along one axis of `rank`; the others have a size of 1."""
    row = Expr(builder, 0).add(ops.Range(), count, 1)
    return row.reshape([count if at == positive_axis(axis, rank) else 1 for at in range(rank)])


def full(builder: GraphBuilder, sizes: Sequence[Size], value: float, dtype: ElementType) -> Tensor:
    return builder.broadcast(scalar(value, dtype), sizes)


def elements(builder: GraphBuilder, sizes: Tensor) -> list[Size]:
    """Returns the integers in a short list, each as a number where it is known."""
    known = sizes.integers()
    require(known is not None, f"{sizes} must be a few integers, whose number is known")
    flat = Expr(builder, sizes).reshape([-1])
    return [flat.take(0, at).size if value is None else value for at, value in enumerate(known or ())]


def move_axis(builder: GraphBuilder, x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(positive_axis(target, x.rank), order.pop(positive_axis(source, x.rank)))
    return builder.transpose(x, order)


def stack(builder: GraphBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    require(parts, "it has nothing to join")
    op = ops.Concat(positive_axis(axis, parts[0].rank + 1))
    return builder.add(op, *(builder.unsqueeze(part, [axis]) for part in parts))


def split(builder: GraphBuilder, x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    """Splits `x` along an axis. The lengths must add up to the size of the axis."""
    edges = [Expr(builder, 0)]
    fits = Expr(builder, scalar(True, ElementType.BOOL))
    for length in lengths:
        edges.append(edges[-1] + length)
        fits &= edges[-1] >= edges[-2]
    fits &= edges[-1].equal(builder.size(x, axis))
    # Every part depends on the check through a bound. There it is arithmetic on sizes, and splits no driver's
    # partition.
    end = edges[-1].checked(fits, "the lengths of the parts do not add up to the axis")
    axis = positive_axis(axis, x.rank)
    sizes = builder.sizes(x)
    whole = x if end.tensor.is_constant else builder.slice(x, axis, 0, end.size)
    parts = [builder.slice(whole, axis, start.size, stop.size) for start, stop in pairwise(edges)]
    if whole.is_fixed and all(isinstance(length, int) for length in lengths):
        return parts
    # These reshapes only state the lengths, which a slice of a free axis does not know.
    shapes = ([*sizes[:axis], length, *sizes[axis + 1 :]] for length in lengths)
    return [*map(builder.reshape, parts, shapes)]


def reverse(builder: GraphBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    op = ops.Slice(tuple(positive_axis(axis, x.rank) for axis in axes), (-1,) * len(axes))
    return builder.add(op, x, builder.pack([-1] * len(axes)), builder.pack([-TO_THE_END] * len(axes))) if axes else x


def reverse_sequences(builder: GraphBuilder, x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverses the first `lengths[b]` time steps of each entry of the batch."""
    batch_axis = positive_axis(batch_axis, x.rank)
    time_axis = positive_axis(time_axis, x.rank)
    require(batch_axis != time_axis and lengths.rank == 1, "it needs two axes, and a list of lengths")
    time_steps = builder.size(x, time_axis)
    ends = Expr(builder, lengths).to(ElementType.INT64)
    ends = ends.checked((ends >= 0) & (ends <= time_steps), "a length is out of range")
    ends = ends.reshape([builder.size(x, axis) if axis == batch_axis else 1 for axis in range(x.rank)])
    time = iota(builder, time_steps, time_axis, x.rank)
    sources = (ends - 1 - time).where(time < ends, time).tensor
    return builder.add(ops.GatherElements(time_axis), x, builder.broadcast(sources, builder.sizes(x)))


def tile(builder: GraphBuilder, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    require(len(repeats) == x.rank, "it needs one count for each axis")
    for axis, count in enumerate(repeats):
        if count != 1:
            sizes = builder.sizes(x)
            copies = builder.broadcast(builder.unsqueeze(x, [axis]), [*sizes[:axis], count, *sizes[axis:]])
            x = builder.reshape(copies, [*sizes[:axis], builder.product([count, sizes[axis]]), *sizes[axis + 1 :]])
    return x


def pad(
    builder: GraphBuilder,
    x: Tensor,
    before: Sequence[Size],
    after: Sequence[Size],
    value: Tensor | float = 0,
    mode: ops.PadMode = ops.PadMode.CONSTANT,
) -> Tensor:
    """Pads `x`, with one amount for each axis in `before` and `after`. `value` is a real value, not a stored one.

    A negative amount crops. Cropping comes last in the constant mode, and first in the others.
    """
    require(len(before) == len(after) == x.rank, "it needs two amounts for each axis")
    if mode is ops.PadMode.CONSTANT:
        return _cropped(builder, _grown(builder, x, before, after, value, mode), before, after)
    return _grown(builder, _cropped(builder, x, before, after), before, after, value, mode)


def _cropped(builder: GraphBuilder, x: Tensor, before: Sequence[Size], after: Sequence[Size]) -> Tensor:
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        if any(isinstance(amount, Tensor) or amount < 0 for amount in (first, last)):
            start = (-Expr(builder, first)).maximum(0)
            stop = Expr(builder, last).minimum(0) + builder.size(x, axis)
            stop = stop.checked(start <= stop, "negative padding takes more than the axis has")
            x = builder.slice(x, axis, start.size, stop.size)
    return x


def _grown(
    builder: GraphBuilder,
    x: Tensor,
    before: Sequence[Size],
    after: Sequence[Size],
    value: Tensor | float,
    mode: ops.PadMode,
) -> Tensor:
    sizes = [Expr(builder, amount).maximum(0).size for amount in (*before, *after)]
    if all(size == 0 for size in sizes):
        return x
    amounts = builder.pack(sizes)
    if mode is not ops.PadMode.CONSTANT:
        return builder.add(ops.Pad(mode=mode), x, amounts)
    if not isinstance(value, Tensor):
        return builder.add(ops.Pad(value), x, amounts)
    value = builder.reshape(value, [])
    if value.is_constant:
        number = value.real_value().item()
        return builder.add(ops.Pad(float(number) if value.real_type.is_float else int(number)), x, amounts)
    inside = builder.add(ops.Pad(), full(builder, builder.sizes(x), True, ElementType.BOOL), amounts)
    return builder.add(ops.Where(), inside, builder.add(ops.Pad(), x, amounts), value, encoding=x.encoding)


def pad_axis(builder: GraphBuilder, x: Tensor, axis: int, before: Size, after: Size, value: float = 0) -> Tensor:
    axis = positive_axis(axis, x.rank)
    first, last = ([amount if at == axis else 0 for at in range(x.rank)] for amount in (before, after))
    return pad(builder, x, first, last, value)


def dilate(builder: GraphBuilder, x: Tensor, axis: int, factor: int, value: Tensor | float = 0) -> Tensor:
    """Puts `factor - 1` of the value between neighbours."""
    require(factor > 0, "a dilation must be positive")
    if factor == 1:
        return x
    axis = positive_axis(axis, x.rank)
    sizes = builder.sizes(x)
    gaps = [(factor - 1) * (at == axis + 1) for at in range(x.rank + 1)]
    spaced = pad(builder, builder.unsqueeze(x, [axis + 1]), [0] * len(gaps), gaps, value)
    sizes[axis] = builder.product([sizes[axis], factor])
    return builder.slice(builder.reshape(spaced, sizes), axis, 0, 1 - factor)
