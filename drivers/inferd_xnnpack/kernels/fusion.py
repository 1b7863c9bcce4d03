"""Finds the layers that our own kernels can compute, each with the nodes after it that cost nothing there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from inferd.graph import ElementType, Graph, Node, SymbolicShapes, Tensor, ops, whole_ranges
from inferd_xnnpack.lowering.elementwise import has_integer_kernel
from inferd_xnnpack.lowering.subgraph import can_store
from inferd_xnnpack.lowering.weights import ACTIVATION_TYPES, MAX_CENTERED, Arithmetic, arithmetic_of


@dataclass(frozen=True)
class FusedLayer:
    """A convolution or a fully connected layer, with the nodes after it that its epilogue computes."""

    #: The layer itself comes first.
    nodes: tuple[Node, ...]
    #: Whether the input is quantised, or holds floats that are integers from -255 to 255.
    has_integer_input: bool
    #: Whether the input holds such floats, and no two of them are more than 255 apart.
    has_narrow_input: bool
    #: Each channel of the layer's result is multiplied by its scale.
    scale: Tensor | None = None
    #: Each channel's shift is added after that.
    shift: Tensor | None = None
    #: The last node adds this tensor.
    residual: Tensor | None = None

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def op(self) -> ops.Conv | ops.FullyConnected:
        assert isinstance(self.head.op, ops.Conv | ops.FullyConnected)
        return self.head.op

    @property
    def input(self) -> Tensor:
        return self.head.inputs[0]

    @property
    def weights(self) -> Tensor:
        return self.head.inputs[1]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def channels(self) -> int:
        return self.weights.fixed_shape[0]

    @property
    def is_quantized(self) -> bool:
        """Whether the layer takes and gives 8-bit integers. Otherwise both are float32."""
        return self.input.quantization is not None

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.op, self.head)

    @property
    def is_depthwise(self) -> bool:
        shape = self.weights.fixed_shape
        return isinstance(self.op, ops.Conv) and self.op.groups > 1 and (shape[0], shape[3]) == (self.op.groups, 1)

    @cached_property
    def graph(self) -> Graph:
        return Graph.around(self.nodes, [self.output])


@dataclass(frozen=True)
class DepthwiseChain:
    """A depthwise convolution of floats, with the dense one before it, the pointwise one after it, or both."""

    producer: FusedLayer | None
    depthwise: FusedLayer
    consumer: FusedLayer | None

    @property
    def layers(self) -> list[FusedLayer]:
        return [layer for layer in (self.producer, self.depthwise, self.consumer) if layer]

    @cached_property
    def graph(self) -> Graph:
        return Graph.around([node for layer in self.layers for node in layer.nodes], [self.layers[-1].output])


def is_operand(x: Tensor) -> bool:
    """Whether our layers read and write such a tensor."""
    return can_store(x.encoding) and x.dtype is not ElementType.FLOAT16 and not x.is_constant and 0 not in x.shape


def is_layer(node: Node) -> bool:
    """Whether the node is a layer from float32 to float32, or one that XNNPACK would compute in integers."""
    if not isinstance(node.op, ops.Conv | ops.FullyConnected) or node.op.quantize_input:
        return False
    ends = node.inputs[0], node.output
    if not all(map(is_operand, ends)):
        return False
    return not any(x.quantization for x in ends) or arithmetic_of(node.op, node) in ACTIVATION_TYPES


def _adds_like(layer: FusedLayer, add: Node) -> bool:
    """Whether the addition computes in the layer's own kind of arithmetic."""
    assert isinstance(add.op, ops.Binary)
    return has_integer_kernel(add.op, add) if layer.is_quantized else _is_of_floats(add)


class Fuser:
    """Finds the nodes of a graph that can share a kernel. Its caller adds those that it does fuse to `taken`."""

    def __init__(self, graph: Graph, shapes: SymbolicShapes) -> None:
        self._graph = graph
        self._shapes = shapes
        self._ranges = whole_ranges(graph)
        self._readers = {tensor: node for node in graph.nodes for tensor in node.inputs}
        #: The nodes that have been given to a stage, and so can join no other.
        self.taken: set[Node] = set()

    def layer_at(self, head: Node) -> FusedLayer:
        x, weights, *bias = head.inputs
        largest = max(map(abs, self._ranges.get(x, (np.inf,))))
        layer = FusedLayer((head,), bool(x.quantization) or largest <= MAX_CENTERED, self._is_narrow(x))
        if head.output in self._ranges and weights.quantization and not bias and layer.op.activation == ops.UNBOUNDED:
            layer = self._with_scaling(layer)
        return self._with_residual(layer)

    def with_residual(self, head: Node) -> FusedLayer:
        """Fuses only a residual, for a kernel that takes nothing else."""
        return self._with_residual(FusedLayer((head,), has_integer_input=False, has_narrow_input=False))

    def _are_alike(self, x: Tensor, other: Tensor) -> bool:
        return is_operand(x) and self._shapes.shape(x) == self._shapes.shape(other)

    def _with_residual(self, layer: FusedLayer) -> FusedLayer:
        node, other = self._next(layer, "add", lambda x: self._are_alike(x, layer.output))
        if node and _adds_like(layer, node):
            return replace(layer, nodes=(*layer.nodes, node), residual=other)
        return layer

    def chain_from(self, first: FusedLayer) -> DepthwiseChain | None:
        """Finds the longest chain that begins with this layer."""
        producer = first if _is_dense(first) else None
        depthwise = self._layer_after(first) if producer else first
        if not (depthwise and depthwise.is_depthwise and _is_of_floats(*first.nodes)):
            return None
        following = self._layer_after(depthwise)
        consumer = following if following and _is_pointwise(following) else None
        return DepthwiseChain(producer, depthwise, consumer) if producer or consumer else None

    def _only_reader(self, layer: FusedLayer) -> Node | None:
        return self._readers.get(layer.output) if self._graph.use_counts[layer.output] == 1 else None

    def _layer_after(self, layer: FusedLayer) -> FusedLayer | None:
        """Returns the layer's only reader, if that is a layer of floats and this one has no residual."""
        node = self._only_reader(layer)
        if not node or layer.residual or not is_layer(node):
            return None
        reader = self.layer_at(node)
        return reader if _is_of_floats(*reader.nodes) else None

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
        node = self._only_reader(layer)
        if node and node not in self.taken and node.op.label == label and is_operand(node.output):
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
        pad = self._graph.producers.get(x) if self._graph.use_counts[x] == 1 else None
        if pad and pad.op == ops.Pad() and pad.inputs[1].integers() == (0,) * (2 * x.rank - 1) + (1,):
            has_even_length = (x.shape[-2] or 1) % 2 == 0
            if has_even_length:
                nodes.insert(0, pad)
                x = pad.inputs[0]
        cut = self._readers.get(y) if self._graph.use_counts[y] == 1 else None
        if cut and cut.op == ops.Slice((y.rank - 2,), (1,)) and cut.inputs[1].integers() == (0,):
            nodes.append(cut)
        return nodes, x

    def norm_at(self, norm: Node) -> tuple[Node, ...]:
        """Fuses the addition before a norm, if it adds two tensors of one shape and serves nothing else."""
        x = norm.inputs[0]
        add = self._graph.producers.get(x) if self._graph.use_counts[x] == 1 else None
        is_free = add and add not in self.taken and add.op.label == "add" and _is_unclamped_float(add)
        if add and is_free and all(self._are_alike(term, x) for term in add.inputs):
            return add, norm
        return (norm,)


def _is_dense(layer: FusedLayer) -> bool:
    return isinstance(layer.op, ops.Conv) and layer.op.groups == 1


def _is_pointwise(layer: FusedLayer) -> bool:
    return _is_dense(layer) and layer.op.row_rank(layer.weights.shape) == 1


def _is_of_floats(*nodes: Node) -> bool:
    return all(x.dtype is ElementType.FLOAT32 for node in nodes for x in node.tensors)


def _is_unclamped_float(node: Node) -> bool:
    is_unbounded = isinstance(node.op, ops.Activated) and node.op.activation == ops.UNBOUNDED
    return is_unbounded and _is_of_floats(node)
