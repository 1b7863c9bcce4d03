"""Chooses each layer's algorithm, and which chains to fuse, by measuring. The choices stay with the packed weights."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from inferd.driver import Host, PackedWeights
from inferd.graph import Array, Graph, SymbolicShapes, Tensor
from inferd_xnnpack.kernels.algorithms import (
    Algorithm,
    enlarges_weights,
    fixed_algorithm,
    is_promising,
    possible_algorithms,
)
from inferd_xnnpack.kernels.fusion import DepthwiseChain, FusedLayer, Fuser, is_layer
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
        self._may_enlarge = may_enlarge
        self._stored = host.packed_weights
        # A measurement needs sizes. What it decides then serves every size.
        self._is_tuning = host.is_tuning and all(x.is_fixed for x in graph.inputs)
        self._is_bit_exact = host.is_bit_exact
        self._measured: dict[Hashable, Algorithm] = {}

    def algorithm(self, layer: FusedLayer) -> Algorithm:
        if algorithm := fixed_algorithm(layer):
            return algorithm
        decision = self._decided(self._key("algorithm", layer), lambda: self._fastest(layer))
        algorithm = Algorithm(decision or Algorithm.DIRECT)
        return algorithm if algorithm in possible_algorithms(layer) else Algorithm.DIRECT

    def fuses(self, chain: DepthwiseChain) -> bool:
        return self._decided(self._key("chain", *chain.layers), lambda: self._fused_or_separate(chain)) == _FUSED

    def _key(self, what: str, *layers: FusedLayer) -> str:
        facts = ((x.op, x.input.encoding, x.head.output.encoding, *x.head.inputs[1:]) for x in layers)
        return self._stored.key(what, *itertools.chain(*facts))

    def _decided(self, key: str, decide: Callable[[], str]) -> str | None:
        """Returns the recorded decision. If there is none, it makes one while tuning, and otherwise returns None."""
        if (recorded := self._stored.get(key)) is not None:
            return recorded.tobytes().decode()
        if not self._is_tuning:
            return None
        decision = decide()
        self._stored.offer(key, np.frombuffer(decision.encode(), np.uint8))
        return decision

    def _fastest(self, layer: FusedLayer) -> Algorithm:
        # Each algorithm sums floats in an order of its own, which changes their last bits.
        if self._is_bit_exact and not layer.is_quantized:
            return Algorithm.DIRECT
        algorithms = algorithms_to_try(layer, self._may_enlarge)
        if not algorithms:
            return Algorithm.DIRECT
        tensors = tuple((x.dtype, x.shape) for node in layer.nodes for x in node.tensors)
        signature = (layer.op, tensors, *algorithms)
        if signature not in self._measured:
            candidates = {
                algorithm: [partial(_add_stage, layer, algorithm)] for algorithm in (Algorithm.DIRECT, *algorithms)
            }
            self._measured[signature] = self._measure(layer.graph, candidates)
        fastest = self._measured[signature]
        return fastest if not layer.is_quantized or self._matches_xnnpack(layer, fastest) else Algorithm.DIRECT

    def _matches_xnnpack(self, layer: FusedLayer, algorithm: Algorithm) -> bool:
        """Our quantised algorithms are built to match. This catches a processor where XNNPACK rounds otherwise."""
        if algorithm is Algorithm.DIRECT:
            return True
        inputs = [_noise(x, seed) for seed, x in enumerate(layer.graph.inputs)]
        ours, theirs = (
            _Trial(layer.graph, [partial(_add_stage, layer, each)], self._stored, self._resources).result(inputs)
            for each in (algorithm, Algorithm.DIRECT)
        )
        return np.array_equal(ours, theirs)

    def _fused_or_separate(self, chain: DepthwiseChain) -> str:
        if self._is_bit_exact:
            return _SEPARATE
        separate = [partial(_add_stage, layer, self._fastest(layer)) for layer in chain.layers]
        return self._measure(chain.graph, {_SEPARATE: separate, _FUSED: [partial(add_chain, chain=chain)]})

    def _measure(self, graph: Graph, candidates: Mapping[_Candidate, Sequence[_AddStage]]) -> _Candidate:
        """Returns the best. Each runs on one thread, by that thread's clock, since the daemon may be serving."""
        trials = {name: _Trial(graph, stages, self._stored, self._resources) for name, stages in candidates.items()}
        inputs = [*map(_ones, graph.inputs)]
        seconds = dict.fromkeys(candidates, math.inf)
        for round_number in range(_ROUNDS):
            for name, trial in trials.items():
                if round_number < _MIN_ROUNDS or seconds[name] < _HOPELESS_SLOWDOWN * min(seconds.values()):
                    self._eviction_block[::_CACHE_LINE_BYTES].max()
                    seconds[name] = min(seconds[name], trial.seconds(inputs))
        return min(candidates, key=lambda name: seconds[name] * trials[name].cost_of_weights)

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
        self._program.run(fresh)
        return time.thread_time() - start


def _add_stage(layer: FusedLayer, algorithm: Algorithm, builder: ProgramBuilder) -> None:
    if algorithm is Algorithm.DIRECT:
        add_segment(builder, layer.graph)
    else:
        add_layer(builder, layer, algorithm)


def _ones(x: Tensor) -> Array:
    array = allocate(x.fixed_shape, x.dtype.numpy)
    array.fill(1)
    return array


def _noise(x: Tensor, seed: int) -> Array:
    """Random values around the zero point. Each row has its own spread, so that some neither vanish nor saturate."""
    assert x.quantization
    random = np.random.default_rng(seed)
    values = random.standard_normal(x.fixed_shape, np.float32)
    rows = values.reshape(-1, x.fixed_shape[-1])
    rows *= np.geomspace(1, MAX_CENTERED, len(rows), dtype=np.float32)[:, None]
    rows += x.quantization.zero_point
    return np.asarray(values.clip(*x.dtype.limits).astype(x.dtype.numpy))
