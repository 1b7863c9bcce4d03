"""Nodes and graphs: what readers make, passes rewrite and drivers run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from inferd.graph.errors import OperandError
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.ops.base import Operation


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One use of an operation, with its input and output tensors. It is immutable, and equal only to itself."""

    op: Operation
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: A control-flow operation runs these subgraphs.
    bodies: tuple[Graph, ...] = ()
    #: This is the name of the file's node that it comes from, or of the last one fused into it. It need not be unique.
    name: str = ""

    def __repr__(self) -> str:
        return f"{self.op.label}({', '.join(map(str, self.inputs))})"

    def blamed(self, problem: object) -> OperandError:
        """Returns an error that says which of the file's nodes has the problem."""
        return OperandError(f"node {self.name!r}: {problem}" if self.name else str(problem))

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def shape_operands(self) -> tuple[Tensor, ...]:
        return tuple(self.inputs[position] for position in self.op.shape_operands)

    @property
    def multiply_adds(self) -> int:
        """Counts the node's multiply-adds, without those of its bodies. A free dimension counts as 1."""
        return self.op.multiply_adds(self)


@dataclass(frozen=True, eq=False)
class Graph:
    """An immutable list of nodes in topological order. Each reads only inputs, constants and earlier nodes' outputs."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def around(cls, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> Graph:
        """Returns the graph of these nodes, whose inputs are whatever they need and do not make."""
        nodes = tuple(nodes)
        outputs = tuple(outputs)
        made = {tensor for node in nodes for tensor in node.outputs}
        operands = [tensor for node in nodes for tensor in node.inputs]
        needed = dict.fromkeys([*operands, *outputs])
        inputs = tuple(tensor for tensor in needed if tensor not in made and not tensor.is_constant)
        return cls(inputs, nodes, outputs)

    @cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def use_counts(self) -> dict[Tensor, int]:
        """Returns how often each tensor is an operand or an output."""
        counts: dict[Tensor, int] = {}
        for tensor in (*(tensor for node in self.nodes for tensor in node.inputs), *self.outputs):
            counts[tensor] = counts.get(tensor, 0) + 1
        return counts

    def uses(self, kind: type[Operation]) -> bool:
        """Tells whether a node has this operation, also in a branch or a loop."""
        return any(isinstance(node.op, kind) or any(body.uses(kind) for body in node.bodies) for node in self.nodes)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> tuple[Node, ...]:
    """Returns the nodes that the outputs depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))
