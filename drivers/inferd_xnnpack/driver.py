"""The driver, and the runtime that it makes of a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferd.driver import CpuOptions, Driver, DriverError, Executable, Host
from inferd.graph import Array, Graph
from inferd_xnnpack import attention, elementwise, layers, lowering, movement  # noqa: F401 (they fill the table)
from inferd_xnnpack.library import MAX_RANK, allocate, build_digest, declarations, library
from inferd_xnnpack.packing import WeightsCache
from inferd_xnnpack.subgraph import Subgraph
from inferd_xnnpack.threads import ThreadPool, thread_pool

# Our passes have fused what can be. XNNPACK's own rewrites merge clamps across a change of quantisation.
_NO_OPERATOR_FUSION = 0x80000000
#: Below this much work, in additions, waking other threads costs more than they save.
_WORK_FOR_THREADS = 500_000


class XnnpackDriver(Driver[CpuOptions]):
    feature_level = 4
    options_type = CpuOptions

    def __init__(self, options: CpuOptions, host: Host) -> None:
        super().__init__(options, host)
        self._weights = WeightsCache(host.packed_weights)
        # A model's runtimes run one at a time, so they share the memory of their intermediate values.
        self._workspace = library().create("create_workspace", "release_workspace")

    @classmethod
    def preload(cls) -> None:
        declarations()

    @property
    def build(self) -> str:
        return build_digest()

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return [lowering.refuse(node) for node in graph.nodes]

    def prepare(self, graph: Graph) -> Executable:
        subgraph = Subgraph(graph, self._weights)
        for node in graph.nodes:
            lowering.define(subgraph, node)
        worth_threads = sum(node.op.work(node) for node in graph.nodes) >= _WORK_FOR_THREADS
        pool = thread_pool(self.host.max_threads if worth_threads else 1)
        pool.use(self.host.max_threads)  # XNNPACK sizes tiles and scratch memory by this, so later runs can have fewer
        arguments = (subgraph.handle, self._weights.provider, self._workspace, pool.handle, _NO_OPERATOR_FUSION)
        try:
            handle = library().create("create_runtime_v4", "delete_runtime", *arguments)
        finally:
            packed = self._weights.take_used()
        return _Runtime(graph, handle, pool, self.host, retained=[self._weights, packed, subgraph.retained])


class _Runtime(Executable):
    """Shaped and bound to its own buffers once, so that a run is a copy of the inputs and one call."""

    def __init__(self, graph: Graph, handle: Any, pool: ThreadPool, host: Host, retained: object) -> None:
        self._handle, self._pool, self._host, self._retained = handle, pool, host, retained
        self._library = xnn = library()
        buffers = [allocate(tensor.fixed_shape, tensor.dtype.numpy) for tensor in graph.inputs + graph.outputs]
        self._inputs, self._outputs = buffers[: len(graph.inputs)], buffers[len(graph.inputs) :]
        xnn.call("reshape_runtime", handle)
        for external, output in enumerate(self._outputs, len(self._inputs)):
            self._check_size(external, output)
        bindings = [(external, xnn.pointer(buffer)) for external, buffer in enumerate(buffers)]
        xnn.call("setup_runtime_v2", handle, len(bindings), bindings)

    def _check_size(self, external: int, output: Array) -> None:
        """XNNPACK infers shapes for itself, and would overrun a buffer that ours made too small."""
        rank, dims = self._library.ffi.new("size_t*"), self._library.ffi.new("size_t[]", MAX_RANK)
        self._library.call("get_external_value_shape", self._handle, external, rank, dims)
        if np.prod(shape := list(dims)[: rank[0]]) != output.size:
            raise DriverError(f"XNNPACK gives an output the shape {shape}, not {list(output.shape)}")

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer[...] = value
        self._pool.use(self._host.threads)
        self._library.call("invoke_runtime", self._handle)
        return self._outputs
