"""Operators that join, pad and rearrange."""

from inferd.formats.composites import arranging, blocks
from inferd.formats.composites.expression import Expr
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.tensor_lists import written_item
from inferd.graph import Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import inverse_permutation, positive_axis, require

_MIRRORS = (ops.PadMode.REFLECT, ops.PadMode.SYMMETRIC)


@operator("TRANSPOSE")
def _transpose(node: TfliteNode) -> Tensor:
    x = node.copied(0)
    return node.builder.transpose(x, [positive_axis(axis, x.rank) for axis in node.constants(1, "a permutation")])


@operator("CONCATENATION")
def _concatenation(node: TfliteNode) -> Tensor:
    if node.activation != ops.UNBOUNDED:
        raise UnsupportedError("a fused activation")
    if updated := written_item(node):
        return updated
    parts = []
    for at, part in enumerate(node.inputs):
        is_requantized = part.quantization and node.encoding.quantization
        parts.append(node.builder.convert(part, node.encoding) if is_requantized else node.copied(at))
    return node.builder.add(ops.Concat(positive_axis(node.options["axis"], parts[0].rank)), *parts)


@operator("PACK")
def _pack(node: TfliteNode) -> Tensor:
    require(node.options["count"] == len(node.inputs), "its count is not the number of its inputs")
    return arranging.stack(node.builder, [*map(node.copied, range(len(node.values)))], node.options["axis"])


@operator("TILE")
def _tile(node: TfliteNode) -> Tensor:
    return arranging.tile(node.builder, node.copied(0), node.sizes(1))


@operator("REVERSE_V2")
def _reverse(node: TfliteNode) -> Tensor:
    return arranging.reverse(node.builder, node.copied(0), node.constants(1, "axes"))


@operator("REVERSE_SEQUENCE")
def _reverse_sequence(node: TfliteNode) -> Tensor:
    axes = node.options["batch_dim"], node.options["seq_dim"]
    return arranging.reverse_sequences(node.builder, node.copied(0), node.input(1), *axes)


def _amounts(node: TfliteNode, position: int, axes: int) -> tuple[list[Size], list[Size]]:
    """Returns what goes before each axis, and what goes after."""
    amounts = node.sizes(position)
    require(len(amounts) == 2 * axes, "it needs two amounts for each axis")
    require(all(isinstance(amount, Tensor) or amount >= 0 for amount in amounts), "an amount is negative")
    return amounts[0::2], amounts[1::2]


def _padded(node: TfliteNode, x: Tensor, op: ops.Pad, before: list[Size], after: list[Size]) -> Tensor:
    return node.builder.add(op, x, node.builder.pack([*before, *after]))


@operator("PAD", "PADV2")
def _pad(node: TfliteNode) -> Tensor:
    builder = node.builder
    x = node.copied(0)
    before, after = _amounts(node, 1, x.rank)
    if not node.optional(2):
        return _padded(node, x, ops.Pad(), before, after)
    value = builder.reshape(node.copied(2), [])
    if value.is_constant:
        number = value.real_value().item()
        return _padded(node, x, ops.Pad(float(number) if x.real_type.is_float else int(number)), before, after)
    return arranging.pad(builder, x, before, after, value)


@operator("MIRROR_PAD")
def _mirror_pad(node: TfliteNode) -> Tensor:
    x = node.copied(0)
    mode = item(_MIRRORS, node.options["mode"], "mode of mirroring")
    return _padded(node, x, ops.Pad(mode=mode), *_amounts(node, 1, x.rank))


@operator("DILATE")
def _dilate(node: TfliteNode) -> Tensor:
    x = node.copied(0)
    factors = node.constants(1, "dilations")
    require(len(factors) == x.rank, "it needs one dilation for each axis")
    for axis, factor in enumerate(factors):
        x = arranging.dilate(node.builder, x, axis, factor, node.copied(2))
    return x


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(node: TfliteNode) -> Tensor:
    rearrange = blocks.depth_to_space if node.operator.name == "DEPTH_TO_SPACE" else blocks.space_to_depth
    return rearrange(node.builder, node.copied(0), node.options["block_size"], channels_first=False, depth_first=True)


def _block(node: TfliteNode) -> list[int]:
    block = node.constants(1, "a block shape")
    require(len(block) == node.input(0).rank - 2 > 0 and min(block) > 0, "it needs a block size for each spatial axis")
    return block


def _blocks_to_batch(axes: int) -> list[int]:
    """Returns the permutation that moves the offsets within blocks in front of the batch.

    It takes [batch, rows, within a row, ..., channels] to [within a row, ..., batch, rows, ..., channels].
    """
    return [*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes + 2, 2)]


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(node: TfliteNode) -> Expr:
    builder = node.builder
    block = _block(node)
    before, after = _amounts(node, 2, len(block))
    x = _padded(node, node.copied(0), ops.Pad(), [0, *before, 0], [0, *after, 0])
    batch, *space, channels = builder.sizes(x)
    counts = [(Expr(builder, size) // length).size for size, length in zip(space, block, strict=True)]
    split_sizes = [size for pair in zip(counts, block, strict=True) for size in pair]
    cut = Expr(builder, x).reshape([batch, *split_sizes, channels])
    return cut.transpose(_blocks_to_batch(len(block))).reshape([builder.product([batch, *block]), *counts, channels])


@operator("BATCH_TO_SPACE_ND")
def _batch_to_space(node: TfliteNode) -> Tensor:
    builder = node.builder
    block = _block(node)
    x = node.copied(0)
    whole, *counts, channels = builder.sizes(x)
    batch = (Expr(builder, whole) // builder.product(block)).size
    order = _blocks_to_batch(len(block))
    space = [builder.product(pair) for pair in zip(counts, block, strict=True)]
    moved = Expr(builder, x).reshape([*block, batch, *counts, channels]).transpose(inverse_permutation(order))
    x = moved.reshape([batch, *space, channels]).tensor
    for axis, (size, first, last) in enumerate(zip(space, *_amounts(node, 2, len(block)), strict=True), 1):
        if (first, last) != (0, 0):
            start = Expr(builder, first)
            stop = Expr(builder, size) - last
            stop = stop.checked((start >= 0) & (start <= stop) & (stop <= size), "the crops do not fit")
            x = builder.slice(x, axis, first, stop.size)
    return x
