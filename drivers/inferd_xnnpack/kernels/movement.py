"""The operations that rearrange elements. Most only give a new view, and the others are strided copies."""

import numpy as np

from inferd.graph import MAX_ELEMENTS, ElementType, Node, SymInt, ops
from inferd_xnnpack.kernels.bookkeeping import add_index_range
from inferd_xnnpack.kernels.indexing import add_gather
from inferd_xnnpack.kernels.table import kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.views import View


@kernel(ops.Reshape)
def reshape(op: ops.Reshape, builder: ProgramBuilder, node: Node) -> None:
    x = node.inputs[0]
    shape = builder.shapes.shape(node.output)
    view = builder.view(x).reshaped(shape) or builder.dense(x).reshaped(shape)
    assert view
    builder.alias(node.output, view)


@kernel(ops.Reinterpret, ops.Bitcast, takes=lambda op, node: node.inputs[0].dtype.size == node.output.dtype.size)
def reinterpret(op: ops.Operation, builder: ProgramBuilder, node: Node) -> None:
    builder.alias(node.output, builder.view(node.inputs[0]))


@kernel(ops.Transpose)
def transpose(op: ops.Transpose, builder: ProgramBuilder, node: Node) -> None:
    builder.alias(node.output, builder.view(node.inputs[0]).transposed(op.permutation))


@kernel(ops.Broadcast)
def broadcast(op: ops.Broadcast, builder: ProgramBuilder, node: Node) -> None:
    builder.alias(node.output, builder.view(node.inputs[0]).broadcast(builder.shapes.shape(node.output)))


@kernel(ops.Slice)
def take_slice(op: ops.Slice, builder: ProgramBuilder, node: Node) -> None:
    view = builder.view(node.inputs[0])
    spans = builder.shapes.spans(node)
    shape = builder.shapes.shape(node.output)
    for axis, step in zip(op.axes, op.steps, strict=True):
        takes_one = shape[axis] == 1 or abs(step) >= MAX_ELEMENTS
        view = view.sliced(axis, spans[axis].first, shape[axis], 1 if takes_one else step)
    builder.alias(node.output, view)


@kernel(ops.Concat)
def concat(op: ops.Concat, builder: ProgramBuilder, node: Node) -> None:
    """A part may have been written in its place. State that grows lies there too, so its copy does nothing."""
    parts = [*map(builder.view, node.inputs)]
    output = builder.concatenation(node.output)
    first: SymInt = 0
    for part in parts:
        place = output.sliced(op.axis, first, part.shape[op.axis])
        if part != place or builder.is_in_place(node.output):
            builder.copy(part, place, node)
        first += part.shape[op.axis]


@kernel(ops.Pad)
def pad(op: ops.Pad, builder: ProgramBuilder, node: Node) -> None:
    x = node.inputs[0]
    amounts = builder.shapes.sizes_in(node.inputs[1])
    pairs = list(zip(amounts[: x.rank], amounts[x.rank :], strict=True))
    if op.mode is not ops.PadMode.CONSTANT:
        builder.alias(node.output, _repeated(op, builder, node, pairs))
        return
    value = np.array(op.value)
    stored = x.quantization.quantize(value.astype(np.float32), x.dtype) if x.quantization else value
    source = builder.view(x)
    with np.errstate(all="ignore"):
        filling = builder.constant(np.asarray(stored).astype(x.dtype.numpy))
    inner = builder.result(node.output)
    for axis, (before, after) in enumerate(pairs):
        for first, length in ((0, before), (before + source.shape[axis], after)):
            if length != 0:
                border = inner.sliced(axis, first, length)
                builder.copy(filling.broadcast(border.shape), border, node)
        inner = inner.sliced(axis, before, source.shape[axis])
    builder.copy(source, inner, node)


def _repeated(op: ops.Pad, builder: ProgramBuilder, node: Node, pairs: list[tuple[SymInt, SymInt]]) -> View:
    """Pads one axis after the other. The borders are gathered, and the rest is copied."""
    source = builder.dense(node.inputs[0])
    element_bytes = source.buffer.element_bytes
    for axis, (before, after) in enumerate(pairs):
        if (before, after) == (0, 0):
            continue
        outer = source.shape[:axis]
        size = source.shape[axis]
        inner = source.shape[axis + 1 :]
        padded = builder.temporary((*outer, before + size + after, *inner), element_bytes)
        for first, length in ((-before, before), (size, after)):
            indices = builder.temporary([length], ElementType.INT64.size)
            border = builder.temporary((*outer, length, *inner), element_bytes)
            add_index_range(builder, node, indices, ElementType.INT64, first=first, mode=op.mode, size=size)
            add_gather(builder, node, source, range(axis, axis + 1), indices, ElementType.INT64, border)
            builder.copy(border, padded.sliced(axis, before + first, length), node)
        builder.copy(source, padded.sliced(axis, before, size), node)
        source = padded
    return source
