"""Cuts a graph into stages: those of the C helper, and XNNPACK's segments between them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from inferd.graph import Graph, Node, Tensor
from inferd_xnnpack.fusion import Chain, FusedLayer, Fuser, is_layer
from inferd_xnnpack.guards import GuardedGraph
from inferd_xnnpack.helped_chain import HelpedChain
from inferd_xnnpack.helped_layer import HelpedLayer
from inferd_xnnpack.helped_norm import HelpedNorm, is_norm
from inferd_xnnpack.helped_transpose import HelpedTranspose, is_interleaving
from inferd_xnnpack.methods import Method
from inferd_xnnpack.range_check import RangeCheck
from inferd_xnnpack.segment import Segment
from inferd_xnnpack.stage import Resources, Stage

#: Checks wait for the end of their segment, and keep their tensors alive until then. So many elements end it early.
_MAX_UNCHECKED = 2**16


class Choices(Protocol):
    def method(self, layer: FusedLayer) -> Method: ...

    def joins(self, chain: Chain) -> bool:
        """Whether its layers are to be one stage."""


def stages_of(
    guarded: GuardedGraph, choose: Choices, resources: Resources, longest_segment: int | None = None
) -> list[Stage]:
    # A tensor that is checked must be stored, as an output is.
    whole, checks = guarded.graph, guarded.checks
    graph = Graph(whole.inputs, whole.nodes, (*whole.outputs, *checks))
    helped = _helper_stages(graph, choose, resources)
    taken = {node for stage in helped.values() for node in stage.nodes}
    stages: list[Stage] = [RangeCheck(x, allowed) for x, allowed in checks.items() if x not in graph.producers]
    waiting: list[Node] = []
    unchecked: list[Tensor] = []
    for node in graph.nodes:
        if node not in taken:
            waiting.append(node)
        if node.output in checks:
            unchecked.append(node.output)
        is_full = len(waiting) == longest_segment or sum(math.prod(x.fixed_shape) for x in unchecked) > _MAX_UNCHECKED
        if not (is_full or node in helped or node is graph.nodes[-1]):
            continue
        if waiting:
            stages.append(Segment(_part_of(graph, waiting), resources))
        if node in helped:
            stages.append(helped[node])
        stages += [RangeCheck(x, checks[x]) for x in unchecked]
        waiting = []
        unchecked = []
    return stages


def _helper_stages(graph: Graph, choose: Choices, resources: Resources) -> dict[Node, Stage]:
    """Each by its last node, where all of its operands are ready."""
    fuser = Fuser(graph)
    helped: dict[Node, Stage] = {}
    for node in graph.nodes:
        stage: Stage
        if node in fuser.taken:
            continue
        layer = fuser.layer_at(node) if is_layer(node) else None
        if layer and (chain := fuser.chain_from(layer)) and choose.joins(chain):
            stage = HelpedChain(chain, resources)
        elif layer and (method := choose.method(layer)) is not Method.DIRECT:
            stage = HelpedLayer(layer, method, resources)
        elif is_norm(node):
            stage = HelpedNorm(fuser.norm_at(node))
        elif is_interleaving(node):
            stage = HelpedTranspose(node)
        else:
            continue
        fuser.taken.update(stage.nodes)
        helped[stage.nodes[-1]] = stage
    return helped


def _part_of(graph: Graph, nodes: Sequence[Node]) -> Graph:
    own_uses = Counter(x for node in nodes for x in node.inputs)
    return Graph.around(nodes, (y for node in nodes for y in node.outputs if graph.use_counts.get(y, 0) > own_uses[y]))
