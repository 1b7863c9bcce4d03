"""Lowers the operations that rearrange elements."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import Array, Node, OperandError, Tensor, ops
from inferd_xnnpack.lowering import always, emit, lowering
from inferd_xnnpack.subgraph import Subgraph

_MOST_PARTS = 5


@lowering(ops.Reshape, takes_quantized=always)
def reshape(op: ops.Reshape, subgraph: Subgraph, node: Node) -> None:
    subgraph.reshape(node.inputs[0], node.output)


@lowering(ops.Transpose, takes_quantized=always)
def transpose(op: ops.Transpose, subgraph: Subgraph, node: Node) -> None:
    if len(op.permutation) < 2:
        subgraph.reshape(*node.tensors)
    else:
        subgraph.node("static_transpose", len(op.permutation), op.permutation, *node.tensors)


@lowering(ops.Broadcast)
def broadcast(op: ops.Broadcast, subgraph: Subgraph, node: Node) -> None:
    """As a product with ones, which is exact."""
    x, output = node.inputs[0], node.output
    sizes = (1,) * (output.rank - x.rank) + x.fixed_shape
    if sizes == output.shape:
        subgraph.reshape(x, output)
        return
    copies = [wanted // size for size, wanted in zip(sizes, output.fixed_shape, strict=True)]
    ones = Tensor.constant(np.ones(copies, x.dtype.numpy))
    emit(subgraph, ops.Binary(ops.BinaryFunction.MULTIPLY), x, ones, into=output)


@lowering(ops.Concat, takes_quantized=always)
def concat(op: ops.Concat, subgraph: Subgraph, node: Node) -> None:
    parts = [part for part in node.inputs if 0 not in part.shape]
    while len(parts) > _MOST_PARTS:
        parts = [emit(subgraph, op, *parts[at : at + _MOST_PARTS]) for at in range(0, len(parts), _MOST_PARTS)]
    if len(parts) == 1:
        subgraph.reshape(parts[0], node.output)
    else:
        subgraph.node("concatenate", op.axis, len(parts), parts, node.output)


def _cut(subgraph: Subgraph, x: Tensor, starts: Sequence[tuple[int, int]], output: Tensor) -> None:
    offsets = dict(starts)
    subgraph.node("static_slice", x.rank, [offsets.get(axis, 0) for axis in range(x.rank)], output.shape, x, output)


def _refuse_steps(op: ops.Slice, node: Node) -> str | None:
    return None if min(op.steps, default=1) > 0 else "it has no slice that runs backwards"


@lowering(ops.Slice, refusal=_refuse_steps, takes_quantized=always)
def take_slice(op: ops.Slice, subgraph: Subgraph, node: Node) -> None:
    x, starts, _ = node.inputs
    offsets = []
    for axis, start, step in zip(op.axes, starts.value.tolist(), op.steps, strict=True):
        first, count = range(x.fixed_shape[axis])[start:].start, node.output.fixed_shape[axis]
        if step > 1 and count > 1:
            x, first = _every(subgraph, x, axis, range(first, first + count * step, step)), 0
        offsets.append((axis, first))
    _cut(subgraph, x, offsets, node.output)


def _every(subgraph: Subgraph, x: Tensor, axis: int, wanted: range) -> Tensor:
    """Folds the axis into rows of one step, and keeps one column."""
    shape, count, step = x.fixed_shape, len(wanted), wanted.step
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    x = subgraph.reshaped(x, (outer, shape[axis], inner))
    start = min(wanted.start, max(shape[axis] - count * step, 0))
    if (missing := count * step - shape[axis]) > 0:
        x = emit(subgraph, ops.Pad(), x, Tensor.constant([0, 0, 0, 0, missing, 0]))
    rows = subgraph.reshaped(_run(subgraph, x, 1, start, count * step), (outer, count, step, inner))
    column = _run(subgraph, rows, 2, wanted.start - start, 1)
    return subgraph.reshaped(column, (*shape[:axis], count, *shape[axis + 1 :]))


def _run(subgraph: Subgraph, x: Tensor, axis: int, start: int, length: int) -> Tensor:
    if length == x.shape[axis]:
        return x
    part = x.with_shape((*x.shape[:axis], length, *x.shape[axis + 1 :]))
    _cut(subgraph, x, [(axis, start)], part)
    return part


def take(subgraph: Subgraph, x: Tensor, axis: int, indices: Array) -> Tensor:
    """As a concatenation of copies, or else of runs, since XNNPACK has no gather."""
    shape = x.fixed_shape
    copies = len(indices) // shape[axis]
    if copies and np.array_equal(indices, np.arange(shape[axis]).repeat(copies)):
        rows = subgraph.reshaped(x, (math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])))
        repeated = emit(subgraph, ops.Concat(1), *[rows] * copies) if copies > 1 else rows
        return subgraph.reshaped(repeated, (*shape[:axis], len(indices), *shape[axis + 1 :]))
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return emit(subgraph, ops.Concat(axis), *(_run(subgraph, x, axis, int(run[0]), len(run)) for run in runs))


def _refuse_lookup(op: ops.Gather, node: Node) -> str | None:
    index = node.inputs[1]
    return None if index.is_constant and not index.rank else "it gathers only at one constant index"


@lowering(ops.Gather, refusal=_refuse_lookup, takes_quantized=always)
def gather(op: ops.Gather, subgraph: Subgraph, node: Node) -> None:
    x, index = node.inputs[0], int(node.inputs[1].value)
    size = x.fixed_shape[op.axis]
    if index not in op.valid_indices(size):
        raise OperandError(f"{node}: index {index} is out of range for a size of {size}")
    subgraph.reshape(_run(subgraph, x, op.axis, index % size, 1), node.output)


@lowering(ops.Pad, takes_quantized=always)
def pad(op: ops.Pad, subgraph: Subgraph, node: Node) -> None:
    x, amounts = node.inputs
    before, after = amounts.value.reshape(2, -1).tolist()
    if 0 in x.shape:
        real = np.full(node.output.fixed_shape, op.value, np.float32)
        stored = x.quantization.quantize(real, x.dtype) if x.quantization else real.astype(x.dtype.numpy)
        subgraph.reshape(Tensor.constant(stored, x.quantization), node.output)
    elif op.mode is ops.PadMode.CONSTANT and amounts.value.any():
        subgraph.node("static_constant_pad_v2", x.rank, before, after, op.value, x, node.output)
    else:
        for axis, pair in enumerate(zip(before, after, strict=True)):
            x = take(subgraph, x, axis, op.sources(x.fixed_shape[axis], pair)) if any(pair) else x
        subgraph.reshape(x, node.output)
