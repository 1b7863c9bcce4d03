"""The operations that rearrange elements. Most only give a new view, and the others are strided copies."""

import numpy as np

from inferd.graph import MAX_ELEMENTS, ElementType, Node, SymInt, ops
from inferd_xnnpack.kernels.bookkeeping import add_places
from inferd_xnnpack.kernels.indexing import add_gather
from inferd_xnnpack.kernels.table import kernel
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.views import View


@kernel(ops.Reshape)
def reshape(op: ops.Reshape, assembly: Assembly, node: Node) -> None:
    x = node.inputs[0]
    shape = assembly.shapes.shape(node.output)
    view = assembly.view(x).reshaped(shape) or assembly.dense(x).reshaped(shape)
    assert view
    assembly.alias(node.output, view)


@kernel(ops.Reinterpret, ops.Bitcast, takes=lambda op, node: node.inputs[0].dtype.size == node.output.dtype.size)
def reinterpret(op: ops.Operation, assembly: Assembly, node: Node) -> None:
    assembly.alias(node.output, assembly.view(node.inputs[0]))


@kernel(ops.Transpose)
def transpose(op: ops.Transpose, assembly: Assembly, node: Node) -> None:
    assembly.alias(node.output, assembly.view(node.inputs[0]).transposed(op.permutation))


@kernel(ops.Broadcast)
def broadcast(op: ops.Broadcast, assembly: Assembly, node: Node) -> None:
    assembly.alias(node.output, assembly.view(node.inputs[0]).broadcast(assembly.shapes.shape(node.output)))


@kernel(ops.Slice)
def take_slice(op: ops.Slice, assembly: Assembly, node: Node) -> None:
    view = assembly.view(node.inputs[0])
    spans = assembly.shapes.spans(node)
    shape = assembly.shapes.shape(node.output)
    for axis, step in zip(op.axes, op.steps, strict=True):
        takes_one = shape[axis] == 1 or abs(step) >= MAX_ELEMENTS
        view = view.sliced(axis, spans[axis].first, shape[axis], 1 if takes_one else step)
    assembly.alias(node.output, view)


@kernel(ops.Concat)
def concat(op: ops.Concat, assembly: Assembly, node: Node) -> None:
    """Kept state lies at the start of its result already, so its copy does nothing."""
    parts = [*map(assembly.view, node.inputs)]
    output = assembly.result(node.output)
    first: SymInt = 0
    for part in parts:
        assembly.copy(part, output.sliced(op.axis, first, part.shape[op.axis]), node)
        first += part.shape[op.axis]


@kernel(ops.Pad)
def pad(op: ops.Pad, assembly: Assembly, node: Node) -> None:
    x = node.inputs[0]
    amounts = assembly.shapes.sizes_in(node.inputs[1])
    pairs = list(zip(amounts[: x.rank], amounts[x.rank :], strict=True))
    if op.mode is not ops.PadMode.CONSTANT:
        assembly.alias(node.output, _repeated(op, assembly, node, pairs))
        return
    value = np.array(op.value)
    stored = x.quantization.quantize(value.astype(np.float32), x.dtype) if x.quantization else value
    source = assembly.view(x)
    with np.errstate(all="ignore"):
        filling = assembly.constant(np.asarray(stored).astype(x.dtype.numpy))
    inner = assembly.result(node.output)
    for axis, (before, after) in enumerate(pairs):
        for first, length in ((0, before), (before + source.shape[axis], after)):
            if length != 0:
                border = inner.sliced(axis, first, length)
                assembly.copy(filling.broadcast(border.shape), border, node)
        inner = inner.sliced(axis, before, source.shape[axis])
    assembly.copy(source, inner, node)


def _repeated(op: ops.Pad, assembly: Assembly, node: Node, pairs: list[tuple[SymInt, SymInt]]) -> View:
    """Pads one axis after the other. The borders are gathered, and the rest is copied."""
    source = assembly.dense(node.inputs[0])
    element_bytes = source.buffer.element_bytes
    for axis, (before, after) in enumerate(pairs):
        if (before, after) == (0, 0):
            continue
        outer = source.shape[:axis]
        size = source.shape[axis]
        inner = source.shape[axis + 1 :]
        padded = assembly.temporary((*outer, before + size + after, *inner), element_bytes)
        for first, length in ((-before, before), (size, after)):
            indices = assembly.temporary([length], ElementType.INT64.size)
            border = assembly.temporary((*outer, length, *inner), element_bytes)
            add_places(assembly, node, indices, ElementType.INT64, first=first, mode=op.mode, size=size)
            add_gather(assembly, node, source, range(axis, axis + 1), indices, ElementType.INT64, border)
            assembly.copy(border, padded.sliced(axis, before + first, length), node)
        assembly.copy(source, padded.sliced(axis, before, size), node)
        source = padded
    return source
