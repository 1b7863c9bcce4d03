"""Graphs are immutable; a change is a replay of every node through a builder."""

from collections.abc import Callable, Sequence

from inferd.graph.builder import GraphBuilder
from inferd.graph.errors import OperandError
from inferd.graph.graph import Graph, Node
from inferd.graph.tensor import Tensor

#: A rule takes a node of the old graph and its operands in the new one. It returns what replaces the node's outputs, or
#: None to keep the node.
Rule = Callable[[Node, Sequence[Tensor]], Tensor | tuple[Tensor, ...] | None]


def replay(graph: Graph, builder: GraphBuilder, inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """Adds the graph's nodes to the builder, applied to `inputs`, and returns what stands for its outputs.

    More specific inputs give more specific outputs. Bodies are kept as they are. The two graphs may share tensors.
    The nodes and results that replace a node take its names.
    """
    new = dict(zip(graph.inputs, inputs, strict=True))
    outer_name = builder.node_name
    for node in graph.nodes:
        operands = [new.get(tensor, tensor) for tensor in node.inputs]
        builder.node_name = node.name
        try:
            results = rule(node, operands) or builder.carry_over(node, operands)
        except OperandError as error:
            raise node.blamed(error) from None
        replacements = results if isinstance(results, tuple) else (results,)
        for old, result in zip(node.outputs, replacements, strict=True):
            new[old] = result
            if old.name and result is not old:
                builder.name_tensor(result, old.name)
    builder.node_name = outer_name
    return tuple(new.get(tensor, tensor) for tensor in graph.outputs)
