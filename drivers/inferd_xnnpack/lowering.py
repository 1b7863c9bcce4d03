"""The table that says, for each operation, when XNNPACK refuses it and how it is defined there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.library import MAX_RANK
from inferd_xnnpack.subgraph import Subgraph, can_store

#: Each takes the node's operation first, so that it can name its type.
Define = Callable[[Any, Subgraph, Node], None]
Refusal = Callable[[Any, Node], str | None]
Predicate = Callable[[Any, Node], bool]
_Define = TypeVar("_Define", bound=Define)


@dataclass(frozen=True)
class _Lowering:
    define: Define
    refusal: Refusal
    takes_quantized: Predicate


_LOWERINGS: dict[type[ops.Operation], _Lowering] = {}


def always(op: ops.Operation, node: Node) -> bool:
    return True


def lowering(
    *kinds: type[ops.Operation],
    refusal: Refusal = lambda op, node: None,
    takes_quantized: Predicate = lambda op, node: False,
) -> Callable[[_Define], _Define]:
    """Where `takes_quantized` is false for a node, it is computed in float32 between two conversions."""

    def register(define: _Define) -> _Define:
        _LOWERINGS.update(dict.fromkeys(kinds, _Lowering(define, refusal, takes_quantized)))
        return define

    return register


def refuse(node: Node) -> str | None:
    if (entry := _LOWERINGS.get(type(node.op))) is None:
        return f"it has no {node.op.label}"
    for tensor in _activations(node):
        if not can_store(tensor.encoding):
            return f"it has no {node.op.label} of {tensor.encoding}"
        if tensor.rank > MAX_RANK:
            return f"it takes at most {MAX_RANK} dimensions"
    return entry.refusal(node.op, node)


def define(subgraph: Subgraph, node: Node) -> None:
    entry, activations = _LOWERINGS[type(node.op)], _activations(node)
    if not any(tensor.quantization for tensor in activations) or entry.takes_quantized(node.op, node):
        entry.define(node.op, subgraph, node)
        return
    inputs = tuple(
        subgraph.converted(x, ElementType.FLOAT32) if x.quantization and x in activations else x for x in node.inputs
    )
    result = Tensor(inputs[0].dtype, node.output.shape) if node.output.quantization else node.output
    entry.define(node.op, subgraph, Node(node.op, inputs, (result,)))
    if result is not node.output:
        subgraph.convert(result, node.output)


def emit(subgraph: Subgraph, op: ops.Operation, *operands: Tensor, into: Tensor | None = None) -> Tensor:
    """Define one of the operations that another is made of."""
    output = into or op.infer(*operands)
    define(subgraph, Node(op, operands, (output,)))
    return output


def define_in_float32(subgraph: Subgraph, node: Node) -> None:
    """For a node with one operand, whose half-precision kernel will not do."""
    subgraph.convert(emit(subgraph, node.op, subgraph.converted(node.inputs[0], ElementType.FLOAT32)), node.output)


def _activations(node: Node) -> tuple[Tensor, ...]:
    """The tensors that become values as they are: not weights, sizes or indices."""
    only_first = isinstance(node.op, ops.Weighted | ops.Gather) or node.op.shape_operands
    return node.inputs[:1] + node.outputs if only_first else node.tensors


def same_encoding(op: ops.Operation, node: Node) -> bool:
    return node.inputs[0].encoding == node.output.encoding


def scale_of(tensor: Tensor) -> float:
    return float(tensor.quantization.scale) if tensor.quantization else 1.0


def sides(padding: ops.Padding) -> tuple[int, int, int, int]:
    """In XNNPACK's order."""
    (top, bottom), (left, right) = padding
    return top, right, bottom, left
