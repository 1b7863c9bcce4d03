"""Adds a segment to a program: a run of nodes as one XNNPACK runtime."""

from functools import reduce

from inferd.driver import Host, PackedWeights
from inferd.graph import Array, Graph, SymInt, sizes
from inferd_xnnpack.lowering import table
from inferd_xnnpack.lowering.subgraph import Subgraph
from inferd_xnnpack.lowering.windows import padding_conditions
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import ProgramBuilder, Resources
from inferd_xnnpack.runtime.library import library
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.stage import Stage, extents
from inferd_xnnpack.runtime.threads import thread_pool
from inferd_xnnpack.runtime.weights_cache import WeightsCache

# Our passes have fused what can be. XNNPACK's own rewrites merge clamps across a change of quantisation.
_NO_OPERATOR_FUSION = 0x80000000


def add_segment(builder: ProgramBuilder, graph: Graph) -> None:
    views = [*map(builder.dense, graph.inputs), *map(builder.result, graph.outputs)]
    stage = Stage("segment", graph.nodes, has_resize=True)
    values = stage.array("segment_value", [{"shape": extents(view.shape), "data": view} for view in views])
    runtime = _runtime_of(graph, builder, stage)
    stage.fill(runtime=runtime, inputs=len(graph.inputs), count=len(views), values=values)
    builder.add(stage)
    builder.require(_has_no_empty_operand(graph, builder))
    for node in graph.nodes:
        for condition in padding_conditions(node, builder.shapes):
            builder.require(condition)


def run_as_segment(graph: Graph, value: Array) -> Array:
    """Runs a tiny graph of one input and one output, to learn what XNNPACK makes of it."""
    workspace = library().create("create_workspace", "release_workspace")
    builder = ProgramBuilder(graph, Resources(WeightsCache(PackedWeights()), workspace, thread_pool(1)))
    add_segment(builder, graph)
    program = Program(builder, Arena(), Host())
    (result,) = program.run([value])
    return result.copy()


def _runtime_of(graph: Graph, builder: ProgramBuilder, stage: Stage) -> object:
    resources = builder.resources
    subgraph = Subgraph(graph, resources.weights)
    for node in graph.nodes:
        table.define(subgraph, node)
    arguments = (resources.weights.provider, resources.workspace, resources.pool.handle, _NO_OPERATOR_FUSION)
    try:
        runtime = library().create("create_runtime_v4", "delete_runtime", subgraph.handle, *arguments)
    finally:
        stage.retained += [resources.weights, resources.weights.take_used(), subgraph.retained]
    stage.retained.append(runtime)
    return runtime


def _has_no_empty_operand(graph: Graph, builder: ProgramBuilder) -> SymInt:
    """XNNPACK takes no empty tensors. A segment whose outputs are all empty is skipped."""
    free = dict.fromkeys(size for x in graph.use_counts if not x.is_fixed for size in builder.shapes.shape(x))
    if not free:
        return 1
    total = sum(builder.shapes.count(y) for y in graph.outputs)
    return sizes.maximum(sizes.at_least(reduce(sizes.minimum, free), 1), sizes.equal(total, 0))
