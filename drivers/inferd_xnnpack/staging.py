"""Cuts a graph into stages: those of the C helper, and XNNPACK's segments between them."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from inferd.graph import Graph, Node
from inferd_xnnpack.fusion import Chain, FusedLayer, Fuser, is_layer
from inferd_xnnpack.helped_chain import HelpedChain
from inferd_xnnpack.helped_layer import HelpedLayer
from inferd_xnnpack.helped_norm import HelpedNorm, is_norm
from inferd_xnnpack.helped_transpose import HelpedTranspose, is_interleaving
from inferd_xnnpack.methods import Method
from inferd_xnnpack.segment import Segment
from inferd_xnnpack.stage import Resources, Stage


class Choices(Protocol):
    def method(self, layer: FusedLayer) -> Method: ...

    def joins(self, chain: Chain) -> bool:
        """Whether its layers are to be one stage."""


def stages_of(graph: Graph, choose: Choices, resources: Resources, longest_segment: int | None = None) -> list[Stage]:
    fuser = Fuser(graph)
    helped: dict[Node, Stage] = {}  # by its last node, where all of its operands are ready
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
    stages: list[Stage] = []
    waiting: list[Node] = []
    for node in graph.nodes:
        if node not in fuser.taken:
            waiting.append(node)
        if waiting and (node in helped or node is graph.nodes[-1] or len(waiting) == longest_segment):
            stages.append(Segment(_part_of(graph, waiting), resources))
            waiting = []
        if node in helped:
            stages.append(helped[node])
    return stages


def _part_of(graph: Graph, nodes: Sequence[Node]) -> Graph:
    own_uses = Counter(x for node in nodes for x in node.inputs)
    return Graph.around(nodes, (y for node in nodes for y in node.outputs if graph.use_counts.get(y, 0) > own_uses[y]))
