"""Chooses each layer's algorithm, and which chains to fuse, by estimate or by measuring.

The choices stay with the packed weights.
"""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from inferd.driver import DeclinedError, Host, PackedWeights
from inferd.graph import Array, Graph, Node, SymbolicShapes, Tensor
from inferd_xnnpack.estimates import MAX_GROWTH_BYTES, estimated_algorithms, is_worth_fusing, plain_algorithm
from inferd_xnnpack.kernels.algorithms import (
    Algorithm,
    allows_xnnpack,
    enlarges_weights,
    fixed_algorithm,
    is_promising,
    possible_algorithms,
)
from inferd_xnnpack.kernels.fused_layer import DepthwiseChain, FusedLayer
from inferd_xnnpack.kernels.fusion import Fuser, is_layer
from inferd_xnnpack.kernels.layer import add_chain, add_layer
from inferd_xnnpack.kernels.linear import uses_linear_kernel
from inferd_xnnpack.lowering.segment import add_segment
from inferd_xnnpack.lowering.weights import MAX_CENTERED
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import ProgramBuilder, Resources
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.threads import thread_pool
from inferd_xnnpack.runtime.weights_cache import WeightsCache

#: A graph with fewer multiply-adds in its layers is answered in less time than HTTP takes.
_MIN_WORK = 2_000_000
_ROUNDS = 7
#: After so many rounds, a candidate that is slower than the best by this factor is no longer measured.
_MIN_ROUNDS = 3
_HOPELESS_SLOWDOWN = 1.5
#: A layer alone does not run quite as it does in its model, so a candidate must beat the estimate by this factor.
_BENEFIT_OF_DOUBT = 0.9
#: Larger weights must pay for themselves: a candidate's time is multiplied by this for each doubling of their size.
_COST_OF_DOUBLING = 1.04
_SMALL_WEIGHT_BYTES = 2**17
#: Between two runs of a layer, the rest of the model evicts its weights. Reading a block stands in for that.
_MIN_EVICTION_BYTES = 2**21
_MAX_EVICTION_BYTES = 2**26
_CACHE_LINE_BYTES = 64
_FUSED = "fused"
_SEPARATE = "separate"

_Candidate = TypeVar("_Candidate", bound=str)
_AddStage = Callable[[ProgramBuilder], None]


def algorithms_to_try(layer: FusedLayer, may_enlarge: bool) -> list[Algorithm]:
    if fixed_algorithm(layer) or uses_linear_kernel(layer):
        return []
    allowed = (
        algorithm for algorithm in possible_algorithms(layer) if may_enlarge or not enlarges_weights(layer, algorithm)
    )
    return [algorithm for algorithm in allowed if is_promising(layer, algorithm)]


def is_worth_tuning(graph: Graph, may_enlarge: bool) -> bool:
    fuser = Fuser(graph, SymbolicShapes())
    heads = [node for node in graph.nodes if is_layer(node) and algorithms_to_try(fuser.layer_at(node), may_enlarge)]
    return sum(node.multiply_adds if node.output.is_fixed else math.inf for node in heads) >= _MIN_WORK


class AlgorithmSelector:
    """Chooses the algorithms of one graph, while one thread prepares it.

    A choice holds for every size of input, so that a layer's weights are packed only once.
    """

    def __init__(self, graph: Graph, host: Host, resources: Resources, may_enlarge: bool) -> None:
        self._graph = graph
        self._resources = resources
        self._may_enlarge = may_enlarge and not host.is_memory_short
        self._stored = host.packed_weights
        # A measurement needs sizes. What it decides then serves every size.
        self._is_tuning = host.is_tuning and all(x.is_fixed for x in graph.inputs)
        self._is_bit_exact = host.is_bit_exact
        self._measured: dict[Hashable, Algorithm] = {}

    def algorithm(self, layer: FusedLayer) -> Algorithm:
        if algorithm := fixed_algorithm(layer):
            return algorithm
        algorithm = Algorithm(self._decided(self._key("algorithm", layer), partial(self._choose, layer)))
        return algorithm if algorithm in possible_algorithms(layer) else Algorithm.DIRECT

    def fuses(self, chain: DepthwiseChain) -> bool:
        key = self._key("pooled" if chain.pool else "chain", *chain.layers)
        return self._decided(key, partial(self._fused_or_separate, chain)) == _FUSED

    def _key(self, what: str, *layers: FusedLayer) -> str:
        facts = ((x.op, x.input.encoding, x.head.output.encoding, *x.head.inputs[1:]) for x in layers)
        return self._stored.key(what, *itertools.chain(*facts))

    def _decided(self, key: str, decide: Callable[[], str]) -> str:
        """Returns the recorded decision, or else makes and records one."""
        if (recorded := self._stored.get(key)) is not None:
            return recorded.tobytes().decode()
        decision = decide()
        self._stored.offer(key, np.frombuffer(decision.encode(), np.uint8))
        return decision

    @cached_property
    def _estimates(self) -> dict[Node, Algorithm]:
        fuser = Fuser(self._graph, SymbolicShapes(self._graph), self._resources.in_half)
        layers = [fuser.layer_at(node) for node in self._graph.nodes if fuser.is_layer(node)]
        open_to_choice = [layer for layer in layers if not uses_linear_kernel(layer)]
        return estimated_algorithms(open_to_choice, MAX_GROWTH_BYTES if self._may_enlarge else 0)

    def _choose(self, layer: FusedLayer) -> Algorithm:
        # Each algorithm sums floats in an order of its own, which changes their last bits.
        if self._is_bit_exact and not layer.is_quantized:
            return plain_algorithm(layer)
        estimate = self._estimates[layer.head]
        algorithms = algorithms_to_try(layer, self._may_enlarge) if self._is_tuning else []
        if not algorithms:
            return estimate
        tensors = tuple((x.dtype, x.shape) for node in layer.nodes for x in node.tensors)
        signature = (*(node.op for node in layer.nodes), tensors, estimate, *algorithms)
        if signature not in self._measured:
            theirs = [Algorithm.DIRECT] if allows_xnnpack(layer) else []
            candidates = {each: [partial(_add_stage, layer, each)] for each in (*theirs, *algorithms)}
            self._measured[signature] = self._measure(layer.graph, candidates, estimate)
        fastest = self._measured[signature]
        # Our integer algorithms all give the same bits, and those should be XNNPACK's.
        changes_sides = (fastest is Algorithm.DIRECT) != (estimate is Algorithm.DIRECT)
        own = estimate if fastest is Algorithm.DIRECT else fastest
        return estimate if layer.is_quantized and changes_sides and not self._matches_xnnpack(layer, own) else fastest

    def _matches_xnnpack(self, layer: FusedLayer, algorithm: Algorithm) -> bool:
        """Our quantised algorithms are built to match. This catches a processor where XNNPACK rounds otherwise."""
        inputs = [_noise(x, seed) for seed, x in enumerate(layer.graph.inputs)]
        ours, theirs = (
            _Trial(layer.graph, [partial(_add_stage, layer, each)], self._stored, self._resources).result(inputs)
            for each in (algorithm, Algorithm.DIRECT)
        )
        return np.array_equal(ours, theirs)

    def _fused_or_separate(self, chain: DepthwiseChain) -> str:
        if self._is_bit_exact:
            return _SEPARATE
        algorithms = [*map(self._choose, chain.layers)]
        estimate = _FUSED if is_worth_fusing(chain, algorithms) else _SEPARATE
        if not self._is_tuning:
            return estimate
        separate = [partial(_add_stage, *pair) for pair in zip(chain.layers, algorithms, strict=True)]
        if chain.pool:
            separate.append(partial(add_segment, graph=Graph.around([chain.pool], chain.pool.outputs)))
        return self._measure(chain.graph, {_SEPARATE: separate, _FUSED: [partial(add_chain, chain=chain)]}, estimate)

    def _measure(self, graph: Graph, candidates: Mapping[_Candidate, Sequence[_AddStage]], estimate: str) -> _Candidate:
        """Returns the best. Each runs on one thread, by that thread's clock, since the daemon may be serving."""
        trials = {name: _Trial(graph, stages, self._stored, self._resources) for name, stages in candidates.items()}
        inputs = [allocate(x.fixed_shape, x.dtype.numpy) for x in graph.inputs]
        seconds = dict.fromkeys(candidates, math.inf)
        for round_number in range(_ROUNDS):
            for name, trial in trials.items():
                if round_number < _MIN_ROUNDS or seconds[name] < _HOPELESS_SLOWDOWN * min(seconds.values()):
                    self._eviction_block[::_CACHE_LINE_BYTES].max()
                    seconds[name] = min(seconds[name], trial.seconds(inputs))
        costs = {name: seconds[name] * trials[name].cost_of_weights for name in candidates}
        return min(candidates, key=lambda name: costs[name] * (_BENEFIT_OF_DOUBT if name == estimate else 1))

    @cached_property
    def _eviction_block(self) -> Array:
        size = 2 * sum(x.value.nbytes for x in self._graph.use_counts if x.is_constant)
        return np.ones(min(max(size, _MIN_EVICTION_BYTES), _MAX_EVICTION_BYTES), np.uint8)


class _DiscardedWeights(PackedWeights):
    """Counts the packed weights of a candidate that may lose, and stores none of them."""

    def __init__(self, keys: PackedWeights) -> None:
        super().__init__()
        self.key = keys.key  # type: ignore[method-assign]
        self.size = 0

    def offer(self, key: str, packed: Array) -> None:
        self.size += packed.nbytes


class _Trial:
    """One way to compute a graph, on one thread and with packed weights of its own."""

    def __init__(self, graph: Graph, stages: Sequence[_AddStage], stored: PackedWeights, resources: Resources) -> None:
        discarded = _DiscardedWeights(stored)
        builder = ProgramBuilder(graph, replace(resources, weights=WeightsCache(discarded), pool=thread_pool(1)))
        for add in stages:
            add(builder)
        self._program = Program(builder, Arena(), Host())
        self.cost_of_weights: float = _COST_OF_DOUBLING ** math.log2(max(discarded.size, _SMALL_WEIGHT_BYTES))

    def result(self, inputs: Sequence[Array]) -> Array:
        (output,) = self._program.run(inputs)
        return output

    def seconds(self, inputs: Iterable[Array]) -> float:
        # The inputs are written again, as if the layer before had just made them.
        fresh = [np.add(x, 0, out=x) for x in inputs]
        start = time.thread_time()
        with suppress(DeclinedError):  # Weights that no half holds overflow on any input.
            self._program.run(fresh)
        return time.thread_time() - start


def _add_stage(layer: FusedLayer, algorithm: Algorithm, builder: ProgramBuilder) -> None:
    if algorithm is Algorithm.DIRECT:
        add_segment(builder, layer.graph)
    else:
        add_layer(builder, layer, algorithm)


def _noise(x: Tensor, seed: int) -> Array:
    """Random values around the zero point. Each row has its own spread, so that some neither vanish nor saturate."""
    assert x.quantization
    random = np.random.default_rng(seed)
    values = random.standard_normal(x.fixed_shape, np.float32)
    rows = values.reshape(-1, x.fixed_shape[-1])
    rows *= np.geomspace(1, MAX_CENTERED, len(rows), dtype=np.float32)[:, None]
    rows += x.quantization.zero_point
    return np.asarray(values.clip(*x.dtype.limits).astype(x.dtype.numpy))
