"""Packs a layer's weights for an algorithm of our own kernels."""

import math
from collections.abc import Iterator

import numpy as np

from inferd.graph import Array, Tensor
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.fusion import FusedLayer
from inferd_xnnpack.lowering.weights import centered_values
from inferd_xnnpack.runtime.library import allocate, readable
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.weights_cache import WeightsCache

#: These are the finite interpolation points of `csrc/winograd.h`, for each size of tile.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def matrix_count(algorithm: Algorithm) -> int:
    axes = 1 if algorithm is Algorithm.WINOGRAD_LINE else 2
    return int((algorithm.tile + 2) ** axes) if algorithm.tile else 1


def packed_for(algorithm: Algorithm, layer: FusedLayer, cache: WeightsCache) -> Array:
    """Returns the packed weights as bytes. Winograd's matrices follow each other, and all have one size."""
    weights = layer.weights
    width = native().vector_lanes() if algorithm is Algorithm.DEPTHWISE else native().panel_columns()
    is_unscaled = layer.is_quantized or algorithm.element_bytes < 4

    def pack() -> Array:
        if algorithm is Algorithm.IM2COL_INT8:
            return _byte_panels(weights, width)
        values = centered_values(weights).reshape(weights.fixed_shape) if is_unscaled else weights.real_value()
        dtype = np.int16 if algorithm.element_bytes == 2 else np.float32
        return _panels(values.astype(dtype, copy=False), width, algorithm)

    return cache.packed((algorithm, width, is_unscaled, weights), pack)


def signed_zero_points(weights: Tensor) -> Array:
    """The zero point of each output channel, as if the weights were stored signed."""
    assert weights.quantization
    zero_points = weights.quantization.zero_point.astype(np.int32).reshape(-1) - 128 - weights.dtype.limits[0]
    return np.broadcast_to(zero_points, len(weights.value))


def _byte_panels(weights: Tensor, width: int) -> Array:
    centered = centered_values(weights)
    zero_points = signed_zero_points(weights)
    terms = _in_panels(np.stack([centered.sum(1, np.int32), zero_points], 1), width, 1).view(np.int8)
    values = _in_panels((centered + zero_points[:, None].astype(np.int16)).astype(np.int8), width, 4)
    return readable(np.concatenate([terms, values], 1))


def _panels(weights: Array, width: int, algorithm: Algorithm) -> Array:
    """Packs floats, or 16-bit integers in pairs."""
    per_word = 4 // algorithm.element_bytes
    if not algorithm.tile:
        return _in_panels(weights, width, per_word)
    if algorithm is Algorithm.WINOGRAD_LINE:
        return readable(np.stack([_in_panels(matrix, width, per_word) for matrix in _transformed_line(weights)]))
    panels = -(-len(weights) // width)
    words = -(-weights.shape[-1] // per_word)
    packed = allocate((matrix_count(algorithm), panels, words, width, per_word), weights.dtype)
    for target, matrix in zip(packed, _transformed(weights, algorithm.tile), strict=True):
        target[...] = _in_panels(matrix, width, per_word)
    return packed


def _in_panels(weights: Array, width: int, per_word: int) -> Array:
    """Arranges the weights as [columns / width, depth / per_word, width, per_word], padded with zeros."""
    rows = weights.reshape(len(weights), -1)
    rows = np.pad(rows, [(0, -len(rows) % width), (0, -rows.shape[1] % per_word)])
    return readable(rows.reshape(len(rows) // width, width, -1, per_word).swapaxes(1, 2).copy())


def _transform(tile: int) -> Array:
    """Winograd's matrix G, which maps three taps to the positions of a tile."""
    points = _POINTS[tile]
    finite = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
    return np.array([*finite, [0, 0, 1]])


def _transformed_line(weights: Array) -> Array:
    """One matrix of [output channels, groups of three taps, input channels] for each position of a tile."""
    taps = np.pad(weights[:, 0], [(0, 0), (0, -weights.shape[2] % 3), (0, 0)])
    groups = taps.reshape(len(taps), -1, 3, taps.shape[-1])
    with np.errstate(all="ignore"):
        return np.asarray(np.einsum("pt,ogti->pogi", _transform(4), groups), weights.dtype)


def _transformed(weights: Array, tile: int) -> Iterator[Array]:
    """One matrix of [output channels, input channels] for each position of a tile, a column at a time."""
    transform = _transform(tile)
    taps = np.moveaxis(weights, 0, 2).astype(np.float64)
    if weights.dtype.kind == "i":
        transform *= 2  # G has halves, and this keeps the weights whole.
    with np.errstate(all="ignore"):
        for across in transform:
            column = np.einsum("x,yxoi->yoi", across, taps)
            yield from (np.einsum("y,yoi->oi", down, column).astype(weights.dtype) for down in transform)
