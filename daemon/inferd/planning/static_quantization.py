"""Recognises a statically quantised model, whose answers must not change when another plan takes over."""

from inferd.graph import Graph, Tensor, ops


def is_statically_quantized(graph: Graph) -> bool:
    """Whether it quantises values that depend on a request, with fixed scales. Weights or inputs alone do not count.

    It takes the graph as it was read, since passes spell 16-bit quantisation in floats.
    """
    from_request = set(graph.inputs)
    computed: set[Tensor] = set()
    for node in graph.nodes:
        if any(map(is_statically_quantized, node.bodies)):
            return True
        if from_request.isdisjoint(node.inputs):
            continue
        from_request.update(node.outputs)
        only_passes_on = node.op.moves_data or isinstance(node.op, ops.Reinterpret)
        if not only_passes_on or node.inputs[0] in computed:
            computed.update(node.outputs)
    return any(tensor.quantization for tensor in computed)
