"""Chooses each layer's method by measuring, and keeps the choice with the packed weights."""

import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from inferd.driver import Host, PackedWeights
from inferd.graph import Array, Graph, Tensor
from inferd_xnnpack.arena import Arena
from inferd_xnnpack.fusion import FusedLayer, Fuser, is_layer
from inferd_xnnpack.helped_layer import HelpedLayer
from inferd_xnnpack.library import allocate
from inferd_xnnpack.methods import Method, enlarges_weights, is_promising, possible_methods
from inferd_xnnpack.packing import WeightsCache
from inferd_xnnpack.program import Program
from inferd_xnnpack.segment import Segment
from inferd_xnnpack.stage import Resources
from inferd_xnnpack.threads import thread_pool

#: A graph with fewer multiply-adds in its layers is answered in less time than HTTP takes.
_LEAST_WORK = 2_000_000
_ROUNDS = 7
#: Larger weights must pay for themselves: a method's time counts so much more for each doubling of their size.
_COST_OF_DOUBLING = 1.04
_SMALL_WEIGHT_BYTES = 2**17
#: Between two runs of a layer, the rest of the model pushes its weights out of the caches. So much stands in for that.
_LEAST_SWEEP, _MOST_SWEEP = 2**21, 2**26


def methods_to_try(layer: FusedLayer, may_enlarge: bool) -> list[Method]:
    allowed = (method for method in possible_methods(layer) if may_enlarge or not enlarges_weights(layer, method))
    return [method for method in allowed if is_promising(layer, method)]


def is_worth_tuning(graph: Graph, may_enlarge: bool) -> bool:
    fuser = Fuser(graph)
    heads = [node for node in graph.nodes if is_layer(node) and methods_to_try(fuser.layer_at(node), may_enlarge)]
    return sum(node.multiply_adds if node.output.is_fixed else math.inf for node in heads) >= _LEAST_WORK


class Chooser:
    """For one graph. A choice holds for every size of input, so that a layer's weights are packed only once."""

    def __init__(self, graph: Graph, host: Host, resources: Resources, may_enlarge: bool) -> None:
        self._graph, self._stored, self._resources, self._may_enlarge = (
            graph,
            host.packed_weights,
            resources,
            may_enlarge,
        )
        self._is_tuning = host.is_tuning
        self._measured: dict[Hashable, Method] = {}

    def __call__(self, layer: FusedLayer) -> Method:
        key = self._stored.key(
            "method", layer.op, layer.input.encoding, layer.head.output.encoding, *layer.head.inputs[1:]
        )
        if (recorded := self._stored.get(key)) is not None:
            method = Method(recorded.tobytes().decode())
            return method if method in possible_methods(layer) else Method.DIRECT
        if not self._is_tuning:
            return Method.DIRECT
        method = self.fastest(layer)
        self._stored.offer(key, np.frombuffer(method.encode(), np.uint8))
        return method

    def fastest(self, layer: FusedLayer) -> Method:
        if not (methods := methods_to_try(layer, self._may_enlarge)):
            return Method.DIRECT
        tensors = tuple((x.dtype, x.shape) for node in layer.nodes for x in node.tensors)
        if (kind := (layer.op, tensors, *methods)) not in self._measured:
            self._measured[kind] = self._measure(layer, [Method.DIRECT, *methods])
        return self._measured[kind]

    def _measure(self, layer: FusedLayer, methods: list[Method]) -> Method:
        """On one thread and by its own clock, since the daemon may be serving meanwhile."""
        trials = {method: _Trial(layer, method, self._stored, self._resources) for method in methods}
        inputs = [*map(_invented, layer.graph.inputs)]
        seconds = dict.fromkeys(methods, math.inf)
        for turn in range(_ROUNDS):
            for method, trial in trials.items():
                if turn < 3 or seconds[method] < 1.5 * min(seconds.values()):
                    self._sweep[::64].max()
                    seconds[method] = min(seconds[method], trial.seconds(inputs))
        return min(methods, key=lambda method: seconds[method] * trials[method].cost_of_weights)

    @cached_property
    def _sweep(self) -> Array:
        size = 2 * sum(x.value.nbytes for x in self._graph.use_counts if x.is_constant)
        return np.ones(min(max(size, _LEAST_SWEEP), _MOST_SWEEP), np.uint8)


class _Unkept(PackedWeights):
    """For the weights of a method that may lose."""

    def __init__(self, keys: PackedWeights) -> None:
        super().__init__()
        self.key, self.size = keys.key, 0  # type: ignore[method-assign]

    def offer(self, key: str, packed: Array) -> None:
        self.size += packed.nbytes


class _Trial:
    def __init__(self, layer: FusedLayer, method: Method, stored: PackedWeights, resources: Resources) -> None:
        alone = replace(resources, weights=WeightsCache(unkept := _Unkept(stored)), pool=thread_pool(1))
        stage = Segment(layer.graph, alone) if method is Method.DIRECT else HelpedLayer(layer, method, alone)
        self._program = Program(layer.graph, [stage], Arena(), alone.pool, Host())
        self.cost_of_weights: float = _COST_OF_DOUBLING ** math.log2(max(unkept.size, _SMALL_WEIGHT_BYTES))

    def seconds(self, inputs: Iterable[Array]) -> float:
        fresh = [np.add(x, 0, out=x) for x in inputs]  # as if the layer before had just written them
        start = time.thread_time()
        self._program.run(fresh)
        return time.thread_time() - start


def _invented(x: Tensor) -> Array:
    (array := allocate(x.fixed_shape, x.dtype.numpy)).fill(1)
    return array
