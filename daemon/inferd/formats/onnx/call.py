"""One ONNX node, as its lowering sees it."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper

from inferd.files import ModelFiles
from inferd.formats.onnx.tensors import read_constant
from inferd.graph import GraphBuilder, Tensor
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.shapes import require


class Call:
    """Keeps track of what the lowering asks for, so that nothing in the node is ignored."""

    def __init__(
        self,
        builder: GraphBuilder,
        node: onnx.NodeProto,
        inputs: Sequence[Tensor | None],
        opset: int,
        files: ModelFiles,
    ) -> None:
        self.builder, self.opset = builder, opset
        self._inputs, self._outputs, self._files = inputs, node.output, files
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self._unread = {f"attribute {name}" for name in self._attributes}
        self._unread |= {f"input {position}" for position, tensor in enumerate(inputs) if tensor}

    def refuse_the_unread(self) -> None:
        if self._unread:
            raise UnsupportedError(*sorted(self._unread))

    def input(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise OperandError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        self._unread.discard(f"input {position}")
        return self._inputs[position] if position < len(self._inputs) else None

    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def wants(self, position: int) -> bool:
        """Whether the node names that output."""
        return position < len(self._outputs) and bool(self._outputs[position])

    def has(self, name: str) -> bool:
        return name in self._attributes

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def text(self, name: str, default: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, default.encode()), errors="replace")

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return list(self._attribute(name, AttributeProto.INTS, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, default))

    def texts(self, name: str, default: Sequence[str]) -> list[str]:
        values = self._attribute(name, AttributeProto.STRINGS, [text.encode() for text in default])
        return [str(value, errors="replace") for value in values]

    def tensor(self, name: str) -> Tensor:
        return read_constant(self._attribute(name, AttributeProto.TENSOR, None), self._files)

    def moved_integers(self, name: str, position: int, since: int, default: Sequence[int] | None = None) -> list[int]:
        """A list that was an attribute before opset `since`, and is an input from then on."""
        if self.opset < since:
            return self.integers(name, default)
        if default is not None and not self.optional(position):
            return list(default)
        if not (tensor := self.input(position)).is_constant:
            raise UnsupportedError(f"{name} that are known only at run time")
        require(tensor.dtype.is_integer, f"the {name} must be integers")
        return list(tensor.value.ravel().tolist())

    def _attribute(self, name: str, kind: int, default: object) -> Any:
        self._unread.discard(f"attribute {name}")
        if name not in self._attributes:
            require(default is not None, f"attribute {name} is missing")
            return default
        attribute = self._attributes[name]
        require(attribute.type == kind and not attribute.ref_attr_name, f"attribute {name} has the wrong type")
        return helper.get_attribute_value(attribute)
