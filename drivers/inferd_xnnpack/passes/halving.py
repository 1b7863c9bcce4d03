"""Makes a float32 graph store and multiply in half precision, where that is safe.

The layers become float16, with the cheap operations that lie between two of them. Norms, softmax, attention, a
transformer's residual stream and whatever follows the last layers, such as a detector's boxes, stay float32. So does a
layer that reads a picture: the sums of raw pixels are large and nearly cancel, which half precision would not survive.
"""

import math

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, Graph, Node, SymbolicShapes, Tensor, ops
from inferd_xnnpack.kernels.algorithms import possible_algorithms
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.kernels.fusion import Fuser, is_layer
from inferd_xnnpack.kernels.table import are_floats

_HALF = ElementType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max)
#: XNNPACK's layers keep one sum in half precision throughout, which rounds too much past this depth.
_MAX_XNNPACK_DEPTH = 1024
#: A layer with fewer output channels than a vector has gains nothing, and is not worth a conversion of its input.
_MIN_CHANNELS = 8
_MAX_PICTURE_CHANNELS = 4
_MOVES = (ops.Reshape, ops.Transpose, ops.Slice, ops.Concat)
_CHEAP = {
    *("add", "multiply", "prelu", "clamp", "leaky_relu", "sigmoid", "hard_swish", "gelu", "gelu_tanh"),
    *("max_pool", "average_pool", "reduce_mean"),
}


def halved(graph: Graph) -> Graph | None:
    """Gives None if the graph has no layer for it. Its inputs and outputs keep their types."""
    chosen = _nodes_to_halve(graph)
    if not chosen:
        return None
    halves: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    needed_in_full = {*graph.outputs, *(x for node in graph.nodes if node not in chosen for x in node.inputs)}

    def half_of(x: Tensor) -> Tensor:
        if x.is_constant:
            return Tensor.constant(x.value.astype(_HALF.numpy))
        if x not in halves:
            halves[x] = Tensor(_HALF, x.shape)
            nodes.append(Node(ops.Convert(), (x,), (halves[x],)))
        return halves[x]

    for node in graph.nodes:
        if node not in chosen:
            nodes.append(node)
            continue
        operands = _activations(node)
        inputs = (*map(half_of, operands), *node.inputs[len(operands) :])
        result = halves[node.output] = Tensor(_HALF, node.output.shape)
        nodes += _with_visible_overflow(Node(node.op, inputs, (result,), name=node.name))
        if node.output in needed_in_full:
            nodes.append(Node(ops.Convert(), (result,), node.outputs))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _nodes_to_halve(graph: Graph) -> set[Node]:
    fuser = Fuser(graph, SymbolicShapes(graph))
    layers = {node for node in graph.nodes if _is_fit_layer(node, fuser)}
    worthwhile = {node for layer in layers if is_layer(layer) for node in fuser.layer_at(layer).nodes}
    leading_to_layers: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node in layers or (_is_cheap(node) and node.output in leading_to_layers):
            worthwhile.add(node)
            leading_to_layers.update(_activations(node))
    chosen: set[Node] = set()
    in_half: set[Tensor] = set()
    for node in graph.nodes:
        if node not in worthwhile:
            continue
        follows_halves = all(x.is_constant or x in in_half for x in _activations(node))
        is_fit_layer = node in layers and (follows_halves or _may_begin_halves(node))
        if is_fit_layer or (follows_halves and _is_cheap(node)):
            chosen.add(node)
            in_half.add(node.output)
    return chosen if chosen & layers else set()


def _may_begin_halves(layer: Node) -> bool:
    has_picture = (layer.inputs[0].shape[-1] or 0) <= _MAX_PICTURE_CHANNELS
    return layer.inputs[1].fixed_shape[0] >= _MIN_CHANNELS and not has_picture


def _activations(node: Node) -> tuple[Tensor, ...]:
    return node.inputs if isinstance(node.op, ops.Binary | ops.Concat) else node.inputs[:1]


def _is_fit_layer(node: Node, fuser: Fuser) -> bool:
    if not isinstance(node.op, ops.Weighted) or node.op.quantize_input or not are_floats(node.inputs[0], node.output):
        return False
    weights = node.inputs[1]
    if weights.quantization or node.inputs[0].is_constant:
        return False
    is_ours = is_layer(node) and bool(possible_algorithms(fuser.layer_at(node)))
    return is_ours or math.prod(weights.fixed_shape[1:]) <= _MAX_XNNPACK_DEPTH


def _is_cheap(node: Node) -> bool:
    op = node.op
    is_nearest = isinstance(op, ops.Resize) and op.interpolation is not ops.Interpolation.LINEAR
    if not (isinstance(op, _MOVES) or is_nearest or op.label in _CHEAP):
        return False
    operands = _activations(node)
    constants_fit = all(np.all(np.abs(x.value) <= _LARGEST) for x in operands if x.is_constant)
    return are_floats(*operands, node.output) and constants_fit and 0 not in node.output.shape


def _with_visible_overflow(node: Node) -> list[Node]:
    """XNNPACK's layers would clamp an infinite sum, so their activation follows as a node of its own."""
    op = node.op
    is_xnnpacks = isinstance(op, ops.ConvTranspose) or (isinstance(op, ops.Conv) and _is_grouped(op, node))
    if not (isinstance(op, ops.Weighted) and is_xnnpacks) or op.activation == ops.UNBOUNDED:
        return [node]
    sums = Tensor(_HALF, node.output.shape)
    layer = Node(replace(op, activation=ops.UNBOUNDED), node.inputs, (sums,), name=node.name)
    return [layer, Node(ops.Clamp(op.activation), (sums,), node.outputs)]


def _is_grouped(op: ops.Conv, node: Node) -> bool:
    """Whether it has groups, and is not depthwise."""
    return op.groups > 1 and not FusedLayer(node, (node,), node.inputs[0]).is_depthwise
