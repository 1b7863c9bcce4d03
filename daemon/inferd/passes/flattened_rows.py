"""A fully connected layer takes its rows in the shape that its result is given next.

Graph simplifiers flatten a transformer's tokens for each layer and unflatten them after it. The second reshape would
stand between the layer and its activation or its residual.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import has_per_axis_scales


def unflatten_rows(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Reshape) and node.output.is_fixed):
        return None
    layer = context.sole_producer(node, operands, 0)
    if not (layer and isinstance(layer.op, ops.FullyConnected)):
        return None
    x, *parameters = layer.inputs
    shape = node.output.fixed_shape
    keeps_rows = len(shape) > x.rank and shape[-1] == layer.output.shape[-1]
    if not (keeps_rows and x.is_fixed) or has_per_axis_scales(x) or has_per_axis_scales(layer.output):
        return None
    rows = context.shapes.reshape(x, [*shape[:-1], x.fixed_shape[-1]])
    return context.builder.add(layer.op, rows, *parameters, encoding=node.output.encoding)
