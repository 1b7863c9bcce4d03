"""A large fully connected layer whose float32 weights were trained in 16 bits, and are read in 16 bits again.

That loses nothing. A decoder's layer over its vocabulary fits no cache, so it then takes half the time and memory.
"""

import ml_dtypes
import numpy as np

from inferd.graph import Array, Node, ops
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.kernels.linear import HEADER_BYTES, linear_stage
from inferd_xnnpack.kernels.table import are_floats
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.native import native

#: A smaller layer is more often given many rows, for which widening its weights would cost more than it saves.
MIN_WEIGHTS = 2**23


def short_weights(builder: ProgramBuilder, node: Node) -> Array | None:
    """Gives the packed weights, if the node is such a layer. The plan also records that it is none."""
    is_plain = isinstance(node.op, ops.FullyConnected) and not node.op.quantize_input
    if not (is_plain and are_floats(*node.tensors) and all(x.is_constant for x in node.inputs[1:])):
        return None
    weights = node.inputs[1]
    if weights.value.size < MIN_WEIGHTS:
        return None
    columns = native().panel_columns()
    may_halve = native().widens_halves()
    packed = builder.resources.weights.packed(
        ("short floats", columns, may_halve, weights), lambda: _packed(weights.value, columns, may_halve)
    )
    return packed if len(packed) > HEADER_BYTES else None


def add_short_linear(builder: ProgramBuilder, layer: FusedLayer, packed: Array) -> None:
    stage = linear_stage(builder, layer, packed)
    builder.add(stage.fill(format=int(packed[0]), block=layer.weights.fixed_shape[1]))


def _packed(weights: Array, columns: int, may_halve: bool) -> Array:
    """Gives only the header if neither type holds all of the weights."""
    formats = {native().IN_BFLOATS: ml_dtypes.bfloat16} | ({native().IN_HALVES: np.float16} if may_halve else {})
    panels = [weights[first : first + columns] for first in range(0, len(weights), columns)]
    for number, dtype in formats.items():
        with np.errstate(over="ignore"):
            if not all(np.array_equal(panel.astype(dtype).astype(np.float32), panel) for panel in panels):
                continue
        packed = allocate((HEADER_BYTES + 2 * len(panels) * columns * weights.shape[1],), np.dtype(np.uint8))
        packed[0] = number
        targets = packed[HEADER_BYTES:].view(dtype).reshape(len(panels), -1, columns)
        for target, panel in zip(targets, panels, strict=True):
            target[:, : len(panel)] = panel.T
        return packed
    return allocate((HEADER_BYTES,), np.dtype(np.uint8))
