"""Softmax over a short axis, alone or with the weighted sum that makes it an expected value, as in a YOLO's boxes."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import Node, ops
from inferd_xnnpack.kernels.table import are_floats, kernel
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.stage import Stage, extents, strided

#: With fewer rows, most lanes would be idle.
_MIN_ROWS = 64


def _has_many_short_rows(op: ops.Softmax, node: Node) -> bool:
    x, *mask = node.inputs
    length = x.shape[op.axis]
    rows = math.prod(size or 1 for axis, size in enumerate(x.shape) if axis != op.axis)
    is_plain = are_floats(*node.tensors) and not (mask or op.zero_empty_rows)
    return bool(is_plain and length and length <= native().MAX_SOFTMAX_LENGTH and rows >= _MIN_ROWS)


@kernel(ops.Softmax, takes=_has_many_short_rows, is_exact=False)
def add_alone(op: ops.Softmax, builder: ProgramBuilder, node: Node) -> None:
    add_softmax(builder, [node])


def add_softmax(builder: ProgramBuilder, nodes: Sequence[Node]) -> None:
    """The softmax may be followed by a layer with one output channel, perhaps after a transpose."""
    softmax, *others = nodes
    assert isinstance(softmax.op, ops.Softmax)
    (x,) = softmax.inputs
    axis = softmax.op.axis
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    source = builder.view(x).transposed(order)
    if source.strides[-1] != 1:
        dense = builder.temporary(source.shape, x.dtype.size)
        builder.copy(source, dense, softmax)
        source = dense
    rows = source.at(0, 0)
    stage = Stage("softmax", nodes)
    output = builder.temporary((1 if others else source.shape[0], *rows.shape), x.dtype.size)
    result = output.transposed(np.argsort(order).tolist())
    for node in others:
        if isinstance(node.op, ops.Transpose):
            result = result.transposed(node.op.permutation)
        else:
            weights, *bias = (operand.real_value().ravel().astype(np.float32) for operand in node.inputs[1:])
            stage.fill(weights=weights, bias=bias[0].item() if bias else 0)
    builder.alias(nodes[-1].output, result)
    stage.fill(shape=extents(rows.shape), input=strided(rows), length=source.shape[0], stride=source.strides[0])
    builder.add(stage.fill(output=output))
