"""Lowers matrix products and softmax."""

from functools import partial

import numpy as np

from inferd.graph import Node, Tensor, ops
from inferd.graph.ops import BinaryFunction
from inferd_xnnpack.lowering.subgraph import Subgraph
from inferd_xnnpack.lowering.table import combine, emit, lowering

_MULTIPLY = ops.Binary(BinaryFunction.MULTIPLY)


@lowering(ops.Matmul, takes_half=False)  # XNNPACK would sum in half precision.
def matmul(op: ops.Matmul, subgraph: Subgraph, node: Node) -> None:
    output = node.output
    if 0 in node.inputs[0].shape:  # Each result is a sum of no products.
        subgraph.copy(Tensor.constant(np.zeros(output.fixed_shape, output.dtype.numpy)), output)
    else:
        subgraph.node("batch_matrix_multiply", *(subgraph.with_rank(x, output.rank) for x in node.inputs), output)


def _masked(subgraph: Subgraph, scores: Tensor, mask: Tensor, mask_replaces: bool) -> Tensor:
    """The guards keep the scores finite. So a product can erase them, and all tests for empty rows agree."""
    if mask_replaces:
        is_unmasked = combine(subgraph, BinaryFunction.ADD, mask, 1, bounds=(0.0, 1.0))
        scores = combine(subgraph, BinaryFunction.MULTIPLY, scores, is_unmasked)
    return combine(subgraph, BinaryFunction.ADD, scores, mask)


def _softmax_of_rows(subgraph: Subgraph, x: Tensor, may_be_empty: bool) -> tuple[Tensor, Tensor | None]:
    """Where rows may be empty, those become uniform, and the second result is 0 for them and 1 for the others."""
    last = x.rank - 1
    if not may_be_empty:
        return emit(subgraph, ops.Softmax(last), x), None

    apply = partial(combine, subgraph)
    # XNNPACK cannot compare, but half of any finite number is far above the lowest one.
    half = apply(BinaryFunction.MULTIPLY, emit(subgraph, ops.Reduce(ops.Reduction.MAX, (last,), True), x), 0.5)
    is_filled = apply(BinaryFunction.SUBTRACT, half, float(np.finfo(x.dtype.numpy).min), bounds=(0.0, 1.0))
    # The floor is minus infinity for a filled row, and -1 for an empty one.
    floor = apply(BinaryFunction.DIVIDE, -1, apply(BinaryFunction.SUBTRACT, 1, is_filled))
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
    swapped = swap.infer(x)
    subgraph.node("static_transpose", x.rank, swap.permutation, x, swapped)
    result = emit(subgraph, ops.Softmax(x.rank - 1, op.zero_empty_rows), swapped)
    subgraph.node("static_transpose", x.rank, swap.permutation, result, node.output)
