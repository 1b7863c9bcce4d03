"""Finds the float tensors that hold only whole numbers. Readers compute with those where a format has integers."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.graph import ops
from inferd.graph.graph import Graph, Node
from inferd.graph.tensor import Tensor

_ROUNDINGS = ("round", "floor", "ceil", "trunc")


def whole_ranges(graph: Graph) -> dict[Tensor, ops.Bounds]:
    """Returns bounds for each unquantised float tensor whose finite values are known to be whole numbers."""
    ranges: dict[Tensor, ops.Bounds] = {}
    for node in graph.nodes:
        if node.outputs and node.outputs[0].dtype.is_float and (bounds := _range(node, ranges)):
            ranges[node.output] = bounds
    return ranges


def _range(node: Node, ranges: dict[Tensor, ops.Bounds]) -> ops.Bounds | None:
    first = ranges.get(node.inputs[0]) if node.inputs else None
    if node.op.label in _ROUNDINGS:
        return first or ops.UNBOUNDED
    match node.op:
        case ops.Reshape() | ops.Transpose() | ops.Slice():
            return first
        case ops.Clamp(bounds) if first:
            return _clamped(first, bounds)
        case ops.Binary() if node.op.label in ("add", "subtract"):
            left, right = (ranges.get(x) or _of_number(x) for x in node.inputs)
            if left and right:
                low, high = right if node.op.label == "add" else (-right[1], -right[0])
                return _clamped((left[0] + low, left[1] + high), node.op.activation)
        case ops.Conv() | ops.FullyConnected() if first and not node.op.quantize_input and len(node.inputs) == 2:
            quantization = node.inputs[1].quantization
            has_whole_weights = quantization and np.all(quantization.scale == 1)
            return _clamped(ops.UNBOUNDED, node.op.activation) if has_whole_weights else None
    return None


def _of_number(x: Tensor) -> ops.Bounds | None:
    value = float(x.real_value().item()) if x.is_constant and x.value.size == 1 else math.nan
    return (value, value) if value.is_integer() else None


def _clamped(values: Sequence[float], bounds: ops.Bounds) -> ops.Bounds | None:
    low, high = (min(max(value, bounds[0]), bounds[1]) for value in values)
    return (low, high) if all(math.isinf(bound) or float(bound).is_integer() for bound in bounds) else None
