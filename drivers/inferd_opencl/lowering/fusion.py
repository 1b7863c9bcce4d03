"""Finds what a layer's kernel can do before its store: an activation, and then the addition of a residual."""

from collections import defaultdict
from dataclasses import dataclass

from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd_opencl.lowering.encodings import stage

#: In the order of the enum in activations.cl.
ACTIVATIONS = ("identity", "tanh", "sigmoid", "swish", "gelu", "gelu_tanh", "hard_swish", "elu", "leaky_relu")


@dataclass
class Ending:
    """Each tensor that is fused away is still rounded to its grid."""

    result: Tensor
    after_bias: Array
    activation: str | None = None
    after_activation: Array | None = None
    residual: Tensor | None = None
    after_residual: Array | None = None


def fuse(graph: Graph) -> list[tuple[Node, Ending | None]]:
    """The nodes that are left, in an order in which they can run. Each layer has an ending."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    for tensor in graph.outputs:
        readers[tensor] = []
    absorbed: set[Node] = set()
    # By the last node of each, since the residual may be made after the layer.
    steps: dict[Node, tuple[Node, Ending | None]] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted):
            ending = Ending(node.output, stage(node.output, node.op.activation))
            chain = [node, *_take_activation(ending, readers), *_take_residual(ending, readers, absorbed)]
            absorbed.update(chain)
            steps[chain[-1]] = node, ending
        elif node not in absorbed:
            steps[node] = node, None
    return [steps[node] for node in graph.nodes if node in steps]


def _take_activation(ending: Ending, readers: dict[Tensor, list[Node]]) -> list[Node]:
    match nodes := readers[ending.result]:
        case [Node(ops.Clamp(bounds)) as last]:
            ending.activation = "identity"
            ending.after_activation = stage(last.output, bounds)
        case [Node(ops.Unary(function, alpha)) as last] if function in ACTIVATIONS:
            ending.activation = function
            ending.after_activation = stage(last.output, alpha=alpha)
        case [
            Node(ops.Unary(ops.UnaryFunction.SIGMOID)) as gate,
            Node(ops.Binary(function=ops.BinaryFunction.MULTIPLY, activation=bounds)) as last,
        ] if readers[gate.output] == [last] and not gate.output.quantization:
            ending.activation = "swish"
            ending.after_activation = stage(last.output, bounds)
        case _:
            return []
    ending.result = last.output
    return nodes


def _take_residual(ending: Ending, readers: dict[Tensor, list[Node]], absorbed: set[Node]) -> list[Node]:
    match readers[ending.result]:
        case [Node(ops.Binary(function=ops.BinaryFunction.ADD, activation=bounds), (left, right)) as addition] if (
            left.shape == right.shape and addition not in absorbed
        ):
            ending.residual = right if left is ending.result else left
            ending.result = addition.output
            ending.after_residual = stage(addition.output, bounds)
            return [addition]
    return []
