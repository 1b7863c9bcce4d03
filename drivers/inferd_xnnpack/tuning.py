"""Chooses each layer's method, and which chains to join, by measuring. The choices stay with the packed weights."""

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
from inferd_xnnpack.kernels.algorithms import Method, enlarges_weights, fixed_method, is_promising, possible_methods
from inferd_xnnpack.kernels.fusion import Chain, FusedLayer, Fuser, is_layer
from inferd_xnnpack.kernels.layer import add_chain, add_layer
from inferd_xnnpack.kernels.linear import uses_linear_kernel
from inferd_xnnpack.lowering.segment import add_segment
from inferd_xnnpack.lowering.weights import LARGEST_STEP
from inferd_xnnpack.runtime.arena import Arena
from inferd_xnnpack.runtime.builder import Assembly, Resources
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.program import Program
from inferd_xnnpack.runtime.threads import thread_pool
from inferd_xnnpack.runtime.weights_cache import WeightsCache

#: A graph with fewer multiply-adds in its layers is answered in less time than HTTP takes.
_MIN_WORK = 2_000_000
_ROUNDS = 7
#: Larger weights must pay for themselves: a method's time counts so much more for each doubling of their size.
_COST_OF_DOUBLING = 1.04
_SMALL_WEIGHT_BYTES = 2**17
#: Between two runs of a layer, the rest of the model pushes its weights out of the caches. So much stands in for that.
_MIN_SWEEP, _MAX_SWEEP = 2**21, 2**26
_JOINED = "joined"
_APART = "apart"

_Way = TypeVar("_Way", bound=str)
_AddStage = Callable[[Assembly], None]


def methods_to_try(layer: FusedLayer, may_enlarge: bool) -> list[Method]:
    if fixed_method(layer) or uses_linear_kernel(layer):
        return []
    allowed = (method for method in possible_methods(layer) if may_enlarge or not enlarges_weights(layer, method))
    return [method for method in allowed if is_promising(layer, method)]


def is_worth_tuning(graph: Graph, may_enlarge: bool) -> bool:
    fuser = Fuser(graph, SymbolicShapes())
    heads = [node for node in graph.nodes if is_layer(node) and methods_to_try(fuser.layer_at(node), may_enlarge)]
    return sum(node.multiply_adds if node.output.is_fixed else math.inf for node in heads) >= _MIN_WORK


class Chooser:
    """For one graph. A choice holds for every size of input, so that a layer's weights are packed only once."""

    def __init__(self, graph: Graph, host: Host, resources: Resources, may_enlarge: bool) -> None:
        self._graph = graph
        self._resources = resources
        self._may_enlarge = may_enlarge
        self._stored = host.packed_weights
        # A measurement needs sizes. What it decides then serves every size.
        self._is_tuning = host.is_tuning and all(x.is_fixed for x in graph.inputs)
        self._is_bit_exact = host.is_bit_exact
        self._measured: dict[Hashable, Method] = {}

    def method(self, layer: FusedLayer) -> Method:
        if method := fixed_method(layer):
            return method
        method = Method(self._decided(self._key("method", layer), lambda: self._fastest(layer)) or Method.DIRECT)
        return method if method in possible_methods(layer) else Method.DIRECT

    def joins(self, chain: Chain) -> bool:
        return self._decided(self._key("chain", *chain.layers), lambda: self._joined_or_apart(chain)) == _JOINED

    def _key(self, what: str, *layers: FusedLayer) -> str:
        facts = ((x.op, x.input.encoding, x.head.output.encoding, *x.head.inputs[1:]) for x in layers)
        return self._stored.key(what, *itertools.chain(*facts))

    def _decided(self, key: str, decide: Callable[[], str]) -> str | None:
        """None until the model is tuned."""
        if (recorded := self._stored.get(key)) is not None:
            return recorded.tobytes().decode()
        if not self._is_tuning:
            return None
        self._stored.offer(key, np.frombuffer((decision := decide()).encode(), np.uint8))
        return decision

    def _fastest(self, layer: FusedLayer) -> Method:
        # Each method sums floats in an order of its own, which changes their last bits.
        if self._is_bit_exact and not layer.is_quantized:
            return Method.DIRECT
        if not (methods := methods_to_try(layer, self._may_enlarge)):
            return Method.DIRECT
        tensors = tuple((x.dtype, x.shape) for node in layer.nodes for x in node.tensors)
        if (kind := (layer.op, tensors, *methods)) not in self._measured:
            ways = {method: [partial(_add_stage, layer, method)] for method in (Method.DIRECT, *methods)}
            self._measured[kind] = self._measure(layer.graph, ways)
        fastest = self._measured[kind]
        return fastest if not layer.is_quantized or self._matches_xnnpack(layer, fastest) else Method.DIRECT

    def _matches_xnnpack(self, layer: FusedLayer, method: Method) -> bool:
        """A quantised layer's methods are built to match. This catches a processor where XNNPACK rounds otherwise."""
        if method is Method.DIRECT:
            return True
        inputs = [_noise(x, seed) for seed, x in enumerate(layer.graph.inputs)]
        ours, theirs = (
            _Trial(layer.graph, [partial(_add_stage, layer, each)], self._stored, self._resources).result(inputs)
            for each in (method, Method.DIRECT)
        )
        return np.array_equal(ours, theirs)

    def _joined_or_apart(self, chain: Chain) -> str:
        if self._is_bit_exact:
            return _APART
        apart = [partial(_add_stage, layer, self._fastest(layer)) for layer in chain.layers]
        return self._measure(chain.graph, {_APART: apart, _JOINED: [partial(add_chain, chain=chain)]})

    def _measure(self, graph: Graph, ways: Mapping[_Way, Sequence[_AddStage]]) -> _Way:
        """On one thread and by its own clock, since the daemon may be serving meanwhile."""
        trials = {way: _Trial(graph, stages, self._stored, self._resources) for way, stages in ways.items()}
        inputs = [*map(_invented, graph.inputs)]
        seconds = dict.fromkeys(ways, math.inf)
        for turn in range(_ROUNDS):
            for way, trial in trials.items():
                if turn < 3 or seconds[way] < 1.5 * min(seconds.values()):
                    self._sweep[::64].max()
                    seconds[way] = min(seconds[way], trial.seconds(inputs))
        return min(ways, key=lambda way: seconds[way] * trials[way].cost_of_weights)

    @cached_property
    def _sweep(self) -> Array:
        size = 2 * sum(x.value.nbytes for x in self._graph.use_counts if x.is_constant)
        return np.ones(min(max(size, _MIN_SWEEP), _MAX_SWEEP), np.uint8)


class _Unkept(PackedWeights):
    """For the weights of a method that may lose."""

    def __init__(self, keys: PackedWeights) -> None:
        super().__init__()
        self.key, self.size = keys.key, 0  # type: ignore[method-assign]

    def offer(self, key: str, packed: Array) -> None:
        self.size += packed.nbytes


class _Trial:
    """One way to compute a graph, on one thread and with packed weights of its own."""

    def __init__(self, graph: Graph, stages: Sequence[_AddStage], stored: PackedWeights, resources: Resources) -> None:
        alone = replace(resources, weights=WeightsCache(unkept := _Unkept(stored)), pool=thread_pool(1))
        assembly = Assembly(graph, alone)
        for add in stages:
            add(assembly)
        self._program = Program(assembly, Arena(), Host())
        self.cost_of_weights: float = _COST_OF_DOUBLING ** math.log2(max(unkept.size, _SMALL_WEIGHT_BYTES))

    def result(self, inputs: Sequence[Array]) -> Array:
        (output,) = self._program.run(inputs)
        return output

    def seconds(self, inputs: Iterable[Array]) -> float:
        fresh = [np.add(x, 0, out=x) for x in inputs]  # as if the layer before had just written them
        start = time.thread_time()
        self._program.run(fresh)
        return time.thread_time() - start


def _add_stage(layer: FusedLayer, method: Method, assembly: Assembly) -> None:
    if method is Method.DIRECT:
        add_segment(assembly, layer.graph)
    else:
        add_layer(assembly, layer, method)


def _invented(x: Tensor) -> Array:
    (array := allocate(x.fixed_shape, x.dtype.numpy)).fill(1)
    return array


def _noise(x: Tensor, seed: int) -> Array:
    """Steps around the zero point. Each row has a spread of its own, so that some neither vanish nor saturate."""
    assert x.quantization
    random = np.random.default_rng(seed)
    steps = random.standard_normal(x.fixed_shape, np.float32)
    rows = steps.reshape(-1, x.fixed_shape[-1])
    rows *= np.geomspace(1, LARGEST_STEP, len(rows), dtype=np.float32)[:, None]
    rows += x.quantization.zero_point
    return np.asarray(steps.clip(*x.dtype.limits).astype(x.dtype.numpy))
