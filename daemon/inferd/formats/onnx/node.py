"""One ONNX node, as its lowering sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from onnx import AttributeProto, helper

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.syntax import Attribute, ParsedGraph
from inferd.formats.onnx.values import SplitSequence, TensorList, Value
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.shapes import require

_Meaning = TypeVar("_Meaning")


class Subgraph(NamedTuple):
    """A graph attribute of a node, such as the body of a loop."""

    graph: ParsedGraph
    #: This adds the subgraph's nodes to a builder, for the given inputs, and returns its outputs.
    lower: Callable[[GraphBuilder, Sequence[Value]], list[Value]]


class OnnxNode:
    """The inputs and attributes of one node, for the lowering of its operator.

    Inputs are read by position. Attributes are read by name, with `integer`, `real`, `text` and their like, and one
    that has no default is required.

    It records what that lowering reads, so that an input or an attribute is never silently ignored. Each lowering of a
    node gets a new one.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        opset: int,
        inputs: Sequence[Value | None],
        outputs: Sequence[str],
        attributes: Mapping[str, Attribute],
        subgraphs: Mapping[str, Subgraph],
    ) -> None:
        self.builder = builder
        #: This is the opset of the default domain, also for a node of another domain.
        self.opset = opset
        self.input_count = len(inputs)
        self.output_count = len(outputs)
        self._inputs = inputs
        self._outputs = outputs
        self._attributes = attributes
        self._subgraphs = subgraphs
        self._unread = {f"attribute {name}" for name in attributes}
        self._unread |= {f"input {position}" for position, value in enumerate(inputs) if value}

    def refuse_unread(self) -> None:
        """Raises `UnsupportedError` for the inputs and attributes that the lowering has not read."""
        if self._unread:
            raise UnsupportedError(*sorted(self._unread))

    def optional_value(self, position: int) -> Value | None:
        """Returns an input that may be a sequence, or None if it is left out."""
        self._unread.discard(f"input {position}")
        return self._inputs[position] if position < len(self._inputs) else None

    def value(self, position: int) -> Value:
        if (value := self.optional_value(position)) is None:
            raise OperandError(f"input {position} is missing")
        return value

    def input(self, position: int) -> Tensor:
        if not isinstance(value := self.value(position), Tensor):
            raise OperandError(f"input {position} is a sequence, and must be a tensor")
        return value

    def optional(self, position: int) -> Tensor | None:
        return self.input(position) if self.optional_value(position) else None

    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(max(len(self._inputs), 1))]

    def expr(self, position: int) -> Expr:
        return Expr(self.builder, self.input(position))

    def integer_input(self, position: int) -> Expr:
        """Returns an input of one integer, as an int64 scalar."""
        require(self.input(position).real_type.is_integer, f"input {position} must be an integer")
        return self.expr(position).reshape([]).to(ElementType.INT64)

    def sequence(self, position: int) -> tuple[Tensor, ...]:
        if isinstance(value := self.value(position), SplitSequence):
            raise UnsupportedError("a sequence whose length is known only at run time")
        if not isinstance(value, TensorList):
            raise OperandError(f"input {position} must be a sequence")
        return value.items

    def is_output_used(self, position: int) -> bool:
        """Returns whether anything reads that output."""
        return position < len(self._outputs) and bool(self._outputs[position])

    def has(self, name: str) -> bool:
        return name in self._attributes

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        """Reads an integer attribute as a bool. Any value but 0 and 1 is an error, since runtimes disagree about it."""
        value = self.integer(name, default)
        require(value in (0, 1), f"attribute {name} must be 0 or 1")
        return bool(value)

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def text(self, name: str, default: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, default.encode()), errors="replace")

    def one_of(self, name: str, default: str, meanings: Mapping[str, _Meaning]) -> _Meaning:
        """Returns what a text attribute means. Any other text is refused."""
        if (text := self.text(name, default)) not in meanings:
            raise UnsupportedError(f"{name} '{text}'")
        return meanings[text]

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return list(self._attribute(name, AttributeProto.INTS, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, default))

    def texts(self, name: str, default: Sequence[str]) -> list[str]:
        values = self._attribute(name, AttributeProto.STRINGS, [text.encode() for text in default])
        return [str(value, errors="replace") for value in values]

    def tensor(self, name: str, is_sparse: bool = False) -> Tensor:
        self._attribute(name, AttributeProto.SPARSE_TENSOR if is_sparse else AttributeProto.TENSOR, None)
        return self._attributes[name].constant

    def subgraph(self, name: str) -> Subgraph:
        self._attribute(name, AttributeProto.GRAPH, None)
        return self._subgraphs[name]

    def attribute_or_input(
        self, name: str, position: int, since: int, default: Sequence[int] | None = None
    ) -> list[int]:
        """Reads a list that was an attribute before opset `since`, and is an input from then on.

        It must be constant.
        """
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
        proto = self._attributes[name].proto
        require(proto.type == kind and not proto.ref_attr_name, f"attribute {name} has the wrong type")
        return helper.get_attribute_value(proto)
