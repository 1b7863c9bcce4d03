"""Lowers matrix products, softmax, and the attention that is made of them."""

from functools import partial

import numpy as np

from inferd.graph import Node, Tensor, ops
from inferd.graph.ops import BinaryFunction
from inferd_xnnpack.lowering import combine, emit, lowering
from inferd_xnnpack.subgraph import Subgraph

_TRANSPOSED = 0x1
_MULTIPLY = ops.Binary(BinaryFunction.MULTIPLY)


def _multiply(subgraph: Subgraph, left: Tensor, right: Tensor, output: Tensor, flags: int = 0) -> None:
    operands = (subgraph.reshaped(x, (1,) * (output.rank - x.rank) + x.fixed_shape) for x in (left, right))
    subgraph.node("batch_matrix_multiply", *operands, output, flags=flags)


def _zeros_like(x: Tensor) -> Tensor:
    return Tensor.constant(np.zeros(x.fixed_shape, x.dtype.numpy))


@lowering(ops.Matmul, takes_half=False)  # it would sum in half precision
def matmul(op: ops.Matmul, subgraph: Subgraph, node: Node) -> None:
    left, right = node.inputs
    if 0 in left.shape:  # a sum of no products
        subgraph.reshape(_zeros_like(node.output), node.output)
    else:
        _multiply(subgraph, left, right, node.output)


@lowering(ops.Attention, takes_half=False)  # scores would overflow
def attention(op: ops.Attention, subgraph: Subgraph, node: Node) -> None:
    queries, keys, values, *mask = node.inputs
    if 0 in values.shape:  # a sum of no products
        subgraph.reshape(_zeros_like(node.output), node.output)
        return
    scores = op.scores(queries, keys)
    if 0 in keys.shape:
        scores = _zeros_like(scores)
    else:
        scaled = queries if op.scale == 1 else combine(subgraph, BinaryFunction.MULTIPLY, queries, op.scale)
        _multiply(subgraph, scaled, keys, scores, _TRANSPOSED)
    if mask:
        scores = _masked(subgraph, scores, mask[0], op.mask_replaces)
    shares, is_filled = _softmax_of_rows(subgraph, scores, op.zero_empty_rows)
    result = emit(subgraph, ops.Matmul(), shares, values, into=None if is_filled else node.output)
    if is_filled:
        emit(subgraph, _MULTIPLY, result, is_filled, into=node.output)


def _masked(subgraph: Subgraph, scores: Tensor, mask: Tensor, mask_replaces: bool) -> Tensor:
    """The guards keep the scores finite. So a product can erase them, and all tests for empty rows agree."""
    if mask_replaces:
        is_kept = combine(subgraph, BinaryFunction.ADD, mask, 1, bounds=(0.0, 1.0))
        scores = combine(subgraph, BinaryFunction.MULTIPLY, scores, is_kept)
    return combine(subgraph, BinaryFunction.ADD, scores, mask)


def _softmax_of_rows(subgraph: Subgraph, x: Tensor, may_be_empty: bool) -> tuple[Tensor, Tensor | None]:
    """Where rows may be empty, those get even shares, and the second result is 0 for them and 1 for the others."""
    last = x.rank - 1
    if not may_be_empty:
        return emit(subgraph, ops.Softmax(last), x), None

    apply = partial(combine, subgraph)
    # XNNPACK cannot compare, but half of any finite number is far above the lowest one.
    half = apply(BinaryFunction.MULTIPLY, emit(subgraph, ops.Reduce(ops.Reduction.MAX, (last,), True), x), 0.5)
    is_filled = apply(BinaryFunction.SUBTRACT, half, float(np.finfo(x.dtype.numpy).min), bounds=(0.0, 1.0))
    floor = apply(BinaryFunction.DIVIDE, -1, apply(BinaryFunction.SUBTRACT, 1, is_filled))  # minus infinity if filled
    return emit(subgraph, ops.Softmax(last), apply(BinaryFunction.MAXIMUM, x, floor)), is_filled


@lowering(ops.Softmax, takes_half=False)
def softmax(op: ops.Softmax, subgraph: Subgraph, node: Node) -> None:
    x, *mask = node.inputs
    if mask:
        x = _masked(subgraph, x, mask[0], op.mask_replaces)
    if op.axis == x.rank - 1:
        if op.zero_empty_rows:
            emit(subgraph, _MULTIPLY, *filter(None, _softmax_of_rows(subgraph, x, True)), into=node.output)
        else:
            subgraph.node("softmax", x, node.output)
        return
    order = list(range(x.rank))
    order[op.axis], order[-1] = order[-1], order[op.axis]
    swap = ops.Transpose(tuple(order))
    result = emit(subgraph, ops.Softmax(x.rank - 1, op.zero_empty_rows), emit(subgraph, swap, x))
    emit(subgraph, swap, result, into=node.output)
