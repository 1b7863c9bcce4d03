"""Matches patterns of unquantised arithmetic in the graph that a pass is building."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inferd.graph import GraphBuilder, Node, Tensor, ops

#: No formula that we look for is longer, and without a bound a long chain would be read once for each of its nodes.
_MAX_DEPTH = 5


def scalar_value(tensor: Tensor) -> float | None:
    """Returns the value of an unquantised constant of one element, and None for any other tensor."""
    is_number = tensor.is_constant and tensor.value.size == 1 and not tensor.quantization
    return float(tensor.value.item()) if is_number else None


def is_plain(node: Node) -> bool:
    """Returns whether the node computes its formula and no more: it has no quantised tensor and no fused activation."""
    has_activation = isinstance(node.op, ops.Activated) and node.op.activation != ops.UNBOUNDED
    return not (has_activation or any(tensor.quantization for tensor in node.tensors))


def has_per_axis_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.quantization.is_per_tensor


def is_near(got: object, want: object, in_half_precision: bool) -> bool:
    """Returns whether constants are the wanted ones, as far as a file of that precision can hold them."""
    first = np.asarray(got)
    second = np.asarray(want)
    return first.shape == second.shape and np.allclose(first, second, 1e-3 if in_half_precision else 1e-6, 0)


@dataclass(frozen=True)
class Matcher:
    """Looks back from a tensor of the new graph at the nodes that make it.

    It matches only nodes that are `is_plain`.
    """

    builder: GraphBuilder

    def node(self, tensor: Tensor, *labels: str) -> Node | None:
        """Returns the node that makes the tensor, if it has one of the labels."""
        node = self.builder.producer(tensor)
        return node if node and node.op.label in labels and is_plain(node) else None

    def operands(self, tensor: Tensor, *labels: str) -> tuple[Tensor, ...]:
        return node.inputs if (node := self.node(tensor, *labels)) else ()

    def commuted_operands(self, tensor: Tensor, label: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the operands of a commutative operation, in both orders."""
        if operands := self.operands(tensor, label):
            yield from ((operands[0], operands[1]), (operands[1], operands[0]))

    def has_half_constants(self, tensor: Tensor, x: Tensor, depth: int = 2 * _MAX_DEPTH) -> bool:
        """Returns whether a formula of `x` was written in half precision, even if it is now computed in float32."""
        if tensor.dtype.is_half or tensor is x:
            return True
        if (value := scalar_value(tensor)) is not None:
            with np.errstate(over="ignore"):
                return float(np.float16(value)) == value
        if not (depth and (node := self.builder.producer(tensor))):
            return False
        return all(self.has_half_constants(operand, x, depth - 1) for operand in node.inputs)

    def unscaled(self, tensor: Tensor) -> tuple[float, Tensor]:
        """Splits a tensor into a constant factor and a tensor of the same shape. The factor is 1 if it has none."""
        scale = 1.0
        for _ in range(_MAX_DEPTH):
            term = self._scaled_term(tensor)
            if term is None:
                break
            source, factor = term
            if source.shape != tensor.shape or not np.isfinite(factor):
                break
            tensor = source
            scale *= factor
        return scale, tensor

    def _scaled_term(self, tensor: Tensor) -> tuple[Tensor, float] | None:
        """Matches a product or a quotient of a tensor and a number, and returns the tensor and its factor."""
        if division := self.operands(tensor, "divide"):
            divisor = scalar_value(division[1])
            return (division[0], 1 / divisor) if divisor else None
        for x, other in self.commuted_operands(tensor, "multiply"):
            if factor := scalar_value(other):
                return x, factor
        return None

    def polynomial(self, tensor: Tensor, x: Tensor, depth: int = _MAX_DEPTH) -> list[float] | None:
        """Returns the tensor's coefficients as a polynomial in `x`, from the constant one up, or else None."""
        if tensor is x:
            return [0.0, 1.0]
        if (value := scalar_value(tensor)) is not None:
            return [value or 0.0]
        if not (depth and (node := self.node(tensor, "add", "multiply", "divide", "square"))):
            return None
        left, right = (self.polynomial(node.inputs[side], x, depth - 1) for side in (0, -1))
        if not (left and right) or (node.op.label == "divide" and (len(right) > 1 or not right[0])):
            return None
        if node.op.label == "add":
            return [float(c) for c in np.polynomial.polynomial.polyadd(left, right)]
        return [float(c) for c in np.convolve(left, [1 / right[0]] if node.op.label == "divide" else right)]
