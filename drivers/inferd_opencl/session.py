"""One model's use of a device: its queue, its programs and its preparations."""

import hashlib
import weakref
from functools import cache, cached_property
from pathlib import Path

import msgspec
import numpy as np

from inferd.driver import Host
from inferd.graph import Graph
from inferd_opencl.kernels.library import KernelLibrary
from inferd_opencl.lowering.graph import lower_graph
from inferd_opencl.lowering.table import refuse
from inferd_opencl.options import OpenclOptions
from inferd_opencl.runtime.api import cl, reporting
from inferd_opencl.runtime.device import open_device
from inferd_opencl.runtime.execution import Execution
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.programs import Programs
from inferd_opencl.runtime.work_groups import WorkSize


class Session:
    """One model's queue and programs on a device. Only the thread that runs that model may use it."""

    def __init__(self, options: OpenclOptions, host: Host) -> None:
        self._options = options
        self._host = host
        self.device = open_device(options.device, options.allow_cpu_device)
        self._library = KernelLibrary(Path(options.kernel_path) if options.kernel_path else None)
        self._programs = Programs(self.device, self._library, host.cache)
        self._executions = weakref.WeakSet[Execution]()
        self._precision = []
        if options.precision == "float16":
            self._precision.append("HALF_STORAGE")
            if self.device.has_half_arithmetic:
                self._precision.append("HALF_ARITHMETIC")

    @property
    def build(self) -> str:
        return f"{self.device.identity} | {self._library.digest} | {_source_digest()}"

    @property
    def held_bytes(self) -> int:
        allocations = {allocation for execution in self._executions for allocation in execution.allocations}
        return sum(allocation.size for allocation in allocations)

    @cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.device.context)

    def refusals(self, graph: Graph) -> list[str | None]:
        return [refuse(node) for node in graph.nodes]

    def prepare(self, graph: Graph) -> Execution:
        lowered = LoweredGraph(self._precision, self._host.packed_weights)
        lower_graph(graph, lowered)
        with reporting("prepare for the device"):
            execution = Execution(lowered, self.device, self._queue, self._programs)
            if self._options.tuning:
                execution.use_groups(self._tuned_groups(lowered, execution))
        self._executions.add(execution)
        return execution

    def _tuned_groups(self, lowered: LoweredGraph, execution: Execution) -> list[WorkSize]:
        launches = []
        for launch in lowered.launches:
            scalars = [x.tolist() for x in launch.arguments if isinstance(x, np.ndarray)]
            launches.append((launch.kernel, launch.defines, launch.work, scalars))
        key = f"work groups | {self.build} | {launches}"
        if stored := self._host.cache.get(key):
            return msgspec.json.decode(stored, type=list[WorkSize])
        groups = execution.tune()
        self._host.cache.put(key, msgspec.json.encode(groups))
        return groups


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
