"""From a graph to its recipe."""

import math

from inferd.graph import Graph, Tensor
from inferd_opencl.lowering.encodings import HOST_TYPES, floats, grid_of
from inferd_opencl.lowering.fusion import fuse
from inferd_opencl.lowering.table import LOWERINGS
from inferd_opencl.runtime.lowered_graph import Block, Recipe, Slot, Value, in_groups

_ALIGNMENT = 16


def translate(graph: Graph, recipe: Recipe) -> None:
    for tensor in graph.inputs:
        recipe.input_slots.append(_transfer(recipe, "take_input", recipe.inputs, tensor, recipe.result(tensor)))
    for node, ending in fuse(graph):
        LOWERINGS[type(node.op)].lower(node.op, recipe, node, *[ending] if ending else [])
    for tensor in graph.outputs:
        recipe.output_slots.append(_transfer(recipe, "give_output", recipe.outputs, tensor, recipe[tensor]))


def _transfer(recipe: Recipe, kernel: str, host: Block, tensor: Tensor, value: Value) -> Slot:
    slot = Slot(tensor, host.size)
    host.size += in_groups(math.prod(value.shape) * tensor.dtype.size, _ALIGNMENT) * _ALIGNMENT
    kind = HOST_TYPES.index(tensor.dtype)
    grid = floats(*grid_of(tensor))
    recipe.launch(kernel, value.work, host, slot.offset, kind, grid, value, value.width)
    return slot
