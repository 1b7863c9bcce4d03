"""Layer norm and RMS norm in one pass. XNNPACK's operators would take nine."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import Node, ops, sizes
from inferd_xnnpack.kernels.table import are_floats, kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.stage import Stage

#: The kernel sums a row in one vector of floats, which loses too much in a longer one.
_MAX_ROW_LENGTH = 2**14


def _first_axis(node: Node) -> int:
    return node.op.axis if isinstance(node.op, ops.LayerNorm) else node.output.rank - 1


def _has_fixed_rows(op: ops.Operation, node: Node) -> bool:
    x, *parameters = node.inputs
    row = x.shape[_first_axis(node) :]
    fit_a_row = all(each.is_constant and set(each.shape[: -len(row)]) <= {1} for each in parameters)
    return are_floats(x, node.output) and fit_a_row and 0 < math.prod(size or 0 for size in row) <= _MAX_ROW_LENGTH


@kernel(ops.LayerNorm, ops.RmsNorm, takes=_has_fixed_rows, is_exact=False)
def add_alone(op: ops.Operation, builder: ProgramBuilder, node: Node) -> None:
    add_norm(builder, [node])


def add_norm(builder: ProgramBuilder, nodes: Sequence[Node]) -> None:
    """The nodes are the normalisation, perhaps after an addition."""
    *additions, norm = nodes
    assert isinstance(norm.op, ops.LayerNorm | ops.RmsNorm)
    source, *addend = map(builder.dense, additions[0].inputs if additions else norm.inputs[:1])
    axis = _first_axis(norm)
    row = [size or 0 for size in norm.inputs[0].shape[axis:]]
    scale, *shift = (np.full([1] * axis + row, x.real_value(), np.float32) for x in norm.inputs[1:])
    stage = Stage("norm", nodes).fill(
        input=source,
        addend=addend[0] if addend else None,
        scale=scale,
        shift=shift[0] if shift else None,
        output=builder.result(norm.output),
        rows=sizes.product(source.shape[:axis]),
        channels=math.prod(row),
        epsilon=norm.op.epsilon,
    )
    builder.add(stage)
