"""Lets our float32 kernels take float16 and quantised tensors too, between conversions."""

from inferd.graph import ElementType, Graph, Node, Tensor, ops
from inferd_xnnpack.kernels.linear import is_quantized_linear
from inferd_xnnpack.kernels.table import kernel_for
from inferd_xnnpack.lowering import table
from inferd_xnnpack.lowering.subgraph import can_store

_KINDS = (ops.Attention, ops.SpanAttention, ops.RmsNorm, ops.Rotary, ops.Fourier, ops.Resize, ops.FullyConnected)


def has_own_kernel(node: Node) -> bool:
    return kernel_for(node) is not None or is_quantized_linear(node)


def widened(graph: Graph) -> Graph:
    nodes = (part for node in graph.nodes for part in in_float32(node) or [node])
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def in_float32(node: Node) -> list[Node] | None:
    """The node between its conversions, if that is the way to compute it."""
    op = node.op
    if not isinstance(op, _KINDS) or has_own_kernel(node):
        return None
    is_layer = isinstance(op, ops.FullyConnected)
    # XNNPACK has integer kernels for these two. It would expand the quantised weights of a layer in half precision.
    if isinstance(op, ops.FullyConnected | ops.Resize) and node.inputs[0].quantization and not table.refuse(node):
        return None
    activations = node.inputs[:1] if is_layer else node.inputs
    wide = {x: _as_float32(x) for x in activations + node.outputs if _is_narrow(x)}
    inputs = tuple(wide.get(x, x) for x in node.inputs)
    output = wide.get(node.output, node.output)
    inner = Node(op, inputs, (output,), name=node.name)
    before = [Node(ops.Convert(), (x,), (wide[x],)) for x in wide if x is not node.output and not x.is_constant]
    after = [Node(ops.Convert(), inner.outputs, node.outputs)] if node.output in wide else []
    is_possible = has_own_kernel(inner) and not any(map(table.refuse, before + after))
    return [*before, inner, *after] if is_possible else None


def _is_narrow(x: Tensor) -> bool:
    return x.dtype is not ElementType.FLOAT32 and can_store(x.encoding)


def _as_float32(x: Tensor) -> Tensor:
    if x.is_constant:
        return Tensor.constant(x.real_value().astype(ElementType.FLOAT32.numpy))
    return Tensor(ElementType.FLOAT32, x.shape)
