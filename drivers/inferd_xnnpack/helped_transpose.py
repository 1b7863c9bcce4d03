"""The transpose of an image with three planes, as a stage of the C helper."""

from collections.abc import Mapping
from typing import Any

from inferd.graph import Node, Tensor, ops
from inferd_xnnpack.fusion import is_operand
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import library
from inferd_xnnpack.stage import Stage


def is_interleaving(node: Node) -> bool:
    return node.op == ops.Transpose((0, 2, 3, 1)) and node.output.shape[3] == 3 and is_operand(node.inputs[0])


class HelpedTranspose(Stage):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.nodes, self.tensors, self.function = (node,), node.tensors, glue().run_interleaving
        images, height, width, _ = node.output.fixed_shape
        fields = {"images": images, "pixels": height * width, "is_bytes": node.output.dtype.size == 1}
        self.context = library().ffi.new("interleaving*", fields)

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        self.context.input, self.context.output = (pointers[tensor] for tensor in self.tensors)
