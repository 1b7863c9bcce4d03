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
    """One use of an operation."""

    op: Operation
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: The graphs that a control-flow operation runs.
    bodies: tuple[Graph, ...] = ()
    #: That of the file's node which it comes from, or the last of those that were fused into it. It need not be unique.
    name: str = ""

    def __repr__(self) -> str:
        return f"{self.op.label}({', '.join(map(str, self.inputs))})"

    def blamed(self, problem: object) -> OperandError:
        """An error that says which of the file's nodes has the problem."""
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
        """Without those of its bodies. A free dimension counts as 1."""
        return self.op.multiply_adds(self)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Each reads only inputs, constants and the outputs of earlier ones."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @classmethod
    def around(cls, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> Graph:
        """The graph of these nodes, whose inputs are whatever they need and do not make."""
        nodes = tuple(nodes)
        outputs = tuple(outputs)
        made = {tensor for node in nodes for tensor in node.outputs}
        needed = dict.fromkeys([*(tensor for node in nodes for tensor in node.inputs), *outputs])
        return cls(tuple(tensor for tensor in needed if tensor not in made and not tensor.is_constant), nodes, outputs)

    @cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def use_counts(self) -> dict[Tensor, int]:
        """How often each tensor is an operand or an output."""
        counts: dict[Tensor, int] = {}
        for tensor in (*(tensor for node in self.nodes for tensor in node.inputs), *self.outputs):
            counts[tensor] = counts.get(tensor, 0) + 1
        return counts

    def uses(self, kind: type[Operation]) -> bool:
        """Tells whether a node has this operation, also in a branch or a loop."""
        return any(isinstance(node.op, kind) or any(body.uses(kind) for body in node.bodies) for node in self.nodes)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> tuple[Node, ...]:
    """The nodes that the outputs depend on, in their order."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))
