"""Stores a graph's unsigned values as signed ones, if that is what its layers take.

XNNPACK has weights with a scale for each channel only for signed activations. Many quantisers write unsigned ones, and
each layer would then convert its input and its output.
"""

from inferd.graph import ElementType, Graph, Node, Tensor, ops
from inferd_xnnpack.lowering.subgraph import can_store
from inferd_xnnpack.lowering.table import stored_as
from inferd_xnnpack.lowering.weights import Arithmetic, arithmetic_of


def with_fitting_signs(graph: Graph) -> Graph:
    """The graph's inputs and outputs keep their types."""
    layers = [(node.op, node) for node in graph.nodes if isinstance(node.op, ops.Weighted)]
    kinds = {arithmetic_of(op, node) for op, node in layers if _is_unsigned(node.inputs[0])}
    if Arithmetic.SIGNED not in kinds or Arithmetic.UNSIGNED in kinds:
        return graph
    tables = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Indexed)}
    unread = {x for x in tables if x.is_constant and graph.use_counts[x] == 1}
    signed = {x: _as_signed(x) for x in graph.use_counts if _is_unsigned(x) and x not in unread}
    nodes = [Node(ops.Convert(), (x,), (signed[x],)) for x in graph.inputs if x in signed]
    for node in graph.nodes:
        if isinstance(node.op, ops.Reinterpret | ops.Indexed):
            nodes += _as_stored(node, signed)
            continue
        activation_count = 1 if isinstance(node.op, ops.Weighted) else len(node.inputs)
        activations = (signed.get(x, x) for x in node.inputs[:activation_count])
        inputs = (*activations, *node.inputs[activation_count:])
        nodes.append(Node(node.op, inputs, tuple(signed.get(y, y) for y in node.outputs), name=node.name))
    nodes += [Node(ops.Convert(), (signed[y],), (y,)) for y in graph.outputs if y in signed]
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _as_stored(node: Node, signed: dict[Tensor, Tensor]) -> list[Node]:
    """Keeps unsigned the tensors of a node that sees the stored integers, or that reads few rows of a large table."""
    unsigned = {x: x.with_shape(x.shape) for x in node.tensors if x in signed and not x.is_constant}
    before = [Node(ops.Convert(), (signed[x],), (unsigned[x],)) for x in unsigned if x is not node.output]
    after = [Node(ops.Convert(), (unsigned[y],), (signed[y],)) for y in node.outputs if y in unsigned]
    inputs, outputs = (tuple(unsigned.get(x, x) for x in tensors) for tensors in (node.inputs, node.outputs))
    return [*before, Node(node.op, inputs, outputs, name=node.name), *after]


def _is_unsigned(x: Tensor) -> bool:
    return x.dtype is ElementType.UINT8 and can_store(x.encoding)


def _as_signed(x: Tensor) -> Tensor:
    signed = stored_as(x, ElementType.INT8)
    if not x.is_constant:
        return signed
    return Tensor.constant((x.value ^ 0x80).astype(signed.dtype.numpy), signed.quantization)
