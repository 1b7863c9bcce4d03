"""Zeros that are padded around an image become the padding of the convolution that reads it."""

from collections.abc import Sequence

from msgspec.structs import replace

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context


def fuse_padding(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    op = node.op
    if not isinstance(op, ops.Conv) or op.window.fit is not ops.Fit.FLOOR or op.quantize_input:
        return None
    builder = context.builder
    order = [0, 1, 2, 3]
    pad = builder.producer(operands[0])
    if pad and isinstance(pad.op, ops.Transpose):  # as at the start of an NCHW network
        order = list(pad.op.permutation)
        pad = builder.producer(pad.inputs[0])
    if not (pad and pad.op == ops.Pad() and pad.inputs[1].is_constant):
        return None
    batch, *space, channels = pad.inputs[1].value.reshape(2, 4).T[order].tolist()
    if any(batch + channels):
        return None
    rows, columns = ((own[0] + more[0], own[1] + more[1]) for own, more in zip(op.window.padding, space, strict=True))
    fused = replace(op, window=replace(op.window, padding=(rows, columns)))
    return builder.add(fused, builder.transpose(pad.inputs[0], order), *operands[1:], encoding=node.output.encoding)
