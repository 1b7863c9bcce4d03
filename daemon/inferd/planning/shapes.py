"""Free dimensions: which nodes follow from a request's shapes alone, and a step's graph once those are known."""

import sys
from collections.abc import Sequence

import numpy as np

from inferd.graph import Graph, GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import Evaluator
from inferd.graph.rewriting import replay
from inferd.graph.shapes import Shape
from inferd.passes.context import Context
from inferd.passes.identities import drop_identities


def shape_arithmetic(graph: Graph) -> set[Node]:
    """The nodes that read nothing but shapes and constants. They are folded for each shape, and need no driver."""
    nodes: set[Node] = set()
    for node in graph.nodes:
        follows = all(tensor.is_constant or graph.producers.get(tensor) in nodes for tensor in node.inputs)
        if isinstance(node.op, ops.ShapeOf) or (follows and node.op.is_pure and not node.bodies):
            nodes.add(node)
    return nodes


def depends_on_data(node: Node, graph: Graph, arithmetic: set[Node]) -> bool:
    """Whether the node's output shape is decided by the values in a request."""
    return not all(tensor.is_constant or graph.producers.get(tensor) in arithmetic for tensor in node.shape_operands)


def specialize(graph: Graph, shapes: Sequence[Shape], evaluate: Evaluator) -> Graph:
    """The graph for inputs of these shapes. Its outputs may be constants or inputs, and its inputs may go unread.

    Raises `OperandError` if the graph rejects the shapes.
    """
    inputs = [tensor.with_shape(shape) for tensor, shape in zip(graph.inputs, shapes, strict=True)]
    # There is only one tensor of a shape with no elements, so drivers never have to take one.
    operands = [_empty(tensor) if tensor.is_fixed and 0 in tensor.shape else tensor for tensor in inputs]
    context = Context(graph, GraphBuilder(evaluate, fold_limit=sys.maxsize), evaluate)
    outputs = replay(graph, context.builder, operands, lambda node, new: drop_identities(context, node, new))
    return context.builder.finish(inputs, outputs)


def _empty(like: Tensor) -> Tensor:
    return Tensor.constant(np.empty(like.fixed_shape, like.dtype.numpy), like.quantization)
