"""Finds what the integers of a model's inputs and outputs stand for.

TFLite states that on the tensor. ONNX and ExecuTorch take and give plain integers, next to a node that has the scale.
"""

from dataclasses import replace

from msgspec import structs

from inferd.graph import Graph, Tensor, ops
from inferd.graph.model import Method, Port, PortQuantization
from inferd.graph.quantization import Quantization


def with_port_quantization(method: Method) -> Method:
    signature = method.signature
    graph = method.graph
    # The graph's lists go on with the state.
    inputs = (_described(port, _of_input(graph, x)) for port, x in zip(signature.inputs, graph.inputs, strict=False))
    outputs = (
        _described(port, _of_output(graph, y)) for port, y in zip(signature.outputs, graph.outputs, strict=False)
    )
    return replace(method, signature=structs.replace(signature, inputs=tuple(inputs), outputs=tuple(outputs)))


def _of_input(graph: Graph, x: Tensor) -> Quantization | None:
    """Returns the parameters with which the graph reads an input, or None unless all its readers agree."""
    if x.quantization or not x.dtype.is_integer:
        return x.quantization
    readers = (node for node in graph.nodes if x in node.inputs and not isinstance(node.op, ops.ShapeOf))
    readings = {node.output.quantization if isinstance(node.op, ops.Reinterpret) else None for node in readers}
    return readings.pop() if len(readings) == 1 else None


def _of_output(graph: Graph, y: Tensor) -> Quantization | None:
    node = graph.producers.get(y)
    if not y.quantization and node and isinstance(node.op, ops.Reinterpret):
        return node.inputs[0].quantization
    return y.quantization


def _described(port: Port, quantization: Quantization | None) -> Port:
    """Returns the port with these parameters. Block-wise scales are a whole tensor themselves, and are left out."""
    if quantization is None or quantization.block_size is not None:
        return port
    if quantization.axis is None:
        return structs.replace(
            port, quantization=PortQuantization(float(quantization.scale), int(quantization.zero_point))
        )
    scales = tuple(quantization.scale.tolist())
    zero_points = tuple(quantization.zero_point.tolist())
    return structs.replace(port, quantization=PortQuantization(scales, zero_points, quantization.axis))
