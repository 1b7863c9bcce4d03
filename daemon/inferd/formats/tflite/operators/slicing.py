"""Operators that cut tensors, or write into a part of one."""

from collections.abc import Iterator
from typing import NamedTuple

from inferd.formats.composites.arranging import iota, split, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import positive_axis, require


class _Cut(NamedTuple):
    """The bounds of a slice along one axis."""

    axis: int
    start: Size
    stop: Size
    step: int = 1


def _sliced(builder: GraphBuilder, x: Tensor, cuts: list[_Cut]) -> Tensor:
    """Slices `x`. Axes that stay whole are left out, so that their sizes stay known."""
    cuts = [cut for cut in cuts if cut[1:] not in ((0, TO_THE_END, 1), (0, x.shape[cut.axis], 1))]
    if not cuts:
        return x
    axes, starts, stops, steps = zip(*cuts, strict=True)
    return builder.add(ops.Slice(axes, steps), x, builder.pack(starts), builder.pack(stops))


@operator("SLICE")
def _slice(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.copied(0)
    starts = node.sizes(1)
    lengths = node.sizes(2)
    require(len(starts) == len(lengths) == x.rank, "it needs a start and a size for each axis")
    cuts = []
    sizes = []
    for axis, (first, length, size) in enumerate(zip(starts, lengths, builder.sizes(x), strict=True)):
        if (first, length) == (0, -1):
            sizes.append(size)
            continue
        start = Expr(builder, first)
        count = Expr(builder, length)
        if isinstance(length, Tensor) or length == -1:
            count = (size - start).where(count.equal(-1), count)
        stop = start + count
        stop = stop.checked((start >= 0) & (count >= 0) & (stop <= size), "the slice does not fit the input")
        cuts.append(_Cut(axis, first, stop.size))
        sizes.append(count.size)
    return builder.reshape(_sliced(builder, x, cuts), sizes)


def _entries(node: TfliteNode, count: int) -> Iterator[int | None]:
    """Yields the positions in the lists of bounds, with None for each axis of the input that stays whole."""
    ellipses = [at for at in range(count) if node.options["ellipsis_mask"] >> at & 1]
    new_axes = [at for at in range(count) if node.options["new_axis_mask"] >> at & 1 and at not in ellipses]
    whole = node.input(0).rank - (count - len(ellipses) - len(new_axes))
    require(len(ellipses) <= 1 and whole >= 0, "it has two ellipses, or more bounds than the input has axes")
    gap = ellipses[0] if ellipses else count
    yield from (*range(gap), *[None] * whole, *range(gap + 1, count))


@operator("STRIDED_SLICE")
def _strided_slice(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.copied(0)
    starts = node.sizes(1)
    stops = node.sizes(2)
    steps = node.constants(3, "strides")
    require(len(starts) == len(stops) == len(steps) and 0 not in steps, "it needs bounds and a stride that is not 0")
    cuts: list[_Cut] = []
    picks: list[tuple[int, Size]] = []
    new_axes: list[int] = []
    axis = 0
    for at in _entries(node, len(steps)):
        if at is not None:
            masks = {
                name for name in ("begin", "end", "new_axis", "shrink_axis") if node.options[f"{name}_mask"] >> at & 1
            }
            if "new_axis" in masks:
                new_axes.append(axis - len(picks) + len(new_axes))
                continue
            start = starts[at]
            stop = stops[at]
            step = steps[at]
            if "begin" in masks:
                start = 0 if step > 0 else -1
            if "shrink_axis" in masks:
                picks.append((axis, start))
            elif node.options["offset"]:
                cuts.append(_cut_by_length(builder, x, _Cut(axis, start, stop, step), "end" in masks))
            else:
                if "end" in masks:
                    stop = TO_THE_END if step > 0 else -TO_THE_END
                cuts.append(_Cut(axis, start, stop, step))
        axis += 1
    result = Expr(builder, _sliced(builder, x, cuts))
    for axis, index in reversed(picks):
        result = result.take(axis, index)
    return builder.unsqueeze(result.tensor, new_axes) if new_axes else result.tensor


def _cut_by_length(builder: GraphBuilder, x: Tensor, cut: _Cut, is_open: bool) -> _Cut:
    """With `offset`, the stop is a distance from the start."""
    if is_open:
        raise UnsupportedError("both offset and end_mask")
    size = builder.size(x, cut.axis)
    start = Expr(builder, cut.start)
    start = (start + size).where(start < 0, start)
    stop = start + cut.stop
    fits = (start >= 0) & (stop >= 0) & (start.maximum(stop) <= size)
    return cut._replace(start=start.size, stop=stop.checked(fits, "the slice does not fit the input").size)


def _count(node: TfliteNode) -> int:
    require(node.options["count"] == len(node.operator.outputs) > 0, "its count is not the number of its outputs")
    return node.options["count"]


@operator("SPLIT")
def _split(node: TfliteNode) -> list[Tensor]:
    x = node.input(1)
    count = _count(node)
    axis = node.axis(0, x.rank)
    return split(node.builder, x, axis, [(Expr(node.builder, node.builder.size(x, axis)) // count).size] * count)


@operator("SPLIT_V")
def _split_v(node: TfliteNode) -> list[Tensor]:
    builder = node.builder
    x = node.input(0)
    given = node.input(1)
    axis = node.axis(2, x.rank)
    count = _count(node)
    # One length may be -1, for what the others leave.
    lengths = Expr(builder, given).reshape([count]).to(ElementType.INT64)
    rest = builder.size(x, axis) - (lengths.reduce(ops.Reduction.SUM, [0]) + 1)
    parts = [lengths.take(0, at) for at in range(count)]
    is_plain = [part.tensor.is_constant and part.size != -1 for part in parts]
    sizes = [part if plain else rest.where(part.equal(-1), part) for part, plain in zip(parts, is_plain, strict=True)]
    return split(builder, x, axis, [size.size for size in sizes])


@operator("UNPACK")
def _unpack(node: TfliteNode) -> list[Expr]:
    x = node.input(0)
    count = _count(node)
    axis = positive_axis(node.options["axis"], x.rank)
    sizes = node.builder.sizes(x)
    whole = node.expr(0).reshape([*sizes[:axis], count, *sizes[axis + 1 :]])
    return [whole.take(axis, index) for index in range(count)]


@operator("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(node: TfliteNode) -> Tensor:
    """Starts are moved so that the update fits."""
    builder = node.builder
    x = node.copied(0)
    update = node.copied(1)
    starts = node.sizes(2)
    require(len(starts) == x.rank == update.rank, "it needs a start for each axis, and an update of the same rank")
    partial = [axis for axis in range(x.rank) if x.shape[axis] is None or x.shape[axis] != update.shape[axis]]
    if not partial:
        return update
    depth = partial[-1] + 1
    columns = []
    sizes = builder.sizes(update)[:depth]
    for axis, size in enumerate(sizes):
        start = Expr(builder, starts[axis]).minimum(Expr(builder, builder.size(x, axis)) - size).maximum(0)
        columns.append(builder.broadcast((iota(builder, size, axis, depth) + start).tensor, sizes))
    return builder.add(ops.ScatterNd(wrap_negative=False), x, stack(builder, columns, -1), update)
