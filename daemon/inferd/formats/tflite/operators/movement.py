"""Operators that join, pad and rearrange."""

from inferd.formats.composites import arranging, blocks
from inferd.formats.composites.expression import Expr
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.tensor_lists import written_item
from inferd.graph import Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import inverse_permutation, positive_axis, require

_MIRRORS = (ops.PadMode.REFLECT, ops.PadMode.SYMMETRIC)


@operator("TRANSPOSE")
def _transpose(call: Call) -> Tensor:
    x = call.copied(0)
    return call.builder.transpose(x, [positive_axis(axis, x.rank) for axis in call.constants(1, "a permutation")])


@operator("CONCATENATION")
def _concatenation(call: Call) -> Tensor:
    if call.activation != ops.UNBOUNDED:
        raise UnsupportedError("a fused activation")
    if updated := written_item(call):
        return updated
    parts = []
    for at, part in enumerate(call.inputs):
        is_requantized = part.quantization and call.encoding.quantization
        parts.append(call.builder.convert(part, call.encoding) if is_requantized else call.copied(at))
    return call.builder.add(ops.Concat(positive_axis(call.options["axis"], parts[0].rank)), *parts)


@operator("PACK")
def _pack(call: Call) -> Tensor:
    require(call.options["count"] == len(call.inputs), "its count is not the number of its inputs")
    return arranging.stack(call.builder, [*map(call.copied, range(len(call.values)))], call.options["axis"])


@operator("TILE")
def _tile(call: Call) -> Tensor:
    return arranging.tile(call.builder, call.copied(0), call.sizes(1))


@operator("REVERSE_V2")
def _reverse(call: Call) -> Tensor:
    return arranging.reverse(call.builder, call.copied(0), call.constants(1, "axes"))


@operator("REVERSE_SEQUENCE")
def _reverse_sequence(call: Call) -> Tensor:
    axes = call.options["batch_dim"], call.options["seq_dim"]
    return arranging.reverse_sequences(call.builder, call.copied(0), call.input(1), *axes)


def _amounts(call: Call, position: int, axes: int) -> tuple[list[Size], list[Size]]:
    """Returns what goes before each axis, and what goes after."""
    amounts = call.sizes(position)
    require(len(amounts) == 2 * axes, "it needs two amounts for each axis")
    require(all(isinstance(amount, Tensor) or amount >= 0 for amount in amounts), "an amount is negative")
    return amounts[0::2], amounts[1::2]


def _padded(call: Call, x: Tensor, op: ops.Pad, before: list[Size], after: list[Size]) -> Tensor:
    return call.builder.add(op, x, call.builder.pack([*before, *after]))


@operator("PAD", "PADV2")
def _pad(call: Call) -> Tensor:
    builder = call.builder
    x = call.copied(0)
    before, after = _amounts(call, 1, x.rank)
    if not call.optional(2):
        return _padded(call, x, ops.Pad(), before, after)
    value = builder.reshape(call.copied(2), [])
    if value.is_constant:
        number = value.real_value().item()
        return _padded(call, x, ops.Pad(float(number) if x.real_type.is_float else int(number)), before, after)
    return arranging.pad(builder, x, before, after, value)


@operator("MIRROR_PAD")
def _mirror_pad(call: Call) -> Tensor:
    x = call.copied(0)
    mode = item(_MIRRORS, call.options["mode"], "mode of mirroring")
    return _padded(call, x, ops.Pad(mode=mode), *_amounts(call, 1, x.rank))


@operator("DILATE")
def _dilate(call: Call) -> Tensor:
    x = call.copied(0)
    factors = call.constants(1, "dilations")
    require(len(factors) == x.rank, "it needs one dilation for each axis")
    for axis, factor in enumerate(factors):
        x = arranging.dilate(call.builder, x, axis, factor, call.copied(2))
    return x


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(call: Call) -> Tensor:
    rearrange = blocks.depth_to_space if call.operator.name == "DEPTH_TO_SPACE" else blocks.space_to_depth
    return rearrange(call.builder, call.copied(0), call.options["block_size"], channels_first=False, depth_first=True)


def _block(call: Call) -> list[int]:
    block = call.constants(1, "a block shape")
    require(len(block) == call.input(0).rank - 2 > 0 and min(block) > 0, "it needs a block size for each spatial axis")
    return block


def _blocks_to_batch(axes: int) -> list[int]:
    """Returns the permutation that moves the offsets within blocks in front of the batch.

    It takes [batch, rows, within a row, ..., channels] to [within a row, ..., batch, rows, ..., channels].
    """
    return [*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes + 2, 2)]


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(call: Call) -> Expr:
    builder = call.builder
    block = _block(call)
    before, after = _amounts(call, 2, len(block))
    x = _padded(call, call.copied(0), ops.Pad(), [0, *before, 0], [0, *after, 0])
    batch, *space, channels = builder.sizes(x)
    counts = [(Expr(builder, size) // length).size for size, length in zip(space, block, strict=True)]
    split_sizes = [size for pair in zip(counts, block, strict=True) for size in pair]
    cut = Expr(builder, x).reshape([batch, *split_sizes, channels])
    return cut.transpose(_blocks_to_batch(len(block))).reshape([builder.product([batch, *block]), *counts, channels])


@operator("BATCH_TO_SPACE_ND")
def _batch_to_space(call: Call) -> Tensor:
    builder = call.builder
    block = _block(call)
    x = call.copied(0)
    whole, *counts, channels = builder.sizes(x)
    batch = (Expr(builder, whole) // builder.product(block)).size
    order = _blocks_to_batch(len(block))
    space = [builder.product(pair) for pair in zip(counts, block, strict=True)]
    moved = Expr(builder, x).reshape([*block, batch, *counts, channels]).transpose(inverse_permutation(order))
    x = moved.reshape([batch, *space, channels]).tensor
    for axis, (size, first, last) in enumerate(zip(space, *_amounts(call, 2, len(block)), strict=True), 1):
        if (first, last) != (0, 0):
            start = Expr(builder, first)
            stop = Expr(builder, size) - last
            stop = stop.checked((start >= 0) & (start <= stop) & (stop <= size), "the crops do not fit")
            x = builder.slice(x, axis, first, stop.size)
    return x
