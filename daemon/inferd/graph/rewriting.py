"""Graphs are immutable; a change is a replay of every node through a builder."""

from collections.abc import Callable, Sequence

from inferd.graph.builder import GraphBuilder
from inferd.graph.graph import Graph, Node
from inferd.graph.tensor import Tensor

#: Given a node of the old graph and its operands in the new one, returns its replacement, or None to keep it.
Rule = Callable[[Node, Sequence[Tensor]], Tensor | None]


def replay(graph: Graph, builder: GraphBuilder, inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """Add the graph's nodes to the builder, applied to `inputs`, and return what stands for its outputs.

    Shapes are inferred again, so inputs that are more specific give outputs that are. Bodies are kept as they are.
    """
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [new.get(tensor, tensor) for tensor in node.inputs]
        if replacement := rule(node, operands):
            new[node.output] = replacement
        else:
            outputs = builder.add_node(node.op, operands, node.bodies, [tensor.encoding for tensor in node.outputs])
            new.update(zip(node.outputs, outputs, strict=True))
    return tuple(new.get(tensor, tensor) for tensor in graph.outputs)
