"""Lowers a whole graph: the transfers of its inputs, its nodes, and the transfers of its outputs."""

import math

from inferd.graph import Graph, Tensor
from inferd_opencl.lowering.concatenation import plan_destinations
from inferd_opencl.lowering.encodings import HOST_TYPES, floats, scale_and_zero_point
from inferd_opencl.lowering.fusion import fuse
from inferd_opencl.lowering.layouts import in_rows
from inferd_opencl.lowering.table import LOWERINGS
from inferd_opencl.runtime.lowered_graph import Argument, LoweredGraph, Slot
from inferd_opencl.runtime.values import VirtualBuffer, divide_up, is_wide_integer

_ALIGNMENT = 16


def lower_graph(graph: Graph, lowered: LoweredGraph) -> None:
    plan_destinations(graph, lowered)
    for tensor in graph.inputs:
        value = lowered.result(tensor)
        kernel = "take_integers" if value.is_integer else "take_input"
        lowered.launch(kernel, value.work, *_on_host(lowered.inputs, lowered.input_slots, tensor), value, value.width)
    for node, fused in fuse(graph):
        lower = LOWERINGS[type(node.op)].lower
        if fused:
            lower(node.op, lowered, node, fused)
        else:
            lower(node.op, lowered, node)
    for tensor in graph.outputs:
        value = in_rows(lowered, lowered[tensor])
        kernel = "give_integers" if value.is_integer else "give_output"
        host = _on_host(lowered.outputs, lowered.output_slots, tensor)
        lowered.launch(kernel, value.work, *host, *value.as_rows, value.width)


def _on_host(host: VirtualBuffer, slots: list[Slot], tensor: Tensor) -> tuple[Argument, ...]:
    """Adds a slot for the tensor, and returns the arguments that tell a transfer its place and its type."""
    offset = host.size
    slots.append(Slot(tensor, offset))
    host.size += divide_up(math.prod(tensor.fixed_shape) * tensor.dtype.size, _ALIGNMENT) * _ALIGNMENT
    if is_wide_integer(tensor):
        return host, offset, tensor.dtype.size // 4
    return host, offset, HOST_TYPES.index(tensor.dtype), floats(*scale_and_zero_point(tensor))
