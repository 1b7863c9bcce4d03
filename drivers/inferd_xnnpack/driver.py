"""The driver."""

from collections.abc import Iterable, Sequence

import numpy as np

from inferd.driver import CpuOptions, Driver, Executable, Finding, Host, Timing
from inferd.graph import Array, Graph
from inferd_xnnpack import attention, elementwise, layers, lowering, movement  # noqa: F401 (they fill the table)
from inferd_xnnpack.arena import Arena
from inferd_xnnpack.glue import widest_variant
from inferd_xnnpack.guards import GuardedGraph, guard
from inferd_xnnpack.library import build_digest, declarations, library
from inferd_xnnpack.packing import WeightsCache
from inferd_xnnpack.program import Program
from inferd_xnnpack.signs import with_fitting_signs
from inferd_xnnpack.stage import Resources
from inferd_xnnpack.staging import stages_of
from inferd_xnnpack.threads import thread_pool
from inferd_xnnpack.tuning import Chooser, is_worth_tuning

#: Below this much work, in additions, waking other threads costs more than they save.
_WORK_FOR_THREADS = 500_000


class XnnpackOptions(CpuOptions, frozen=True):
    #: Whether each layer's method is chosen by measuring, once a version serves.
    tune: bool = True
    #: Whether a method may be chosen that makes the weights larger.
    enlarge_weights: bool = True


class XnnpackDriver(Driver[XnnpackOptions]):
    feature_level = 5
    options_type = XnnpackOptions

    def __init__(self, options: XnnpackOptions, host: Host) -> None:
        super().__init__(options, host)
        self._weights, self._arena = WeightsCache(host.packed_weights), Arena()
        # A model's runtimes run one at a time, so they share the memory of their intermediate values.
        self._workspace = library().create("create_workspace", "release_workspace")

    @classmethod
    def preload(cls) -> None:
        declarations()

    @classmethod
    def diagnose(cls, options: XnnpackOptions) -> Iterable[Finding]:
        return [Finding(f"XNNPACK build {library().build[:16]}, with the {widest_variant()} build of the C helper")]

    @property
    def build(self) -> str:
        return build_digest()

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return [lowering.refuse(node) for node in graph.nodes]

    def can_tune(self, graph: Graph) -> bool:
        return self.options.tune and is_worth_tuning(graph, self.options.enlarge_weights)

    def prepare(self, graph: Graph) -> Executable:
        return self._program(guard(with_fitting_signs(graph)))

    def profile(self, graph: Graph, inputs: Sequence[Array], runs: int) -> list[Timing]:
        program = self._program(GuardedGraph(with_fitting_signs(graph), checks={}), longest_segment=1)
        seconds = np.median([program.timed(inputs) for _ in range(runs)], 0).tolist()
        return [Timing(stage.nodes, each, stage.method) for stage, each in zip(program.stages, seconds, strict=True)]

    def _program(self, guarded: GuardedGraph, longest_segment: int | None = None) -> Program:
        graph = guarded.graph
        worth_threads = sum(node.op.work(node) for node in graph.nodes) >= _WORK_FOR_THREADS
        pool = thread_pool(self.host.max_threads if worth_threads else 1)
        pool.use(self.host.max_threads)  # XNNPACK sizes tiles and scratch memory by this, so later runs can have fewer
        resources = Resources(self._weights, self._workspace, pool)
        choose = Chooser(graph, self.host, resources, self.options.enlarge_weights)
        return Program(graph, stages_of(guarded, choose, resources, longest_segment), self._arena, pool, self.host)
