"""Functions of one byte as tables. XNNPACK's own operators fill them in, so the results are the same bit for bit."""

import itertools
from collections.abc import Sequence

import numpy as np

from inferd.graph import Array, Graph, Node, Tensor, sizes
from inferd_xnnpack.lowering.segment import run_as_segment
from inferd_xnnpack.runtime.builder import ProgramBuilder
from inferd_xnnpack.runtime.stage import Stage
from inferd_xnnpack.runtime.weights_cache import WeightsCache

_ENTRIES = 256


def table_of(nodes: Sequence[Node], cache: WeightsCache) -> Array:
    """Gives the byte that the last node stores for each byte that the nodes read."""
    (x,) = Graph.around(nodes, []).inputs
    places = {tensor: at for at, tensor in enumerate([x, *(node.output for node in nodes)])}
    facts = ((node.op, node.output.encoding, *(places.get(each, each) for each in node.inputs)) for node in nodes)

    def compute() -> Array:
        flat = {tensor: tensor.with_shape((_ENTRIES,)) for tensor in places}
        inputs = ([flat.get(each) or _scalar(each) for each in node.inputs] for node in nodes)
        parts = [Node(node.op, tuple(own), (flat[node.output],)) for node, own in zip(nodes, inputs, strict=True)]
        every_byte = np.arange(_ENTRIES, dtype=np.uint8).view(x.dtype.numpy)
        return run_as_segment(Graph.around(parts, parts[-1].outputs), every_byte)

    return cache.packed(("table", x.encoding, *itertools.chain(*facts)), compute)


def _scalar(x: Tensor) -> Tensor:
    return Tensor.constant(x.value.reshape(1), x.quantization)


def add_byte_function(builder: ProgramBuilder, node: Node) -> None:
    """Unlike XNNPACK's operators, this reads a slice of the channels where it lies, and writes into a concatenation."""
    source = builder.with_even_pixels(node.inputs[0])
    output = builder.placed_result(node.output)
    stage = Stage("byte_function", [node]).fill(
        input={"data": source, "stride": source.pixel_stride},
        output={"data": output, "stride": output.pixel_stride},
        pixels=sizes.product(source.shape[:-1]),
        channels=source.shape[-1],
        table=table_of([node], builder.resources.weights),
    )
    builder.add(stage)
