"""A run of nodes as one XNNPACK runtime."""

from functools import reduce

from inferd.graph import Graph, SymInt, sizes
from inferd_xnnpack.lowering import table
from inferd_xnnpack.lowering.subgraph import Subgraph
from inferd_xnnpack.lowering.windows import padding_conditions
from inferd_xnnpack.runtime.builder import Assembly
from inferd_xnnpack.runtime.library import library
from inferd_xnnpack.runtime.stage import Stage, extents

# Our passes have fused what can be. XNNPACK's own rewrites merge clamps across a change of quantisation.
_NO_OPERATOR_FUSION = 0x80000000


def add_segment(assembly: Assembly, graph: Graph) -> None:
    views = [*map(assembly.dense, graph.inputs), *map(assembly.result, graph.outputs)]
    stage = Stage("segment", graph.nodes, has_resize=True)
    values = stage.array("segment_value", [{"shape": extents(view.shape), "data": view} for view in views])
    runtime = _runtime_of(graph, assembly, stage)
    stage.fill(runtime=runtime, inputs=len(graph.inputs), count=len(views), values=values)
    assembly.add(stage)
    assembly.require(_has_no_empty_operand(graph, assembly))
    for node in graph.nodes:
        for condition in padding_conditions(node, assembly.shapes):
            assembly.require(condition)


def _runtime_of(graph: Graph, assembly: Assembly, stage: Stage) -> object:
    resources = assembly.resources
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


def _has_no_empty_operand(graph: Graph, assembly: Assembly) -> SymInt:
    """XNNPACK takes no empty tensors. A segment whose outputs are all empty is skipped."""
    free = dict.fromkeys(size for x in graph.use_counts if not x.is_fixed for size in assembly.shapes.shape(x))
    if not free:
        return 1
    total = sum(assembly.shapes.count(y) for y in graph.outputs)
    return sizes.maximum(sizes.at_least(reduce(sizes.minimum, free), 1), sizes.equal(total, 0))
