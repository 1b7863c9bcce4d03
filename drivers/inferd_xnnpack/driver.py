"""The XNNPACK driver's side of the driver contract."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal

import numpy as np

from inferd.driver import CpuOptions, Driver, DriverError, Executable, Finding, Host, Timing, UnfitError
from inferd.graph import Array, Graph, Node
from inferd_xnnpack.kernels.table import KERNELS
from inferd_xnnpack.lowering import table
from inferd_xnnpack.passes.guards import GuardedGraph, guard
from inferd_xnnpack.passes.halving import halved
from inferd_xnnpack.passes.signs import with_fitting_signs
from inferd_xnnpack.passes.widening import has_own_kernel, in_float32, widened
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import ProgramBuilder, Resources
from inferd_xnnpack.runtime.library import build_digest, declarations, library
from inferd_xnnpack.runtime.loops import LoopingProgram
from inferd_xnnpack.runtime.native import multiplies_halves, widest_variant
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.registers import UnboundSizeError
from inferd_xnnpack.runtime.threads import thread_pool
from inferd_xnnpack.runtime.weights_cache import WeightsCache
from inferd_xnnpack.staging import StagePlanner
from inferd_xnnpack.tuning import AlgorithmSelector, is_worth_tuning

#: Below this much work, in additions, waking other threads costs more than they save.
_MIN_WORK_FOR_THREADS = 500_000


class XnnpackOptions(CpuOptions, frozen=True):
    """The keys of `[drivers.xnnpack]`."""

    #: Whether each layer's algorithm is chosen by measuring, once a version serves.
    tune: bool = True
    #: Whether an algorithm may be chosen that makes the weights larger.
    enlarge_weights: bool = True
    #: With "float16", layers run in half precision on a processor that has it, once that has proved right and faster.
    precision: Literal["float32", "float16"] = "float32"


class XnnpackDriver(Driver[XnnpackOptions]):
    """Prepares one model's graphs. Their programs share its packed weights, its arena and XNNPACK's workspace."""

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
        yield Finding(f"XNNPACK build {library().build[:16]}, with the {widest_variant()} build of our own kernels")
        if options.precision == "float16" and not multiplies_halves():
            yield Finding("this processor has no half precision, so models run in float32", "remove the key precision")

    @property
    def build(self) -> str:
        return f"{build_digest()} {widest_variant()}"

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return [*map(_refusal, graph.nodes)]

    def can_tune(self, graph: Graph) -> bool:
        return self.options.tune and is_worth_tuning(graph, self.options.enlarge_weights)

    def prepare(self, graph: Graph) -> Executable:
        guarded = guard(_rewritten(graph))
        try:
            return self._program(guarded, self._new_builder(guarded.graph))
        except UnfitError:
            raise DriverError("XNNPACK gives a tensor another shape than the graph does") from None

    def prepare_resizable(self, graph: Graph, carried: Mapping[int, int]) -> Executable | None:
        if any(len(node.outputs) > 1 or _mixes_empty_and_free(node) for node in graph.nodes):
            return None
        guarded = guard(_rewritten(graph))
        builder = self._new_builder(guarded.graph, carried)
        # Nodes that read only sizes were never offered to a driver.
        if any(_refusal(node) for node in guarded.graph.nodes if not builder.is_computed_from_sizes(node)):
            return None
        try:
            return self._program(guarded, builder)
        except (UnboundSizeError, UnfitError):
            return None

    def prepare_in_half(self, graph: Graph) -> Executable | None:
        is_wanted = self.options.precision == "float16" and multiplies_halves() and not self.host.is_memory_short
        if not (is_wanted and (rewritten := halved(_rewritten(graph)))):
            return None
        guarded = guard(rewritten)
        try:
            return self._program(guarded, self._new_builder(guarded.graph, in_half=True))
        except (UnboundSizeError, UnfitError):
            return None

    def profile(self, graph: Graph, inputs: Sequence[Array], runs: int) -> list[Timing]:
        graph = _rewritten(graph)
        program = self._program(GuardedGraph(graph, checks={}), self._new_builder(graph), is_profiled=True)
        medians = np.median([program.timed(inputs) for _ in range(runs)], 0).tolist()
        # A node may need several stages, such as a copy before its kernel. The first one stands for them all.
        first_stages = {node: stage for stage in reversed(program.stages) for node in stage.nodes}
        seconds: dict[Node, float] = defaultdict(float)
        for stage, median in zip(program.stages, medians, strict=True):
            if stage.nodes:
                last_fused = first_stages[stage.nodes[-1]].nodes[-1]
                seconds[last_fused] += median
        timings = []
        for node in graph.nodes:
            first = first_stages.get(node)
            if first is None:  # The node only gives a new view, and takes no time.
                timings.append(Timing((node,), 0))
            elif first.nodes[-1] is node:
                timings.append(Timing(first.nodes, seconds[node], first.algorithm))
        return timings

    def _new_builder(
        self, graph: Graph, carried: Mapping[int, int] = MappingProxyType({}), in_half: bool = False
    ) -> ProgramBuilder:
        is_fixed = all(x.is_fixed for x in graph.inputs)
        is_small = is_fixed and sum(node.op.work(node) for node in graph.nodes) < _MIN_WORK_FOR_THREADS
        pool = thread_pool(1 if is_small else self.host.max_threads)
        pool.use(self.host.max_threads)
        return ProgramBuilder(graph, Resources(self._weights, self._workspace, pool, in_half), carried)

    def _program(self, guarded: GuardedGraph, builder: ProgramBuilder, is_profiled: bool = False) -> Program:
        may_enlarge = self.options.tune and self.options.enlarge_weights
        selector = AlgorithmSelector(guarded.graph, self.host, builder.resources, may_enlarge)
        StagePlanner(builder, guarded.checks, selector, is_profiled).add_all()
        return LoopingProgram(builder, self._arena, self.host)


def _rewritten(graph: Graph) -> Graph:
    """Gives the graph's tensors the encodings that the kernels compute in."""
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
