"""A layer normalisation as a stage of the C helper. XNNPACK's operators would take nine passes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.fusion import is_operand
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import library
from inferd_xnnpack.stage import Stage

#: The helper sums a row in one vector of floats, which loses too much in a longer one.
_LONGEST_ROW = 2**14


def is_norm(node: Node) -> bool:
    if not isinstance(node.op, ops.LayerNorm):
        return False
    x, *parameters = node.inputs
    row = x.fixed_shape[node.op.axis :]
    are_floats = all(is_operand(each) and each.dtype is ElementType.FLOAT32 for each in (x, node.output))
    fit_a_row = all(each.is_constant and set(each.shape[: -len(row)]) <= {1} for each in parameters)
    return are_floats and fit_a_row and math.prod(row) <= _LONGEST_ROW


class HelpedNorm(Stage):
    """The nodes are the normalisation, perhaps after an addition."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        super().__init__()
        *additions, norm = self.nodes = nodes
        assert isinstance(norm.op, ops.LayerNorm)
        self.tensors = (*(additions[0].inputs if additions else norm.inputs[:1]), norm.output)
        outer, row = norm.output.fixed_shape[: norm.op.axis], norm.output.fixed_shape[norm.op.axis :]
        scale, shift = (
            self._keep(np.full((1,) * len(outer) + row, x.real_value(), np.float32)) for x in norm.inputs[1:]
        )
        fields = {"rows": math.prod(outer), "channels": math.prod(row), "epsilon": norm.op.epsilon}
        self.context = library().ffi.new("layer_norm*", {"scale": scale, "shift": shift, **fields})
        self.function = glue().run_layer_norm

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        self.context.input, *addend, self.context.output = (pointers[tensor] for tensor in self.tensors)
        if addend:
            (self.context.addend,) = addend
