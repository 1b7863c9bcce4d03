"""Cuts a graph into stages: those of our own kernels, and XNNPACK's segments between them."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from inferd.graph import ElementType, Graph, Node, Tensor, ops
from inferd_xnnpack.kernels.activations import maps_bytes
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.byte_tables import add_byte_function
from inferd_xnnpack.kernels.elementwise import add_elementwise, fits_one_stage, is_elementwise
from inferd_xnnpack.kernels.fused_layer import DepthwiseChain, FusedLayer
from inferd_xnnpack.kernels.fusion import Fuser
from inferd_xnnpack.kernels.layer import add_chain, add_layer, can_read_planes
from inferd_xnnpack.kernels.linear import add_quantized_linear, is_quantized_linear, uses_linear_kernel
from inferd_xnnpack.kernels.norm import add_norm
from inferd_xnnpack.kernels.range_check import add_range_check
from inferd_xnnpack.kernels.short_floats import add_short_linear, short_weights
from inferd_xnnpack.kernels.signals import add_fourier
from inferd_xnnpack.kernels.softmax import add_softmax
from inferd_xnnpack.kernels.table import kernel_for
from inferd_xnnpack.kernels.weighted_sum import add_weighted_sum, is_short_sum
from inferd_xnnpack.lowering.segment import add_segment
from inferd_xnnpack.passes.guards import typical_count
from inferd_xnnpack.passes.ranges import ORDINARY, Range
from inferd_xnnpack.runtime.builder import ProgramBuilder

#: A check waits for the end of its segment, and keeps its tensor alive. So many waiting elements end the segment early.
_MAX_UNCHECKED = 2**16

_TO_CHANNELS_LAST = ops.Transpose((0, 2, 3, 1))

#: Such a function adds the stage of some fused nodes.
_Add = Callable[[ProgramBuilder], None]


class Choices(Protocol):
    """What tuning has decided for a graph's layers."""

    def algorithm(self, layer: FusedLayer) -> Algorithm: ...

    def fuses(self, chain: DepthwiseChain) -> bool:
        """Whether the chain's layers are to be one stage."""


class StagePlanner:
    """Adds a builder's whole graph to it, once. With `is_profiled`, each of XNNPACK's nodes is a stage of its own."""

    def __init__(
        self, builder: ProgramBuilder, checks: Mapping[Tensor, Range], choices: Choices, is_profiled: bool = False
    ) -> None:
        self._builder = builder
        #: A first layer may take one of these over.
        self._checks = dict(checks)
        self._is_profiled = is_profiled
        # A tensor that is checked must be stored, as an output is.
        whole = builder.graph
        self._graph = Graph(whole.inputs, whole.nodes, (*whole.outputs, *checks))
        self._stored = set(self._graph.outputs)
        self._fuser = Fuser(self._graph, builder.shapes, builder.resources.in_half)
        self._fused = self._fuse(choices)
        #: These nodes will be XNNPACK's next segment.
        self._waiting: list[Node] = []
        #: These tensors will be checked after that segment.
        self._unchecked: list[Tensor] = []
        #: So will these, for an overflow of half precision. Our own layers see to theirs.
        self._overflowing: list[Tensor] = []
        #: Each of these tensors will be computed, by its elementwise nodes, within the stage of its reader.
        self._deferred: dict[Tensor, list[Node]] = {}

    def add_all(self) -> None:
        self._unchecked = [x for x in self._checks if x not in self._graph.producers]
        self._finish_segment()
        for node in self._graph.nodes:
            self._add(node)
            if node.output in self._checks:
                self._unchecked.append(node.output)
            unchecked_elements = sum(map(typical_count, self._unchecked))
            if self._is_profiled or not self._waiting or unchecked_elements > _MAX_UNCHECKED:
                self._finish_segment()
        self._finish_segment()

    def _fuse(self, choices: Choices) -> dict[Node, _Add]:
        """Finds the groups of fused nodes. Each is keyed by its last node, where all of its operands are ready."""
        fused = {}
        for node in self._graph.nodes:
            if node in self._fuser.taken:
                continue
            if found := self._fusion_at(node, choices):
                nodes, add = found
                self._fuser.taken.update(nodes)
                fused[nodes[-1]] = add
        return fused

    def _fusion_at(self, node: Node, choices: Choices) -> tuple[Sequence[Node], _Add] | None:
        if isinstance(node.op, ops.LayerNorm | ops.RmsNorm) and kernel_for(node):
            nodes = self._fuser.norm_at(node)
            return (nodes, partial(add_norm, nodes=nodes)) if len(nodes) > 1 else None
        if isinstance(node.op, ops.Softmax) and kernel_for(node):
            summed = self._fuser.softmax_at(node)
            return (summed, partial(add_softmax, nodes=summed)) if len(summed) > 1 else None
        if is_short_sum(node) and kernel_for(node):
            found = self._fuser.weighted_sum_at(node)
            return found.nodes, partial(add_weighted_sum, found=found)
        if isinstance(node.op, ops.Fourier) and kernel_for(node):
            around, x = self._fuser.fourier_at(node)
            return (around, partial(add_fourier, nodes=around, transform=node, x=x)) if len(around) > 1 else None
        if not (is_quantized_linear(node) or self._fuser.is_layer(node)):
            return None
        if (packed := short_weights(self._builder, node)) is not None:
            layer = self._fuser.with_residual(node)
            return layer.nodes, partial(add_short_linear, layer=layer, packed=packed)
        layer = self._fuser.layer_at(node)
        if uses_linear_kernel(layer):
            layer = self._fuser.with_residual(node)
            return layer.nodes, partial(add_quantized_linear, layer=layer)
        chain = self._fuser.chain_from(layer)
        if chain and choices.fuses(chain):
            producer = chain.producer and self._with_input_check(chain.producer, Algorithm.GEMM)
            return chain.graph.nodes, partial(add_chain, chain=replace(chain, producer=producer))
        algorithm = choices.algorithm(layer)
        if algorithm is Algorithm.DIRECT:
            return None
        return layer.nodes, partial(add_layer, layer=self._with_input_check(layer, algorithm), algorithm=algorithm)

    def _with_input_check(self, layer: FusedLayer, algorithm: Algorithm) -> FusedLayer:
        """A layer that alone reads an NCHW input checks it on the way, which saves a pass over the input."""
        transpose = self._graph.producers.get(layer.input)
        if not (transpose and transpose.op == _TO_CHANNELS_LAST and can_read_planes(layer, algorithm)):
            return layer
        (x,) = transpose.inputs
        has_one_reader = all(len(self._builder.readers[each]) == 1 for each in (x, layer.input))
        if x not in self._graph.inputs or self._checks.get(x) != ORDINARY or not has_one_reader:
            return layer
        return replace(layer, largest_input=self._checks.pop(x).high)

    def _add(self, node: Node) -> None:
        if node in self._fused:
            self._finish_segment()
            self._fused[node](self._builder)
        elif node in self._fuser.taken or self._builder.is_computed_from_sizes(node):
            return
        elif is_elementwise(node):
            self._fuse_elementwise(node)
        elif own_kernel := kernel_for(node):
            self._finish_segment()
            own_kernel.add(node.op, self._builder, node)
        elif self._requantizes_a_part(node):
            self._finish_segment()
            add_byte_function(self._builder, node)
        else:
            self._waiting.append(node)
            if self._builder.resources.in_half and _may_overflow(node):
                self._overflowing.append(node.output)

    def _requantizes_a_part(self, node: Node) -> bool:
        """Whether the node gives bytes the scale of the concatenation that they go into."""
        x = node.inputs[0]
        is_conversion = isinstance(node.op, ops.Convert) and x.rank > 0 and not x.is_constant and maps_bytes(node, [x])
        return is_conversion and any(isinstance(reader.op, ops.Concat) for reader in self._builder.readers[node.output])

    def _fuse_elementwise(self, node: Node) -> None:
        self._finish_segment()
        operands = [self._deferred.pop(x) for x in dict.fromkeys(node.inputs) if x in self._deferred]
        operands.sort(key=len)
        # The longest operands become stages of their own until the rest fit into one with the node.
        while not fits_one_stage(nodes := [*itertools.chain(*operands), node]):
            add_elementwise(self._builder, operands.pop())
        if self._can_defer(node.output):
            self._deferred[node.output] = nodes
        else:
            add_elementwise(self._builder, nodes)

    def _can_defer(self, y: Tensor) -> bool:
        """The tensor's only reader must not broadcast it, since each repetition would compute it again."""
        readers = self._builder.readers[y]
        if y in self._stored or len(readers) != 1:
            return False
        (reader,) = readers
        if reader in self._fuser.taken or not is_elementwise(reader):
            return False
        return _squeezed_rank(y) == _squeezed_rank(reader.output)

    def _finish_segment(self) -> None:
        if self._waiting:
            uses = Counter(x for node in self._waiting for x in node.inputs)
            made = (y for node in self._waiting for y in node.outputs)
            outputs = [y for y in made if self._graph.use_counts.get(y, 0) > uses[y] or y in self._overflowing]
            add_segment(self._builder, Graph.around(self._waiting, outputs))
        for x in self._unchecked:
            allowed = self._checks[x]
            add_range_check(self._builder, x, (allowed.low, allowed.high))
        for x in self._overflowing:
            if x not in self._checks or not self._checks[x].is_ordinary:
                add_range_check(self._builder, x, (ORDINARY.low, ORDINARY.high))
        self._waiting = []
        self._unchecked = []
        self._overflowing = []


def _may_overflow(node: Node) -> bool:
    stays_in_range = isinstance(node.op, ops.Clamp | ops.Pool)
    return node.output.dtype is ElementType.FLOAT16 and not stays_in_range


def _squeezed_rank(x: Tensor) -> int:
    return sum(size != 1 for size in x.shape)
