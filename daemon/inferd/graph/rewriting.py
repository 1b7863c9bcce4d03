"""Graphs are immutable; a change is a replay of every node through a builder."""

from collections.abc import Callable, Sequence

from inferd.graph.builder import GraphBuilder
from inferd.graph.errors import OperandError
from inferd.graph.graph import Graph, Node
from inferd.graph.tensor import Tensor

#: Given a node of the old graph and its operands in the new one, returns what replaces its outputs, or None to keep it.
Rule = Callable[[Node, Sequence[Tensor]], Tensor | tuple[Tensor, ...] | None]


def replay(graph: Graph, builder: GraphBuilder, inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """Add the graph's nodes to the builder, applied to `inputs`, and return what stands for its outputs.

    Inputs that are more specific give outputs that are. Bodies are kept as they are. The two graphs may share tensors.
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
        for old, result in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True):
            new[old] = result
            if old.name and result is not old:
                builder.name_tensor(result, old.name)
    builder.node_name = outer_name
    return tuple(new.get(tensor, tensor) for tensor in graph.outputs)
