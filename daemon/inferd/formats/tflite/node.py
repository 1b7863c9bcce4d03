"""One use of a TFLite operator, as its lowering sees it."""

import math
from dataclasses import dataclass, replace

from inferd.formats.composites.arranging import elements
from inferd.formats.composites.expression import Expr
from inferd.formats.flatbuffer import item
from inferd.formats.tflite.options import Options
from inferd.formats.tflite.program import Operator
from inferd.formats.tflite.scope import Operands, Scope
from inferd.formats.tflite.tensors import DeclaredTensor
from inferd.graph import Encoding, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.shapes import positive_axis, require

#: The key is the code of a fused activation.
CLAMPS: dict[int, ops.Bounds] = {0: ops.UNBOUNDED, 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_OTHER_ACTIVATIONS = {4: "TANH", 5: "SIGN_BIT"}


def activation_bounds(code: int) -> ops.Bounds:
    if code not in CLAMPS:
        raise UnsupportedError(f"the fused activation {_OTHER_ACTIVATIONS.get(code, code)}")
    return CLAMPS[code]


@dataclass(frozen=True)
class TfliteNode:
    """The inputs, options and declared outputs of one use of an operator, for its lowering.

    A result may be real where its tensor is quantised. The scope then rounds it.
    """

    scope: Scope
    operator: Operator
    values: Operands

    @property
    def builder(self) -> GraphBuilder:
        return self.scope.caller.builder

    @property
    def options(self) -> Options:
        return self.operator.options

    @property
    def activation(self) -> ops.Bounds:
        return activation_bounds(self.options.get("activation", 0))

    @property
    def encoding(self) -> Encoding:
        """Returns the encoding of the first output."""
        return self.output().tensor.encoding

    def output(self, position: int = 0) -> DeclaredTensor:
        return self.scope.subgraph.tensors[item(self.operator.outputs, position, "output")]

    def declared(self, position: int) -> DeclaredTensor:
        return self.scope.subgraph.tensors[item(self.operator.inputs, position, "input")]

    def producer(self, position: int) -> "TfliteNode | None":
        """Returns the node that wrote an input, if that was in this subgraph."""
        written = self.scope.producers.get(self.operator.inputs[position])
        return TfliteNode(self.scope, *written) if written else None

    def optional(self, position: int) -> Tensor | None:
        value = self.values[position] if position < len(self.values) else None
        if value is None or isinstance(value, Tensor):
            return value
        raise UnsupportedError("a resource as an operand")

    def input(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise ModelError(f"corrupt file: {self.operator.name} lacks its input {position}")
        return tensor

    @property
    def inputs(self) -> list[Tensor]:
        require(self.values, "it has no inputs")
        return [*map(self.input, range(len(self.values)))]

    def expr(self, position: int) -> Expr:
        return Expr(self.builder, self.input(position))

    def real(self, position: int) -> Expr:
        """Returns an input dequantised once, for a formula that reads it more often."""
        return self.expr(position).to(self.input(position).real_type)

    def stored(self, position: int) -> Tensor:
        """Returns the integers of a quantised input, as plain ones."""
        x = self.input(position)
        return self.builder.reinterpret(x, Encoding(x.dtype))

    def copied(self, position: int) -> Tensor:
        """Returns an input's stored elements under the output's quantisation, for kernels that only pick among them."""
        x = self.input(position)
        quantization = self.encoding.quantization
        require(x.dtype is self.encoding.dtype, f"it cannot copy {x} into a tensor of {self.encoding}")
        if quantization and not quantization.is_per_tensor:
            return self.stored(position)
        return self.builder.reinterpret(x, self.encoding)

    def sizes(self, position: int) -> list[Size]:
        return elements(self.builder, self.input(position))

    def size(self, position: int) -> Size:
        sizes = self.sizes(position)
        require(len(sizes) == 1, f"input {position} must be one integer")
        return sizes[0]

    def constants(self, position: int, role: str) -> list[int]:
        """Returns the integers of an input that must be constant, because they are attributes in our graph."""
        known = [size for size in self.sizes(position) if isinstance(size, int)]
        if len(known) < math.prod(self.input(position).fixed_shape):
            raise UnsupportedError(f"{role} that the request decides")
        return known

    def axis(self, position: int, rank: int) -> int:
        axes = self.constants(position, "an axis")
        require(len(axes) == 1, "it takes one axis")
        return positive_axis(axes[0], rank)

    def emit(self, op: ops.Operation, *inputs: Tensor) -> Tensor:
        """Adds the last operation of a lowering with the output's encoding, since drivers have kernels for that."""
        return self.builder.add(op, *inputs, encoding=self.encoding)

    def clamped(self, x: Expr) -> Tensor:
        """Applies the fused activation, for a result that no single operation gives."""
        low, high = self.activation
        is_real = x.tensor.real_type.is_float
        if (low, high) == ops.UNBOUNDED:
            return x.tensor
        if is_real:
            return x.add(ops.Clamp((low, high))).tensor
        return (x.maximum(low) if high == math.inf else x.maximum(low).minimum(high)).tensor

    def update(self, position: int, value: Tensor) -> None:
        """Overwrites an input, as recurrent kernels do with their state."""
        reshaped = self.builder.reshape(value, self.builder.sizes(self.input(position)))
        self.scope[self.operator.inputs[position]] = reshaped

    def with_first(self, x: Tensor) -> "TfliteNode":
        return replace(self, values=[x, *self.values[1:]])
