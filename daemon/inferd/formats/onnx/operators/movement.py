"""Operators that cut, join, pad and reorder."""

from collections.abc import Sequence

from inferd.formats.composites import arranging, blocks
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.lists import all_known, by_axis, integer_list, positive_axes, rearranged
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END, Size, scalar
from inferd.graph.shapes import positive_axis, require

_DEPTH_FIRST = {"DCR": True, "CRD": False}


@operator("Transpose")
def _transpose(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    order = node.integers("perm", range(x.rank)[::-1])
    return rearranged(builder, x, lambda x: builder.transpose(x, order))


def concatenate(builder: GraphBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    require(parts, "it has nothing to join")
    axis = positive_axis(axis, parts[0].rank)
    # Exporters give a part that is empty along the axis any sizes in the others.
    filled = [x for x in parts if x.encoding != parts[0].encoding or x.shape[axis : axis + 1] != (0,)] or parts
    return filled[0] if len(filled) == 1 else builder.add(ops.Concat(axis), *filled)


@operator("Concat")
def _concat(node: OnnxNode) -> Tensor:
    return concatenate(node.builder, node.inputs(), node.integer("axis"))


@operator("Split")
def _split(node: OnnxNode) -> list[Tensor]:
    builder = node.builder
    x = node.input(0)
    axis = node.integer("axis", 0)
    count = node.output_count
    lengths = integer_list(node, "split", 1, 13, ())
    require(count and node.integer("num_outputs", count) == count, "num_outputs is not the number of outputs")
    if not lengths:
        size = Expr(builder, builder.size(x, axis))
        each = (size + (count - 1)) // count
        last = size - each * (count - 1) if node.opset >= 18 else each
        lengths = [*[each.size] * (count - 1), last.size]
    require(len(lengths) == count, f"it has {len(lengths)} lengths for {count} outputs")
    return arranging.split(builder, x, axis, lengths)


@operator("Slice")
def _slice(node: OnnxNode) -> Tensor:
    starts = integer_list(node, "starts", 1, 10)
    stops = integer_list(node, "ends", 2, 10)
    axes = integer_list(node, "axes", 3, 10, range(len(starts)))
    steps = integer_list(node, "steps", 4, 10, [1] * len(starts))
    return sliced(node.builder, node.input(0), starts, stops, axes, steps)


def sliced(
    builder: GraphBuilder, x: Tensor, starts: list[Size], stops: list[Size], axes: list[Size], steps: list[Size]
) -> Tensor:
    require(len(starts) == len(stops) == len(axes) == len(steps), "its lists differ in length")
    if (known_axes := all_known(axes)) is None:
        known_axes = [*range(x.rank)]
        starts = by_axis(builder, axes, starts, [0] * x.rank)
        stops = by_axis(builder, axes, stops, [TO_THE_END] * x.rank)
        steps = by_axis(builder, axes, steps, [1] * x.rank) if any(step != 1 for step in steps) else [1] * x.rank
    known_axes = positive_axes(known_axes, x.rank)
    if (known_steps := all_known(steps)) is None:
        for axis, start, stop, step in zip(known_axes, starts, stops, steps, strict=True):
            x = builder.add(ops.Gather(axis), x, _positions(builder, builder.size(x, axis), start, stop, step))
        return x
    for at, (axis, step) in enumerate(zip(known_axes, known_steps, strict=True)):
        if step < 0 and starts[at] != -1:  # a start before the axis is its first element here, and nothing in Python
            starts[at] = Expr(builder, starts[at]).maximum(-Expr(builder, builder.size(x, axis))).size
    op = ops.Slice(tuple(known_axes), tuple(known_steps))
    bounds = (builder.pack(starts), builder.pack(stops))
    return rearranged(builder, x, lambda x: builder.add(op, x, *bounds)) if known_axes else x


def _positions(builder: GraphBuilder, size: Size, start: Size, stop: Size, step: Size) -> Tensor:
    """Returns the indices that a slice takes of an axis, for a step that may be known only at run time."""
    length = Expr(builder, size)
    stride = Expr(builder, step)
    back = (stride < 0).to(ElementType.INT64)
    first, last = ((x + length).where(x < 0, x) for x in (Expr(builder, start), Expr(builder, stop)))
    first = first.maximum(0).minimum(length - back)
    last = last.maximum(-back).minimum(length - back)
    return first.add(ops.Range(), last, stride).tensor


@operator("Pad")
def _pad(node: OnnxNode) -> Tensor:
    builder = node.builder
    x = node.input(0)
    modes = {name: ops.PadMode(name) for name in ("constant", "edge", "reflect", "wrap")}
    mode = node.one_of("mode", "constant", modes)
    amounts = integer_list(node, "pads", 1, 11)
    axes = integer_list(node, "axes", 3, 0, range(x.rank))
    before = by_axis(builder, axes, amounts[: len(axes)], [0] * x.rank)
    after = by_axis(builder, axes, amounts[len(axes) :], [0] * x.rank)
    value = scalar(node.real("value", 0.0), x.real_type) if node.opset < 11 else node.optional(2)
    return arranging.pad(builder, x, before, after, value if value and 0 not in value.shape else 0, mode)


@operator("Tile")
def _tile(node: OnnxNode) -> Tensor:
    return arranging.tile(node.builder, node.input(0), integer_list(node, "repeats", 1))


@operator("ReverseSequence")
def _reverse_sequence(node: OnnxNode) -> Tensor:
    axes = node.integer("batch_axis", 1), node.integer("time_axis", 0)
    return arranging.reverse_sequences(node.builder, node.input(0), node.input(1), *axes)


@operator("DepthToSpace")
def _depth_to_space(node: OnnxNode) -> Tensor:
    block = node.integer("blocksize")
    depth_first = node.one_of("mode", "DCR", _DEPTH_FIRST)
    return blocks.depth_to_space(node.builder, node.input(0), block, channels_first=True, depth_first=depth_first)


@operator("SpaceToDepth")
def _space_to_depth(node: OnnxNode) -> Tensor:
    block = node.integer("blocksize")
    depth_first = node.one_of("mode", "DCR", _DEPTH_FIRST)
    return blocks.space_to_depth(node.builder, node.input(0), block, channels_first=True, depth_first=depth_first)
