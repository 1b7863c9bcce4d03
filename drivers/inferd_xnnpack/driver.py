"""The driver."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from inferd.driver import CpuOptions, Driver, DriverError, Executable, Finding, Host, Timing, UnfitError
from inferd.graph import Array, Graph, Node
from inferd_xnnpack.kernels.table import KERNELS
from inferd_xnnpack.lowering import table
from inferd_xnnpack.passes.guards import GuardedGraph, guard
from inferd_xnnpack.passes.signs import with_fitting_signs
from inferd_xnnpack.passes.widening import has_own_kernel, in_float32, widened
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import Assembly, Resources
from inferd_xnnpack.runtime.library import build_digest, declarations, library
from inferd_xnnpack.runtime.loops import LoopingProgram
from inferd_xnnpack.runtime.native import widest_variant
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.registers import UnboundSizeError
from inferd_xnnpack.runtime.threads import thread_pool
from inferd_xnnpack.runtime.weights_cache import WeightsCache
from inferd_xnnpack.staging import Stager
from inferd_xnnpack.tuning import Chooser, is_worth_tuning

#: Below this much work, in additions, waking other threads costs more than they save.
_WORK_FOR_THREADS = 500_000


class XnnpackOptions(CpuOptions, frozen=True):
    #: Whether each layer's method is chosen by measuring, once a version serves.
    tune: bool = True
    #: Whether a method may be chosen that makes the weights larger.
    enlarge_weights: bool = True


class XnnpackDriver(Driver[XnnpackOptions]):
    feature_level = 6
    options_type = XnnpackOptions

    def __init__(self, options: XnnpackOptions, host: Host) -> None:
        super().__init__(options, host)
        self._weights = WeightsCache(host.packed_weights)
        self._arena = Arena()
        # A model's runtimes run one at a time, so they share the memory of their intermediate values.
        self._workspace = library().create("create_workspace", "release_workspace")

    @classmethod
    def preload(cls) -> None:
        declarations()

    @classmethod
    def diagnose(cls, options: XnnpackOptions) -> Iterable[Finding]:
        return [Finding(f"XNNPACK build {library().build[:16]}, with the {widest_variant()} build of our own kernels")]

    @property
    def build(self) -> str:
        return build_digest()

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return [*map(_refusal, graph.nodes)]

    def can_tune(self, graph: Graph) -> bool:
        return self.options.tune and is_worth_tuning(graph, self.options.enlarge_weights)

    def prepare(self, graph: Graph) -> Executable:
        guarded = guard(_as_computed(graph))
        try:
            return self._program(guarded, self._assembly(guarded.graph))
        except UnfitError:
            raise DriverError("XNNPACK gives a tensor another shape than the graph does") from None

    def prepare_resizable(self, graph: Graph, carried: Mapping[int, int]) -> Executable | None:
        if any(len(node.outputs) > 1 or _mixes_empty_and_free(node) for node in graph.nodes):
            return None
        guarded = guard(_as_computed(graph))
        assembly = self._assembly(guarded.graph, carried)
        # Nodes that read only sizes were never offered to a driver.
        if any(_refusal(node) for node in guarded.graph.nodes if not assembly.is_computed_from_sizes(node)):
            return None
        try:
            return self._program(guarded, assembly)
        except (UnboundSizeError, UnfitError):
            return None

    def profile(self, graph: Graph, inputs: Sequence[Array], runs: int) -> list[Timing]:
        graph = _as_computed(graph)
        program = self._program(GuardedGraph(graph, checks={}), self._assembly(graph), is_profiled=True)
        medians = np.median([program.timed(inputs) for _ in range(runs)], 0).tolist()
        groups = {node: stage for stage in program.stages[::-1] for node in stage.nodes}
        seconds: dict[Node, float] = defaultdict(float)
        for stage, median in zip(program.stages, medians, strict=True):
            for node in stage.nodes[-1:]:
                seconds[groups[node].nodes[-1]] += median
        # A node that only gives a new view has no stage, and takes no time.
        ends = [node for node in graph.nodes if node not in groups or groups[node].nodes[-1] is node]
        return [
            Timing(groups[node].nodes, seconds[node], groups[node].method) if node in groups else Timing((node,), 0)
            for node in ends
        ]

    def _assembly(self, graph: Graph, carried: Mapping[int, int] = MappingProxyType({})) -> Assembly:
        is_fixed = all(x.is_fixed for x in graph.inputs)
        is_small = is_fixed and sum(node.op.work(node) for node in graph.nodes) < _WORK_FOR_THREADS
        pool = thread_pool(1 if is_small else self.host.max_threads)
        pool.use(self.host.max_threads)
        return Assembly(graph, Resources(self._weights, self._workspace, pool), carried)

    def _program(self, guarded: GuardedGraph, assembly: Assembly, is_profiled: bool = False) -> Program:
        choose = Chooser(guarded.graph, self.host, assembly.resources, self.options.enlarge_weights)
        Stager(assembly, guarded.checks, choose, is_profiled).add_all()
        return LoopingProgram(assembly, self._arena, self.host)


def _as_computed(graph: Graph) -> Graph:
    return widened(with_fitting_signs(graph))


def _refusal(node: Node) -> str | None:
    if has_own_kernel(node) or in_float32(node):
        return None
    if type(node.op) in KERNELS and not table.has_lowering(node.op):
        return f"it has no {node.op.label} of such operands"
    return table.refuse(node)


def _mixes_empty_and_free(node: Node) -> bool:
    """XNNPACK's nodes take an empty constant only where the whole result can be written out ahead."""
    is_free = not all(x.is_fixed for x in node.tensors)
    return is_free and any(0 in x.shape for x in node.tensors) and not has_own_kernel(node)
