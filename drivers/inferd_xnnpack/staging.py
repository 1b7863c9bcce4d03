"""Cuts a graph into stages: those of our own kernels, and XNNPACK's segments between them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from inferd.graph import Graph, Node, Tensor, ops
from inferd_xnnpack.kernels.algorithms import Method
from inferd_xnnpack.kernels.elementwise import add_formula, fits_one_formula, is_elementwise
from inferd_xnnpack.kernels.fusion import Chain, FusedLayer, Fuser, is_layer
from inferd_xnnpack.kernels.layer import add_chain, add_layer
from inferd_xnnpack.kernels.linear import add_quantized_linear, is_quantized_linear, uses_linear_kernel
from inferd_xnnpack.kernels.norm import add_norm
from inferd_xnnpack.kernels.range_check import add_range_check
from inferd_xnnpack.kernels.signals import add_fourier
from inferd_xnnpack.kernels.table import kernel_for
from inferd_xnnpack.lowering.segment import add_segment
from inferd_xnnpack.passes.guards import typical_count
from inferd_xnnpack.passes.ranges import Range
from inferd_xnnpack.runtime.builder import Assembly

#: Checks wait for the end of their segment, and keep their tensors alive until then. So many elements end it early.
_MAX_UNCHECKED = 2**16

#: Adds the stage of some fused nodes.
_Add = Callable[[Assembly], None]


class Choices(Protocol):
    def method(self, layer: FusedLayer) -> Method: ...

    def joins(self, chain: Chain) -> bool:
        """Whether its layers are to be one stage."""


class Stager:
    """Adds all of an assembly's graph to it. With `is_profiled`, each of XNNPACK's nodes is a stage of its own."""

    def __init__(
        self, assembly: Assembly, checks: Mapping[Tensor, Range], choose: Choices, is_profiled: bool = False
    ) -> None:
        self._assembly = assembly
        self._checks = checks
        self._is_profiled = is_profiled
        # A tensor that is checked must be stored, as an output is.
        whole = assembly.graph
        self._graph = Graph(whole.inputs, whole.nodes, (*whole.outputs, *checks))
        self._stored = set(self._graph.outputs)
        self._fuser = Fuser(self._graph, assembly.shapes)
        self._fused = self._fuse(choose)
        #: The nodes of XNNPACK's next segment, and the checks that follow it.
        self._waiting: list[Node] = []
        self._unchecked: list[Tensor] = []
        #: By their result: elementwise nodes that will be computed within the formula of their reader.
        self._deferred: dict[Tensor, list[Node]] = {}

    def add_all(self) -> None:
        self._unchecked = [x for x in self._checks if x not in self._graph.producers]
        self._finish_segment()
        for node in self._graph.nodes:
            self._add(node)
            if node.output in self._checks:
                self._unchecked.append(node.output)
            if self._is_profiled or not self._waiting or sum(map(typical_count, self._unchecked)) > _MAX_UNCHECKED:
                self._finish_segment()
        self._finish_segment()

    def _fuse(self, choose: Choices) -> dict[Node, _Add]:
        """Each by its last node, where all of its operands are ready."""
        fused = {}
        for node in self._graph.nodes:
            if node not in self._fuser.taken and (found := self._fusion_at(node, choose)):
                nodes, add = found
                self._fuser.taken.update(nodes)
                fused[nodes[-1]] = add
        return fused

    def _fusion_at(self, node: Node, choose: Choices) -> tuple[Sequence[Node], _Add] | None:
        if isinstance(node.op, ops.LayerNorm | ops.RmsNorm) and kernel_for(node):
            nodes = self._fuser.norm_at(node)
            return (nodes, partial(add_norm, nodes=nodes)) if len(nodes) > 1 else None
        if isinstance(node.op, ops.Fourier) and kernel_for(node):
            around, x = self._fuser.fourier_at(node)
            return (around, partial(add_fourier, nodes=around, transform=node, x=x)) if len(around) > 1 else None
        if not (is_quantized_linear(node) or is_layer(node)):
            return None
        layer = self._fuser.layer_at(node)
        if uses_linear_kernel(layer):
            layer = self._fuser.with_residual(node)
            return layer.nodes, partial(add_quantized_linear, layer=layer)
        if (chain := self._fuser.chain_from(layer)) and choose.joins(chain):
            return chain.graph.nodes, partial(add_chain, chain=chain)
        method = choose.method(layer)
        return None if method is Method.DIRECT else (layer.nodes, partial(add_layer, layer=layer, method=method))

    def _add(self, node: Node) -> None:
        if node in self._fused:
            self._finish_segment()
            self._fused[node](self._assembly)
        elif node in self._fuser.taken or self._assembly.is_computed_from_sizes(node):
            return
        elif is_elementwise(node):
            self._add_elementwise(node)
        elif own := kernel_for(node):
            self._finish_segment()
            own.add(node.op, self._assembly, node)
        else:
            self._waiting.append(node)

    def _add_elementwise(self, node: Node) -> None:
        self._finish_segment()
        parts = sorted((self._deferred.pop(x) for x in dict.fromkeys(node.inputs) if x in self._deferred), key=len)
        while not fits_one_formula(nodes := [*(each for part in parts for each in part), node]):
            add_formula(self._assembly, parts.pop())
        if self._can_defer(node.output):
            self._deferred[node.output] = nodes
        else:
            add_formula(self._assembly, nodes)

    def _can_defer(self, y: Tensor) -> bool:
        """Its one reader must not repeat it, since each repetition would compute it again."""
        readers = self._assembly.readers[y]
        if y in self._stored or len(readers) != 1 or readers[0] in self._fuser.taken or not is_elementwise(readers[0]):
            return False
        own, theirs = ([size for size in x.shape if size != 1] for x in (y, readers[0].output))
        return len(own) == len(theirs)

    def _finish_segment(self) -> None:
        if self._waiting:
            uses = Counter(x for node in self._waiting for x in node.inputs)
            made = (y for node in self._waiting for y in node.outputs)
            outputs = [y for y in made if self._graph.use_counts.get(y, 0) > uses[y]]
            add_segment(self._assembly, Graph.around(self._waiting, outputs))
        for x in self._unchecked:
            allowed = self._checks[x]
            add_range_check(self._assembly, x, (allowed.low, allowed.high))
        self._waiting = []
        self._unchecked = []
