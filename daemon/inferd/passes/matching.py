"""Reads formulas of plain floats out of the graph that a pass is building."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inferd.graph import GraphBuilder, Node, Tensor, ops

#: No formula that we look for is longer, and without a bound a long chain would be read once for each of its nodes.
_DEPTH = 5


def number(tensor: Tensor) -> float | None:
    """The value of a plain constant of one element."""
    is_number = tensor.is_constant and tensor.value.size == 1 and not tensor.quantization
    return float(tensor.value.item()) if is_number else None


def is_plain(node: Node) -> bool:
    """Whether it computes its formula and no more: nothing is rounded to a grid or clamped."""
    has_activation = isinstance(node.op, ops.Activated) and node.op.activation != ops.UNBOUNDED
    return not (has_activation or any(tensor.quantization for tensor in node.tensors))


def has_many_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.quantization.is_per_tensor


def is_near(got: object, want: object, in_half_precision: bool) -> bool:
    """Whether constants are the wanted ones, as far as a file of that precision can hold them."""
    first = np.asarray(got)
    second = np.asarray(want)
    return first.shape == second.shape and np.allclose(first, second, 1e-3 if in_half_precision else 1e-6, 0)


@dataclass(frozen=True)
class Matcher:
    builder: GraphBuilder

    def node(self, tensor: Tensor, *labels: str) -> Node | None:
        """The plain node that makes the tensor, if it has one of the labels."""
        node = self.builder.producer(tensor)
        return node if node and node.op.label in labels and is_plain(node) else None

    def operands(self, tensor: Tensor, *labels: str) -> tuple[Tensor, ...]:
        return node.inputs if (node := self.node(tensor, *labels)) else ()

    def either_way(self, tensor: Tensor, label: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The operands of a commutative operation, in both orders."""
        if operands := self.operands(tensor, label):
            yield from ((operands[0], operands[1]), (operands[1], operands[0]))

    def has_half_constants(self, tensor: Tensor, x: Tensor, depth: int = 2 * _DEPTH) -> bool:
        """Whether a formula of `x` was written in half precision, even if it is now computed in float32."""
        if tensor.dtype.is_half or tensor is x:
            return True
        if (value := number(tensor)) is not None:
            with np.errstate(over="ignore"):
                return float(np.float16(value)) == value
        if not (depth and (node := self.builder.producer(tensor))):
            return False
        return all(self.has_half_constants(operand, x, depth - 1) for operand in node.inputs)

    def unscaled(self, tensor: Tensor) -> tuple[float, Tensor]:
        """A number and a tensor of the same shape whose product this is."""
        scale = 1.0
        for _ in range(_DEPTH):
            steps = [(x, factor) for x, other in self.either_way(tensor, "multiply") if (factor := number(other))]
            if (division := self.operands(tensor, "divide")) and (divisor := number(division[1])):
                steps = [(division[0], 1 / divisor)]
            if not steps or steps[0][0].shape != tensor.shape or not np.isfinite(steps[0][1]):
                break
            tensor = steps[0][0]
            scale = scale * steps[0][1]
        return scale, tensor

    def polynomial(self, tensor: Tensor, x: Tensor, depth: int = _DEPTH) -> list[float] | None:
        """Its coefficients as a polynomial in `x`, from the constant one up."""
        if tensor is x or (value := number(tensor)) is not None:
            return [0.0, 1.0] if tensor is x else [value or 0.0]
        if not (depth and (node := self.node(tensor, "add", "multiply", "divide", "square"))):
            return None
        left, right = (self.polynomial(node.inputs[side], x, depth - 1) for side in (0, -1))
        if not (left and right) or (node.op.label == "divide" and (len(right) > 1 or not right[0])):
            return None
        if node.op.label == "add":
            return [float(c) for c in np.polynomial.polynomial.polyadd(left, right)]
        return [float(c) for c in np.convolve(left, [1 / right[0]] if node.op.label == "divide" else right)]
