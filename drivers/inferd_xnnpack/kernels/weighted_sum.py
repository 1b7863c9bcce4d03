"""A sum of a few rows of floats, with the product that weighs them and the gather that finds them.

Grid sampling is this twice over in the deformable attention of a DETR.
"""

from typing import NamedTuple

from inferd.graph import ElementType, Node, SymbolicShapes, Tensor, ops, sizes
from inferd_xnnpack.kernels.table import OUT_OF_RANGE, are_floats
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage

#: Narrower rows would leave most lanes idle.
_MIN_WIDTH = 4


class WeightedSum(NamedTuple):
    """The nodes end with the sum. If they begin with a gather, `rows` is its table."""

    nodes: tuple[Node, ...]
    rows: Tensor
    weights: Tensor | None = None
    indices: Tensor | None = None


def is_short_sum(node: Node) -> bool:
    """Whether the node sums a few rows along the axis before the last."""
    op = node.op
    x = node.inputs[0]
    if not (isinstance(op, ops.Reduce) and op.function is ops.Reduction.SUM and are_floats(*node.tensors)):
        return False
    if op.axes != (x.rank - 2,):
        return False
    terms, width = (size or 0 for size in x.shape[-2:])
    return bool(0 < terms <= native().MAX_TERMS and width >= _MIN_WIDTH)


def with_product(found: WeightedSum, product: Node, shapes: SymbolicShapes) -> WeightedSum:
    if product.op != ops.Binary(ops.BinaryFunction.MULTIPLY) or not are_floats(*product.tensors):
        return found
    shape = tuple(shapes.shape(product.output))
    for rows, weights in (product.inputs, product.inputs[::-1]):
        if tuple(shapes.shape(rows)) == shape and tuple(shapes.shape(weights)) == (*shape[:-1], 1):
            return WeightedSum((product, *found.nodes), rows, weights)
    return found


def with_gather(found: WeightedSum, gather: Node) -> WeightedSum:
    if not (isinstance(gather.op, ops.Gather) and gather.op.axis == 0):
        return found
    table, indices = gather.inputs
    if table.rank != 2 or table.is_constant or indices.dtype is not ElementType.INT64 or not are_floats(table):
        return found
    return WeightedSum((gather, *found.nodes), table, found.weights, indices)


def add_weighted_sum(builder: ProgramBuilder, found: WeightedSum) -> None:
    first = found.nodes[0]
    last = found.nodes[-1]
    *outer, terms, inner = builder.shapes.shape(last.inputs[0])
    stage = Stage("weighted_sum", found.nodes)
    stage.rejection = OUT_OF_RANGE
    stage.rejecting_node = first
    stage.fill(
        rows=builder.dense(found.rows),
        weights=found.weights and builder.dense(found.weights),
        indices=found.indices and builder.dense(found.indices),
        row_count=builder.shapes.shape(found.rows)[0],
        wraps=isinstance(first.op, ops.Gather) and first.op.wrap_negative,
        outer=sizes.product(outer),
        terms=terms,
        inner=inner,
        output=builder.result(last.output),
    )
    builder.add(stage)
