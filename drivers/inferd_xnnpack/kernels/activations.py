"""Finds the activation after a layer: one that an epilogue has for reals, or any function of one byte."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd_xnnpack.lowering import table
from inferd_xnnpack.lowering.subgraph import can_store

#: Such a function gives the nodes that read a tensor, and that no other stage has taken.
Readers = Callable[[Tensor], Sequence[Node]]

#: Each of these is one node of the graph, and has the same name in `interface.h`.
_UNARY = ("sigmoid", "hard_swish", "gelu", "gelu_tanh")
#: A spelled-out hard swish has four nodes, and a conversion may follow.
_MAX_BYTE_NODES = 6


class Activation(NamedTuple):
    """A function that an epilogue applies to reals, and the nodes that it stands for."""

    name: str
    nodes: tuple[Node, ...]
    #: PReLU has one slope, or one for each channel.
    slopes: Array | None = None


def activation_after(y: Tensor, graph: Graph, readers: Readers) -> Activation | None:
    nodes = readers(y)
    if not all(x.dtype is y.dtype for node in nodes for x in node.tensors if not x.is_constant):
        return None
    if graph.use_counts[y] != len(nodes) or not all(map(is_unclamped, nodes)):
        return None
    match nodes:
        case [node] if node.op.label in _UNARY:
            return Activation(node.op.label, (node,))
        case [node] if (slopes := _slopes(node, y)) is not None:
            return Activation("prelu", (node,), slopes)
        case [gate, product] if (gate.op.label, product.op.label) == ("sigmoid", "multiply"):
            is_silu = gate.output in product.inputs and graph.use_counts[gate.output] == 1
            return Activation("silu", (gate, product)) if is_silu else None
    return None


def is_unclamped(node: Node) -> bool:
    return not isinstance(node.op, ops.Activated) or node.op.activation == ops.UNBOUNDED


def _slopes(node: Node, y: Tensor) -> Array | None:
    slopes = None
    if isinstance(node.op, ops.Unary) and node.op.label == "leaky_relu":
        slopes = np.array([node.op.alpha])
    elif node.op.label == "prelu" and node.inputs[1].is_constant and node.output.shape == y.shape:
        is_by_channel = set(node.inputs[1].shape[:-1]) <= {1}
        slopes = node.inputs[1].real_value().ravel() if is_by_channel else None
    # The kernel multiplies the zero of a positive sum by the slope.
    return slopes if slopes is not None and np.isfinite(slopes).all() else None


def byte_function_after(y: Tensor, graph: Graph, readers: Readers) -> tuple[Node, ...]:
    """Returns the most nodes that compute one tensor of bytes from `y` alone, and serve nothing else."""
    known = [y]
    nodes: list[Node] = []
    best: tuple[Node, ...] = ()
    while len(nodes) < _MAX_BYTE_NODES:
        following = (node for x in known for node in readers(x) if node not in nodes)
        node = next((node for node in following if maps_bytes(node, known)), None)
        if node is None:
            break
        nodes.append(node)
        uses = Counter(x for each in nodes for x in each.inputs)
        if all(uses[x] == graph.use_counts[x] for x in known):
            best = tuple(nodes)
        known.append(node.output)
    return best


def maps_bytes(node: Node, known: Sequence[Tensor]) -> bool:
    """Whether each byte of the node's result follows from the bytes of `known` in the same place."""
    if not isinstance(node.op, ops.Unary | ops.Clamp | ops.Binary | ops.Convert):
        return False
    has_operands = all(x in known or _is_number(x) for x in node.inputs)
    are_bytes = all(x.quantization and can_store(x.encoding) for x in (*known, node.output))
    return has_operands and are_bytes and node.output.shape == known[0].shape and not table.refuse(node)


def _is_number(x: Tensor) -> bool:
    return x.is_constant and x.value.size == 1 and can_store(x.encoding)
