"""Lowers the operations that rearrange elements."""

from collections.abc import Sequence

import numpy as np

from inferd.graph import Node, OperandError, Tensor, ops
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
        group, joined = parts[:_MOST_PARTS], op.infer(*parts[:_MOST_PARTS])
        subgraph.node("concatenate", op.axis, len(group), group, joined)
        parts[:_MOST_PARTS] = [joined]
    if len(parts) == 1:
        subgraph.reshape(parts[0], node.output)
    else:
        subgraph.node("concatenate", op.axis, len(parts), parts, node.output)


def _cut(subgraph: Subgraph, x: Tensor, starts: Sequence[tuple[int, int]], output: Tensor) -> None:
    offsets = dict(starts)
    subgraph.node("static_slice", x.rank, [offsets.get(axis, 0) for axis in range(x.rank)], output.shape, x, output)


def _refuse_steps(op: ops.Slice, node: Node) -> str | None:
    return None if set(op.steps) == {1} else "it has no slice with steps"


@lowering(ops.Slice, refusal=_refuse_steps, takes_quantized=always)
def take_slice(op: ops.Slice, subgraph: Subgraph, node: Node) -> None:
    x, starts, _ = node.inputs
    pairs = zip(op.axes, starts.value.tolist(), strict=True)
    _cut(subgraph, x, [(axis, range(x.fixed_shape[axis])[start:].start) for axis, start in pairs], node.output)


def _refuse_lookup(op: ops.Gather, node: Node) -> str | None:
    index = node.inputs[1]
    return None if index.is_constant and not index.rank else "it gathers only at one constant index"


@lowering(ops.Gather, refusal=_refuse_lookup, takes_quantized=always)
def gather(op: ops.Gather, subgraph: Subgraph, node: Node) -> None:
    x, index = node.inputs[0], int(node.inputs[1].value)
    size = x.fixed_shape[op.axis]
    if index not in op.valid_indices(size):
        raise OperandError(f"{node}: index {index} is out of range for a size of {size}")
    row = x.with_shape((*x.shape[: op.axis], 1, *x.shape[op.axis + 1 :]))
    _cut(subgraph, x, [(op.axis, index % size)], row)
    subgraph.reshape(row, node.output)


@lowering(
    ops.Pad,
    refusal=lambda op, node: None if op.mode == "constant" else "it pads only with a constant",
    takes_quantized=always,
)
def pad(op: ops.Pad, subgraph: Subgraph, node: Node) -> None:
    x, amounts = node.inputs
    if not amounts.value.any():
        subgraph.reshape(x, node.output)
        return
    before, after = amounts.value.reshape(2, -1).tolist()
    subgraph.node("static_constant_pad_v2", x.rank, before, after, op.value, x, node.output)
