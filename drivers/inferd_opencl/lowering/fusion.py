"""Finds what a layer's kernel can do before its store: an activation, and then the addition of a residual."""

from collections import defaultdict
from dataclasses import dataclass

from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd_opencl.lowering.encodings import output_stage

#: These are in the order of the enum in activations.cl.
ACTIVATIONS = ("identity", "tanh", "sigmoid", "swish", "gelu", "gelu_tanh", "hard_swish", "elu", "leaky_relu")


@dataclass
class Epilogue:
    """What a layer's kernel does between its sum and its store. Only `fuse` changes it.

    Each `after_` field is an output stage, so that a tensor that is fused away is still quantised.
    """

    result: Tensor
    after_bias: Array
    activation: str | None = None
    after_activation: Array | None = None
    residual: Tensor | None = None
    after_residual: Array | None = None


def fuse(graph: Graph) -> list[tuple[Node, Epilogue | None]]:
    """Returns the nodes that are left, in an order in which they can run. Each layer has an epilogue."""
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    for tensor in graph.outputs:
        readers[tensor] = []
    absorbed: set[Node] = set()
    # Each is keyed by the last node that it absorbs, since the residual may be made after the layer.
    remaining: dict[Node, tuple[Node, Epilogue | None]] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted):
            epilogue = Epilogue(node.output, output_stage(node.output, node.op.activation))
            chain = [node, *_take_activation(epilogue, readers), *_take_residual(epilogue, readers, absorbed)]
            absorbed.update(chain)
            remaining[chain[-1]] = node, epilogue
        elif node not in absorbed:
            remaining[node] = node, None
    return [remaining[node] for node in graph.nodes if node in remaining]


def _take_activation(epilogue: Epilogue, readers: dict[Tensor, list[Node]]) -> list[Node]:
    match nodes := readers[epilogue.result]:
        case [Node(ops.Clamp(bounds)) as last]:
            epilogue.activation = "identity"
            epilogue.after_activation = output_stage(last.output, bounds)
        case [Node(ops.Unary(function, alpha)) as last] if function in ACTIVATIONS:
            epilogue.activation = function
            epilogue.after_activation = output_stage(last.output, alpha=alpha)
        case [
            Node(ops.Unary(ops.UnaryFunction.SIGMOID)) as gate,
            Node(ops.Binary(function=ops.BinaryFunction.MULTIPLY, activation=bounds)) as last,
        ] if readers[gate.output] == [last] and not gate.output.quantization:
            epilogue.activation = "swish"
            epilogue.after_activation = output_stage(last.output, bounds)
        case _:
            return []
    epilogue.result = last.output
    return nodes


def _take_residual(epilogue: Epilogue, readers: dict[Tensor, list[Node]], absorbed: set[Node]) -> list[Node]:
    match readers[epilogue.result]:
        case [Node(ops.Binary(function=ops.BinaryFunction.ADD, activation=bounds), (left, right)) as addition] if (
            left.shape == right.shape and addition not in absorbed
        ):
            epilogue.residual = right if left is epilogue.result else left
            epilogue.result = addition.output
            epilogue.after_residual = output_stage(addition.output, bounds)
            return [addition]
    return []
