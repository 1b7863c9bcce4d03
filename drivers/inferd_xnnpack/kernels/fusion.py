"""Finds the layers that our own kernels can compute, each with the nodes around it that cost next to nothing there."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from inferd.graph import ElementType, Graph, Node, SymbolicShapes, Tensor, ops, whole_ranges
from inferd_xnnpack.kernels.activations import activation_after, byte_function_after, is_unclamped
from inferd_xnnpack.kernels.fused_layer import DepthwiseChain, FusedLayer
from inferd_xnnpack.kernels.weighted_sum import WeightedSum, with_gather, with_product
from inferd_xnnpack.lowering.elementwise import has_integer_kernel
from inferd_xnnpack.lowering.subgraph import can_store
from inferd_xnnpack.lowering.weights import ACTIVATION_TYPES, MAX_CENTERED, arithmetic_of

_MULTIPLY = ops.Binary(ops.BinaryFunction.MULTIPLY)


def is_operand(x: Tensor, in_half: bool = False) -> bool:
    """Whether our layers read and write such a tensor."""
    has_type = can_store(x.encoding) and (in_half or x.dtype is not ElementType.FLOAT16)
    return has_type and not x.is_constant and 0 not in x.shape


def is_layer(node: Node, in_half: bool = False) -> bool:
    """Whether the node is a layer from reals to reals, or one that XNNPACK would compute in integers."""
    if not isinstance(node.op, ops.Conv | ops.FullyConnected) or node.op.quantize_input:
        return False
    x = node.inputs[0]
    y = node.output
    if not (is_operand(x, in_half) and is_operand(y, in_half)):
        return False
    return arithmetic_of(node.op, node) in ACTIVATION_TYPES if x.quantization or y.quantization else x.dtype is y.dtype


def _adds_like(layer: FusedLayer, add: Node) -> bool:
    """Whether the addition computes in the layer's own kind of arithmetic."""
    assert isinstance(add.op, ops.Binary)
    return has_integer_kernel(add.op, add) if layer.is_quantized else _has_type(add, layer.real_type)


class Fuser:
    """Finds the nodes of a graph that can share a kernel. Its caller adds those that it does fuse to `taken`."""

    def __init__(self, graph: Graph, shapes: SymbolicShapes, in_half: bool = False) -> None:
        self._graph = graph
        self._shapes = shapes
        self._in_half = in_half
        self._ranges = whole_ranges(graph)
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for x in dict.fromkeys(node.inputs):
                self._readers[x].append(node)
        #: The nodes that have been given to a stage, and so can join no other.
        self.taken: set[Node] = set()

    def is_layer(self, node: Node) -> bool:
        return is_layer(node, self._in_half)

    def layer_at(self, head: Node) -> FusedLayer:
        x, weights, *bias = head.inputs
        largest = max(map(abs, self._ranges.get(x, (np.inf,))))
        is_whole = x.dtype is ElementType.FLOAT32 and largest <= MAX_CENTERED
        layer = FusedLayer(head, (head,), x, bool(x.quantization) or is_whole, self._is_narrow(x))
        if layer.is_quantized:
            nodes = byte_function_after(head.output, self._graph, self._free_readers)
            return self._with_residual(replace(layer, nodes=(head, *nodes), byte_function=nodes))
        if layer.op.activation == ops.UNBOUNDED:
            if head.output in self._ranges and weights.quantization and not bias:
                layer = self._with_scaling(layer)
            layer = self._with_activation(layer)
        layer = self._with_residual(self._with_gate(layer))
        is_linear = not layer.activation and all(map(is_unclamped, layer.nodes))
        return self._with_rounding(self._with_activation(layer) if is_linear else layer)

    def _with_rounding(self, layer: FusedLayer) -> FusedLayer:
        """Fuses the conversion with which a first layer, in float32, hands over to those in half precision."""
        node = self._only_reader(layer.output)
        if not (
            self._in_half and node and isinstance(node.op, ops.Convert) and node.output.dtype is ElementType.FLOAT16
        ):
            return layer
        is_plain = _is_dense(layer) and layer.weights.fixed_shape[1] > 1 and not layer.residual
        return replace(layer, nodes=(*layer.nodes, node)) if is_plain else layer

    def _with_activation(self, layer: FusedLayer) -> FusedLayer:
        activation = activation_after(layer.output, self._graph, self._free_readers)
        return replace(layer, nodes=layer.nodes + activation.nodes, activation=activation) if activation else layer

    def with_residual(self, head: Node) -> FusedLayer:
        """Fuses only a residual, for a kernel that takes nothing else."""
        return self._with_residual(FusedLayer(head, (head,), head.inputs[0]))

    def _are_alike(self, x: Tensor, other: Tensor) -> bool:
        return is_operand(x, self._in_half) and self._shapes.shape(x) == self._shapes.shape(other)

    def _with_residual(self, layer: FusedLayer) -> FusedLayer:
        node, other = self._next(layer, "add", lambda x: self._are_alike(x, layer.output))
        if node and _adds_like(layer, node):
            return replace(layer, nodes=(*layer.nodes, node), addition=node, residual=other)
        return layer

    def _with_gate(self, layer: FusedLayer) -> FusedLayer:
        """Fuses the product of an image and one number for each of its channels into the pointwise layer after it."""
        gated = layer.input
        product = self._only_producer(gated)
        if not (product and product.op == _MULTIPLY and _has_type(product, layer.real_type)):
            return layer
        if layer.has_integer_input or not _is_pointwise_convolution(layer):
            return layer
        images, _, _, channels = self._shapes.shape(gated)
        for x, gate in (product.inputs, product.inputs[::-1]):
            if self._are_alike(x, gated) and tuple(self._shapes.shape(gate)) == (images, 1, 1, channels):
                return replace(layer, nodes=(product, *layer.nodes), input=x, gate=gate)
        return layer

    def chain_from(self, first: FusedLayer) -> DepthwiseChain | None:
        """Finds the longest chain that begins with this layer."""
        producer = first if _is_dense(first) else None
        depthwise = self._layer_after(first) if producer else first
        if not (depthwise and depthwise.is_depthwise and first.is_of_reals):
            return None
        following = self._layer_after(depthwise)
        consumer = following if following and _is_pointwise_convolution(following) else None
        # A layer between two depthwise ones saves more as a producer, which writes where its lines are needed.
        if consumer and (after := self._layer_after(consumer)) and after.is_depthwise:
            consumer = None
        reader = self._only_reader(depthwise.output)
        pool = reader if reader and _is_halving_pool(reader) and _has_type(reader, depthwise.real_type) else None
        return DepthwiseChain(producer, depthwise, consumer, pool) if producer or consumer or pool else None

    def _free_readers(self, x: Tensor) -> list[Node]:
        return [node for node in self._readers[x] if node not in self.taken]

    def _only_reader(self, x: Tensor) -> Node | None:
        readers = self._free_readers(x)
        return readers[0] if readers and self._graph.use_counts[x] == 1 else None

    def _only_producer(self, x: Tensor) -> Node | None:
        """Returns the node that makes the tensor, if that has one use and the node is in no stage yet."""
        node = self._graph.producers.get(x)
        return node if self._graph.use_counts[x] == 1 and node not in self.taken else None

    def _layer_after(self, layer: FusedLayer) -> FusedLayer | None:
        """Returns the layer's only reader, if that is a layer of reals and this one has no residual."""
        node = self._only_reader(layer.output)
        if not node or layer.residual or layer.gives_halves or not self.is_layer(node):
            return None
        reader = self.layer_at(node)
        return reader if reader.is_of_reals and not reader.gate else None

    def _is_narrow(self, x: Tensor) -> bool:
        if x not in self._ranges:
            return False
        low, high = self._ranges[x]
        node = self._graph.producers[x]
        is_shifted = node.op.label in ("add", "subtract") and set(node.inputs[1].shape) <= {1}
        keeps_distances = is_shifted or isinstance(node.op, ops.Reshape | ops.Transpose | ops.Slice)
        return high - low <= MAX_CENTERED or (keeps_distances and self._is_narrow(node.inputs[0]))

    def _with_scaling(self, layer: FusedLayer) -> FusedLayer:
        """Fuses the scaling of integer sums, which is known only at run time.

        Passes have folded any other scaling into the weights.
        """

        def is_vector(x: Tensor) -> bool:
            return x.shape == (layer.channels,) or (x.shape == () and x.is_constant)

        pattern: list[tuple[str, Callable[[Tensor], bool], str | None]] = [
            ("add", lambda x: x.is_constant and is_vector(x) and not x.value.any(), None),
            ("multiply", is_vector, "scale"),
            ("add", lambda x: x.is_constant and is_vector(x), "shift"),
        ]
        for label, fits, role in pattern:
            node, other = self._next(layer, label, fits)
            if node and _is_unclamped_float(node):
                scale = other if role == "scale" else layer.scale
                shift = other if role == "shift" else layer.shift
                layer = replace(layer, nodes=(*layer.nodes, node), scale=scale, shift=shift)
        return layer

    def _next(self, layer: FusedLayer, label: str, fits: Callable[[Tensor], bool]) -> tuple[Node | None, Tensor | None]:
        """Returns the output's only reader and its other operand, if the reader has this label and the operand fits."""
        node = self._only_reader(layer.output)
        if node and node.op.label == label and is_operand(node.output, self._in_half):
            (other,) = (x for x in node.inputs if x is not layer.output)
            if fits(other):
                return node, other
        return None, None

    def fourier_at(self, transform: Node) -> tuple[list[Node], Tensor]:
        """Fuses the padding that makes real numbers complex, and the slice that keeps the first frequencies.

        Returns the nodes and their input, which holds real numbers if the padding is among them.
        """
        (x,) = transform.inputs
        y = transform.output
        nodes = [transform]
        pad = self._only_producer(x)
        if pad and pad.op == ops.Pad() and pad.inputs[1].integers() == (0,) * (2 * x.rank - 1) + (1,):
            has_even_length = (x.shape[-2] or 1) % 2 == 0
            if has_even_length:
                nodes.insert(0, pad)
                x = pad.inputs[0]
        cut = self._only_reader(y)
        if cut and cut.op == ops.Slice((y.rank - 2,), (1,)) and cut.inputs[1].integers() == (0,):
            nodes.append(cut)
        return nodes, x

    def softmax_at(self, softmax: Node) -> list[Node]:
        """Fuses the layer that sums the probabilities with weights, and the transpose that makes them its channels."""
        assert isinstance(softmax.op, ops.Softmax)
        nodes = [softmax]
        channel_axis = softmax.output.rank - 1
        reader = self._only_reader(softmax.output)
        if reader and isinstance(reader.op, ops.Transpose):
            nodes.append(reader)
            channel_axis = reader.op.permutation[-1]
            reader = self._only_reader(reader.output)
        if not (reader and channel_axis == softmax.op.axis and is_layer(reader) and _is_unclamped_float(reader)):
            return [softmax]
        layer = FusedLayer(reader, (reader,), reader.inputs[0])
        return [*nodes, reader] if layer.is_pointwise and layer.channels == 1 else [softmax]

    def weighted_sum_at(self, total: Node) -> WeightedSum:
        found = WeightedSum((total,), total.inputs[0])
        if product := self._only_producer(found.rows):
            found = with_product(found, product, self._shapes)
        gather = self._only_producer(found.rows)
        return with_gather(found, gather) if gather else found

    def norm_at(self, norm: Node) -> tuple[Node, ...]:
        """Fuses the addition before a norm, if it adds two tensors of one shape and serves nothing else."""
        x = norm.inputs[0]
        add = self._only_producer(x)
        is_free = add and add.op.label == "add" and _is_unclamped_float(add)
        if add and is_free and all(self._are_alike(term, x) for term in add.inputs):
            return add, norm
        return (norm,)


def _is_dense(layer: FusedLayer) -> bool:
    return isinstance(layer.op, ops.Conv) and layer.op.groups == 1


def _is_pointwise_convolution(layer: FusedLayer) -> bool:
    return _is_dense(layer) and layer.is_pointwise


def _is_halving_pool(node: Node) -> bool:
    op = node.op
    if not (isinstance(op, ops.MaxPool) and op.kernel == (2, 2) and is_unclamped(node)) or 0 in node.output.shape:
        return False
    window = op.window
    is_plain = (window.strides, window.dilations, window.padding) == ((2, 2), (1, 1), ops.NO_PADDING)
    return is_plain and window.fit is not ops.Fit.SAME_LOWER


def _has_type(node: Node, dtype: ElementType) -> bool:
    return all(x.dtype is dtype for x in node.tensors)


def _is_unclamped_float(node: Node) -> bool:
    return is_unclamped(node) and _has_type(node, ElementType.FLOAT32)
