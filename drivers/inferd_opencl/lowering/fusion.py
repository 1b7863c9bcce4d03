"""Finds the nodes that a layer's kernel can compute too.

1. An activation of the result. SiLU is a sigmoid and a product in the graph.
2. The addition of a residual, before or after that activation.
3. Reshapes between those.
4. A factor for each channel of a pointwise layer's input, as in squeeze-and-excite.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd_opencl.lowering.encodings import UNBOUNDED, output_stage

#: These are in the order of the enum in activations.cl.
ACTIVATIONS = ("identity", "tanh", "sigmoid", "swish", "gelu", "gelu_tanh", "hard_swish", "elu", "leaky_relu")


@dataclass
class FusedLayer:
    """What a layer's kernel reads, and what it does between its sum and its store. Only `fuse` changes it.

    Each `after_` field is an output stage, so that a tensor that is fused away is still quantised.
    """

    input: Tensor
    #: It has the layer's elements in their order, but may have another shape.
    result: Tensor
    after_bias: Array
    channel_scales: Tensor | None = None
    activation: str | None = None
    #: If this is given, the activation is a gate: it gets this stage, and is then multiplied by its own operand.
    after_gate: Array | None = None
    after_activation: Array | None = None
    residual: Tensor | None = None
    after_residual: Array | None = None
    is_residual_first: bool = False
    #: These are the nodes from the layer to the result.
    chain: list[Node] = field(default_factory=list)

    def extend(self, *nodes: Node) -> None:
        self.chain += nodes
        self.result = nodes[-1].output


def is_pointwise(op: ops.Conv, node: Node) -> bool:
    x, weights = (tensor.fixed_shape for tensor in node.inputs[:2])
    taps = weights[1:3]
    return taps == op.window.strides == (1, 1) and op.window.resolve(x[1:3], taps) == ops.NO_PADDING


def fuse(graph: Graph) -> list[tuple[Node, FusedLayer | None]]:
    """Returns the nodes that are left, in an order in which they can run. Each layer comes with what it absorbs."""
    fuser = _Fuser(graph)
    # Each is keyed by the last node that it absorbs, since the residual may be made after the layer.
    layers = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted):
            layer = fuser.fused(node.op, node)
            layers[layer.chain[-1]] = node, layer
    return [layers.get(node, (node, None)) for node in graph.nodes if node in layers or node not in fuser.absorbed]


class _Fuser:
    """Grows the layers of one graph, in their order. No node goes to two of them."""

    def __init__(self, graph: Graph) -> None:
        self._producers = graph.producers
        #: An output of the graph has no entries, so that nothing takes it away.
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in node.inputs:
                self._readers[tensor].append(node)
        for tensor in graph.outputs:
            self._readers[tensor] = []
        self.absorbed: set[Node] = set()

    def fused(self, op: ops.Weighted, node: Node) -> FusedLayer:
        layer = FusedLayer(node.inputs[0], node.output, output_stage(node.output, op.activation), chain=[node])
        if isinstance(op, ops.Conv) and op.groups == 1 and not op.quantize_input and is_pointwise(op, node):
            self._take_channel_scales(layer)
        self._take_reshapes(layer)
        self._take_activation(layer)
        self._take_residual(layer)
        if layer.residual and not layer.activation:
            self._take_activation(layer)
            layer.is_residual_first = bool(layer.activation)
        self.absorbed.update(layer.chain)
        return layer

    def _take_channel_scales(self, layer: FusedLayer) -> None:
        """A product that is rounded or clamped stays apart, since each block of outputs would repeat that."""
        product = self._producers.get(layer.input)
        if not product or product in self.absorbed or self._readers[layer.input] != layer.chain:
            return
        if product.op != ops.Binary(ops.BinaryFunction.MULTIPLY, activation=UNBOUNDED) or layer.input.quantization:
            return
        images, _, _, channels = layer.input.shape
        for x, scales in (product.inputs, product.inputs[::-1]):
            shape = (1,) * (4 - scales.rank) + scales.shape
            if x.shape == layer.input.shape and shape in ((1, 1, 1, channels), (images, 1, 1, channels)):
                layer.input = x
                layer.channel_scales = scales
                self.absorbed.add(product)
                return

    def _take_reshapes(self, layer: FusedLayer) -> None:
        while len(nodes := self._readers[layer.result]) == 1 and isinstance(nodes[0].op, ops.Reshape):
            layer.extend(*nodes)

    def _take_activation(self, layer: FusedLayer) -> None:
        match nodes := self._readers[layer.result]:
            case [Node(ops.Clamp(bounds)) as last]:
                layer.activation = "identity"
                layer.after_activation = output_stage(last.output, bounds)
            case [Node(ops.Unary(function, alpha)) as last] if function in ACTIVATIONS:
                layer.activation = function
                layer.after_activation = output_stage(last.output, alpha=alpha)
            case [
                Node(ops.Unary(ops.UnaryFunction.SIGMOID)) as gate,
                Node(ops.Binary(function=ops.BinaryFunction.MULTIPLY, activation=bounds)) as last,
            ] if self._readers[gate.output] == [last]:
                if gate.output.quantization:
                    layer.activation = "sigmoid"
                    layer.after_gate = output_stage(gate.output)
                else:
                    layer.activation = "swish"
                layer.after_activation = output_stage(last.output, bounds)
            case _:
                return
        layer.extend(*nodes)
        self._take_reshapes(layer)

    def _take_residual(self, layer: FusedLayer) -> None:
        """The residual must have the layer's rows, or it would have to be copied."""
        match self._readers[layer.result]:
            case [Node(ops.Binary(function=ops.BinaryFunction.ADD, activation=bounds), (left, right)) as addition] if (
                left.shape == right.shape
                and left.shape[-1:] == layer.chain[0].output.shape[-1:]
                and addition not in self.absorbed
            ):
                layer.residual = right if left is layer.result else left
                layer.after_residual = output_stage(addition.output, bounds)
                layer.extend(addition)
                self._take_reshapes(layer)
