"""Lowers a whole graph: the transfers of its inputs, its nodes, and the transfers of its outputs."""

import math

from inferd.graph import Graph, Tensor
from inferd_opencl.lowering.encodings import HOST_TYPES, floats, scale_and_zero_point
from inferd_opencl.lowering.fusion import fuse
from inferd_opencl.lowering.table import LOWERINGS
from inferd_opencl.runtime.lowered_graph import LoweredGraph, Slot, Value, VirtualBuffer, divide_up

_ALIGNMENT = 16


def lower_graph(graph: Graph, lowered: LoweredGraph) -> None:
    for tensor in graph.inputs:
        value = lowered.result(tensor)
        lowered.input_slots.append(_transfer(lowered, "take_input", lowered.inputs, tensor, value))
    for node, epilogue in fuse(graph):
        lower = LOWERINGS[type(node.op)].lower
        if epilogue:
            lower(node.op, lowered, node, epilogue)
        else:
            lower(node.op, lowered, node)
    for tensor in graph.outputs:
        lowered.output_slots.append(_transfer(lowered, "give_output", lowered.outputs, tensor, lowered[tensor]))


def _transfer(lowered: LoweredGraph, kernel: str, host: VirtualBuffer, tensor: Tensor, value: Value) -> Slot:
    slot = Slot(tensor, host.size)
    host.size += divide_up(math.prod(value.shape) * tensor.dtype.size, _ALIGNMENT) * _ALIGNMENT
    kind = HOST_TYPES.index(tensor.dtype)
    quantization = floats(*scale_and_zero_point(tensor))
    lowered.launch(kernel, value.work, host, slot.offset, kind, quantization, value, value.width)
    return slot
