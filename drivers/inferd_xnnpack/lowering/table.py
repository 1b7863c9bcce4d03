"""The table that says, for each operation, when XNNPACK refuses it and how it is defined there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from inferd.graph import ElementType, Node, Quantization, Tensor, ops
from inferd_xnnpack.lowering.subgraph import Subgraph, can_store
from inferd_xnnpack.runtime.library import XNN_MAX_RANK

#: Each of these functions takes the node's operation first, so that it can name its type.
Define = Callable[[Any, Subgraph, Node], None]
Refusal = Callable[[Any, Node], str | None]
Predicate = Callable[[Any, Node], bool]
_Define = TypeVar("_Define", bound=Define)


@dataclass(frozen=True)
class _Lowering:
    """How one kind of operation is defined in a subgraph, and which of its nodes XNNPACK takes."""

    define: Define
    refusal: Refusal
    takes_quantized: Predicate
    takes_half: bool


_LOWERINGS: dict[type[ops.Operation], _Lowering] = {}


def always(op: ops.Operation, node: Node) -> bool:
    return True


def lowering(
    *kinds: type[ops.Operation],
    refusal: Refusal = lambda op, node: None,
    takes_quantized: Predicate = lambda op, node: False,
    takes_half: bool = True,
) -> Callable[[_Define], _Define]:
    """A node in an encoding that its lowering does not take is computed in float32, between conversions."""

    def register(define: _Define) -> _Define:
        _LOWERINGS.update(dict.fromkeys(kinds, _Lowering(define, refusal, takes_quantized, takes_half)))
        return define

    return register


def has_lowering(op: ops.Operation) -> bool:
    return type(op) in _LOWERINGS


def refuse(node: Node) -> str | None:
    if (entry := _LOWERINGS.get(type(node.op))) is None:
        return f"it has no {node.op.label}"
    for tensor in _activations(node):
        if not can_store(tensor.encoding):
            return f"it has no {node.op.label} of {tensor.encoding}"
        if tensor.rank > XNN_MAX_RANK:
            return f"it takes at most {XNN_MAX_RANK} dimensions"
    return entry.refusal(node.op, node)


def define(subgraph: Subgraph, node: Node) -> None:
    entry = _LOWERINGS[type(node.op)]
    activations = _activations(node)
    if any(tensor.quantization for tensor in activations):
        is_taken = entry.takes_quantized(node.op, node)
    else:
        is_taken = entry.takes_half
    widened = () if is_taken else [tensor for tensor in activations if tensor.dtype is not ElementType.FLOAT32]
    inputs = tuple(subgraph.converted(x, ElementType.FLOAT32) if x in widened else x for x in node.inputs)
    result = Tensor(ElementType.FLOAT32, node.output.shape) if node.output in widened else node.output
    entry.define(node.op, subgraph, Node(node.op, inputs, (result,)))
    if result is not node.output:
        subgraph.convert(result, node.output)


def emit(subgraph: Subgraph, op: ops.Operation, *operands: Tensor, into: Tensor | None = None) -> Tensor:
    """Defines one of the operations that another is made of."""
    output = into or op.infer(*operands)
    define(subgraph, Node(op, operands, (output,)))
    return output


def combine(
    subgraph: Subgraph, function: ops.BinaryFunction, *terms: Tensor | float, bounds: ops.Bounds = ops.UNBOUNDED
) -> Tensor:
    """Emits arithmetic in float32, of which an operand may be a number."""
    operands = (term if isinstance(term, Tensor) else Tensor.constant(np.float32(term)) for term in terms)
    return emit(subgraph, ops.Binary(function, activation=bounds), *operands)


def _activations(node: Node) -> tuple[Tensor, ...]:
    """The tensors that become values as they are: not weights or sizes."""
    only_first = isinstance(node.op, ops.Weighted) or node.op.shape_operands
    return node.inputs[:1] + node.outputs if only_first else node.tensors


def same_encoding(op: ops.Operation, node: Node) -> bool:
    return node.inputs[0].encoding == node.output.encoding


def scale_of(tensor: Tensor) -> float:
    return float(tensor.quantization.scale) if tensor.quantization else 1.0


def stored_as(x: Tensor, dtype: ElementType) -> Tensor:
    """A tensor for the same real values as an 8-bit one, stored signed or unsigned as `dtype` says."""
    assert x.quantization
    zero_point = x.quantization.zero_point + dtype.limits[0] - x.dtype.limits[0]
    return x if x.dtype is dtype else Tensor(dtype, x.shape, Quantization.of(x.quantization.scale, zero_point))
