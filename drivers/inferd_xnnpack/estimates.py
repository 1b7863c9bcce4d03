"""Chooses each layer's algorithm, and which chains to fuse, by a cost model. A version first serves with these choices.

A cost counts *slots*, of which a multiply-add of one vector takes one. The constants were fitted to layers of common
networks on AVX-512. Those for NEON follow from counting instructions.
"""

import math
import platform
from collections.abc import Sequence
from typing import NamedTuple

from inferd.graph import Node, Tensor
from inferd_xnnpack.kernels.algorithms import (
    Algorithm,
    allows_xnnpack,
    enlarges_weights,
    is_promising,
    possible_algorithms,
)
from inferd_xnnpack.kernels.fused_layer import DepthwiseChain, FusedLayer
from inferd_xnnpack.runtime.native import native, native_for

#: Until a graph is tuned, its weights grow by at most so much, so that they crowd out no model that is still to load.
MAX_GROWTH_BYTES = 16 * 2**20
#: A free height or width counts as this, and a free batch as 1.
_TYPICAL_SIDE = 64
#: A vector of weights takes so long to come from memory, by its size in bytes. Narrower ones belong to smaller cores.
_FETCH_SLOTS = {16: 12, 32: 17, 64: 24}
#: This is for one that a near cache holds.
_REREAD_SLOTS = 2
#: Storing a vector of activations and loading it again takes so long, if a core's cache holds its tensor or not.
_NEAR_SLOTS = 3
_FAR_SLOTS = 16
_CACHE_BYTES = 2**19
#: Winograd's transforms take so long for a vector at each position of a tile.
_INPUT_TRANSFORM_SLOTS = 18
_OUTPUT_TRANSFORM_SLOTS = 9
#: A strided tile has so many positions that a block of them leaves the cache. Each byte then takes this much longer.
_SPILL_SLOTS = 1 / 8
#: At the end of a stage its threads wait for each other.
_BARRIER_SLOTS = 8000


class _Choice(NamedTuple):
    algorithm: Algorithm
    slots: float
    added_bytes: int


def estimated_algorithms(layers: Sequence[FusedLayer], max_growth: int) -> dict[Node, Algorithm]:
    """Gives an algorithm for each layer's head. Larger weights go first to where a byte saves the most."""
    options = {layer.head: _options(layer) for layer in layers}
    chosen = {head: _cheapest([each for each in own if not each.added_bytes]) for head, own in options.items()}
    upgrades = [(head, each) for head, own in options.items() for each in own if each.added_bytes]
    upgrades.sort(key=lambda pair: (pair[1].slots - chosen[pair[0]].slots) / pair[1].added_bytes)
    for head, upgrade in upgrades:
        growth = upgrade.added_bytes - chosen[head].added_bytes
        if upgrade.slots < chosen[head].slots and growth <= max_growth:
            max_growth -= growth
            chosen[head] = upgrade
    return {head: choice.algorithm for head, choice in chosen.items()}


def plain_algorithm(layer: FusedLayer) -> Algorithm:
    """An algorithm whose choice does not depend on the size of the input, and that keeps the weights as they are."""
    own = (each for each in possible_algorithms(layer) if not enlarges_weights(layer, each))
    return next(own, Algorithm.DIRECT)


def is_worth_fusing(chain: DepthwiseChain, separate: Sequence[Algorithm]) -> bool:
    """`separate` has the algorithm that each of its layers would otherwise get."""
    fused = 0.0
    for layer in chain.layers:
        lines = math.prod(_typical_shape(layer.output)[:2])
        fused += _slots(layer, plain_algorithm(layer)) + lines * _weight_vectors(layer) * _REREAD_SLOTS
    apart = sum(map(_slots, chain.layers, separate))
    for layer in chain.layers if chain.pool else chain.layers[:-1]:
        count = math.prod(_typical_shape(layer.output))
        is_near = count * layer.real_type.size <= _CACHE_BYTES
        apart += count / _lanes(layer) * (_NEAR_SLOTS if is_near else _FAR_SLOTS) + _BARRIER_SLOTS
    return fused < apart


def _options(layer: FusedLayer) -> list[_Choice]:
    own = [each for each in possible_algorithms(layer) if is_promising(layer, each)]
    if layer.weights.quantization and platform.machine() == "aarch64":
        # NEON multiplies 16-bit pairs and floats no faster than XNNPACK does bytes.
        own = [each for each in own if each is Algorithm.GEMM_INT8 or layer.byte_function]
    if allows_xnnpack(layer):
        own.append(Algorithm.DIRECT)
    return [_Choice(each, _slots(layer, each), _added_bytes(layer, each)) for each in own]


def _cheapest(choices: Sequence[_Choice]) -> _Choice:
    return min(choices, key=lambda choice: choice.slots)


def _slots(layer: FusedLayer, algorithm: Algorithm) -> float:
    *outer, height, width, _ = 1, 1, *_typical_shape(layer.output)
    rows = math.prod(outer) * height * width
    vectors = math.ceil(layer.channels / _lanes(layer))
    words = _packed_depth(layer, algorithm) / _per_word(layer, algorithm)
    vector_bytes = _lanes(layer) * layer.real_type.size
    fetching = words * vectors * _FETCH_SLOTS[vector_bytes]
    others = 0.0
    if tile := algorithm.tile:
        tile_height = 1 if algorithm is Algorithm.WINOGRAD_LINE else tile
        rows = math.prod(outer) * math.ceil(height / tile_height) * math.ceil(width / tile) * algorithm.products
        words /= algorithm.weight_matrices
        input_vectors = math.ceil(words / _lanes(layer))
        others = rows * (input_vectors * _INPUT_TRANSFORM_SLOTS + vectors * _OUTPUT_TRANSFORM_SLOTS)
        if algorithm is Algorithm.WINOGRAD_STRIDED:  # Its weights come in bursts, which nothing hides.
            others += fetching + rows * (input_vectors + vectors) * vector_bytes * _SPILL_SLOTS
    products = rows * words * vectors * _slots_per_word(layer, algorithm, vectors)
    if algorithm is Algorithm.DIRECT:  # XNNPACK waits for its weights, and makes a pass for each further node.
        return products + fetching + (len(layer.nodes) - 1) * rows * vectors * _FAR_SLOTS
    return math.hypot(products, fetching) + others


def _slots_per_word(layer: FusedLayer, algorithm: Algorithm, vectors: int) -> float:
    if algorithm is Algorithm.DIRECT:
        return 1.2 * _slots_per_word(layer, _like_xnnpack(layer), vectors)
    if algorithm.integer_bytes == 2 and not native().multiplies_bytes():  # The sums need an addition of their own.
        return 4 if platform.machine() == "aarch64" else 1.5
    # A panel of one vector is paced by its loads.
    return 1.8 if vectors == 1 and not layer.is_depthwise else 1


def _like_xnnpack(layer: FusedLayer) -> Algorithm:
    """The algorithm of ours that multiplies as XNNPACK's kernel for the layer does."""
    if not layer.is_quantized or layer.is_depthwise:
        return Algorithm.GEMM
    if native().multiplies_bytes():
        return Algorithm.GEMM_INT8
    return Algorithm.GEMM if platform.machine() == "aarch64" else Algorithm.GEMM_INT16


def _per_word(layer: FusedLayer, algorithm: Algorithm) -> int:
    size = (_like_xnnpack(layer) if algorithm is Algorithm.DIRECT else algorithm).integer_bytes
    return 4 // size if size else 1


def _packed_depth(layer: FusedLayer, algorithm: Algorithm) -> int:
    """The number of weights of one output channel, in all matrices."""
    _, *kernel, channels = layer.weights.fixed_shape
    if algorithm is Algorithm.WINOGRAD_LINE:
        return algorithm.weight_matrices * math.ceil(kernel[1] / 3) * channels
    return (algorithm.weight_matrices if algorithm.tile else math.prod(kernel)) * channels


def _added_bytes(layer: FusedLayer, algorithm: Algorithm) -> int:
    if not enlarges_weights(layer, algorithm):
        return 0
    packed = layer.channels * _packed_depth(layer, algorithm) * (algorithm.integer_bytes or layer.real_type.size)
    stored = layer.weights.dtype.size if layer.weights.quantization else layer.real_type.size
    return packed - math.prod(layer.weights.fixed_shape) * stored


def _weight_vectors(layer: FusedLayer) -> float:
    return math.prod(layer.weights.fixed_shape) / _lanes(layer)


def _lanes(layer: FusedLayer) -> int:
    return int(native_for(layer.real_type).vector_lanes())


def _typical_shape(x: Tensor) -> list[int]:
    return [size or (_TYPICAL_SIDE if axis else 1) for axis, size in enumerate(x.shape)]
