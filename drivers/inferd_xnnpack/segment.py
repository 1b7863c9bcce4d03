"""A run of nodes as one XNNPACK runtime."""

import math
from collections.abc import Mapping
from typing import Any

from inferd.driver import DriverError
from inferd.graph import Graph, Tensor
from inferd_xnnpack import lowering
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import MAX_RANK, library
from inferd_xnnpack.stage import Resources, Stage
from inferd_xnnpack.subgraph import Subgraph

# Our passes have fused what can be. XNNPACK's own rewrites merge clamps across a change of quantisation.
_NO_OPERATOR_FUSION = 0x80000000


class Segment(Stage):
    def __init__(self, graph: Graph, resources: Resources) -> None:
        super().__init__()
        self.nodes, self.tensors, self.function = graph.nodes, graph.inputs + graph.outputs, glue().run_runtime
        subgraph = Subgraph(graph, weights := resources.weights)
        for node in graph.nodes:
            lowering.define(subgraph, node)
        arguments = (subgraph.handle, weights.provider, resources.workspace, resources.pool.handle, _NO_OPERATOR_FUSION)
        try:
            self.context = library().create("create_runtime_v4", "delete_runtime", *arguments)
        finally:
            self._retained += [weights, weights.take_used(), subgraph.retained]
        library().call("reshape_runtime", self.context)
        for external, output in enumerate(graph.outputs, len(graph.inputs)):
            self._check_size(external, output)

    def bind(self, pointers: Mapping[Tensor | Stage, Any]) -> None:
        bindings = [(external, pointers[tensor]) for external, tensor in enumerate(self.tensors)]
        library().call("setup_runtime_v2", self.context, len(bindings), bindings)

    def _check_size(self, external: int, output: Tensor) -> None:
        """XNNPACK infers shapes for itself, and would overrun a buffer that ours made too small."""
        rank, dims = library().ffi.new("size_t*"), library().ffi.new("size_t[]", MAX_RANK)
        library().call("get_external_value_shape", self.context, external, rank, dims)
        if math.prod(shape := list(dims)[: rank[0]]) != math.prod(output.fixed_shape):
            raise DriverError(f"XNNPACK gives an output the shape {shape}, not {list(output.shape)}")
