"""Graphs are immutable; a change is a replay of every node through a builder."""

from collections.abc import Callable, Sequence

from inferd.graph.builder import GraphBuilder
from inferd.graph.graph import Graph, Node
from inferd.graph.tensor import Tensor

#: Given a node of the old graph and its operands in the new one, returns what replaces its outputs, or None to keep it.
Rule = Callable[[Node, Sequence[Tensor]], Tensor | tuple[Tensor, ...] | None]


def replay(graph: Graph, builder: GraphBuilder, inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """Add the graph's nodes to the builder, applied to `inputs`, and return what stands for its outputs.

    Inputs that are more specific give outputs that are. Bodies are kept as they are. The two graphs may share tensors.
    """
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [new.get(tensor, tensor) for tensor in node.inputs]
        results = rule(node, operands) or builder.carry_over(node, operands)
        new.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True))
    return tuple(new.get(tensor, tensor) for tensor in graph.outputs)
