"""Packs a layer's weights for an algorithm of our own kernels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from inferd.graph import Array, Tensor
from inferd_xnnpack.kernels.algorithms import Algorithm
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.lowering.weights import centered_values
from inferd_xnnpack.runtime.library import allocate
from inferd_xnnpack.runtime.native import native_for
from inferd_xnnpack.runtime.weights_cache import WeightsCache

#: These are the finite interpolation points of `csrc/winograd.h`, for each size of tile.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def packed_for(algorithm: Algorithm, layer: FusedLayer, cache: WeightsCache) -> Array:
    """Returns the packed weights as bytes. Winograd's matrices follow each other, and all have one size."""
    weights = layer.weights
    panels = _panels_of(layer, algorithm)
    is_unscaled = layer.is_quantized or bool(algorithm.integer_bytes)
    dtype = np.dtype(np.int16) if algorithm.integer_bytes else layer.real_type.numpy

    def pack() -> Array:
        if algorithm is Algorithm.GEMM_INT8:
            return _byte_panels(weights, panels)
        values = centered_values(weights).reshape(weights.fixed_shape) if is_unscaled else weights.real_value()
        with np.errstate(all="ignore"):  # A weight that no half holds makes each run overflow.
            return _word_panels(values, dtype, panels, algorithm)

    return cache.packed((algorithm, dtype.name, is_unscaled, weights, panels[0].stop, panels[-1].stop), pack)


def _panels_of(layer: FusedLayer, algorithm: Algorithm) -> list[slice]:
    """The columns of each panel. The last one is padded to whole vectors."""
    kernels = native_for(layer.real_type)
    columns = layer.channels
    if algorithm is Algorithm.DEPTHWISE:
        starts = [*range(0, columns + kernels.vector_lanes(), kernels.vector_lanes())]
    else:
        starts = [kernels.panel_start(columns, panel) for panel in range(-(-columns // kernels.panel_columns()) + 1)]
    return [*itertools.starmap(slice, itertools.pairwise(starts))]


def signed_zero_points(weights: Tensor) -> Array:
    """The zero point of each output channel, as if the weights were stored signed."""
    assert weights.quantization
    zero_points = weights.quantization.zero_point.astype(np.int32).reshape(-1) - 128 - weights.dtype.limits[0]
    return np.broadcast_to(zero_points, len(weights.value))


def _byte_panels(weights: Tensor, panels: Sequence[slice]) -> Array:
    centered = centered_values(weights)
    zero_points = signed_zero_points(weights)
    terms = np.stack([centered.sum(1, np.int32), zero_points], 1)
    values = (centered + zero_points[:, None].astype(np.int16)).astype(np.int8).reshape(weights.fixed_shape)
    return _in_panels(np.concatenate([terms, _words(values)], 1), panels)


def _word_panels(weights: Array, dtype: np.dtype[Any], panels: Sequence[slice], algorithm: Algorithm) -> Array:
    """Packs reals, or 16-bit integers in pairs."""
    if not algorithm.tile:
        return _in_panels(_words(weights.astype(dtype, copy=False)), panels)
    is_line = algorithm is Algorithm.WINOGRAD_LINE
    matrices = _transformed_line(weights) if is_line else _transformed(weights, algorithm)
    packed = (_in_panels(_words(matrix.astype(dtype, copy=False)), panels) for matrix in matrices)
    first = next(packed)
    whole = allocate((algorithm.weight_matrices, first.size), first.dtype)
    for target, matrix in zip(whole, itertools.chain([first], packed), strict=True):
        target[...] = matrix
    return whole


def _words(weights: Array) -> Array:
    """Gives [columns, words]. Integers are put four bytes to a word, and each row of a kernel begins a new one."""
    if weights.dtype.kind == "f":
        return weights.reshape(len(weights), -1)
    runs = weights.reshape(*weights.shape[: 2 if weights.ndim == 4 else 1], -1)
    padding = [(0, 0)] * (runs.ndim - 1) + [(0, -runs.shape[-1] % (4 // weights.itemsize))]
    return np.ascontiguousarray(np.pad(runs, padding)).reshape(len(weights), -1).view(np.int32)


def _in_panels(words: Array, panels: Sequence[slice]) -> Array:
    """Arranges [columns, words] as one [words, columns] for each panel."""
    depth = words.shape[1]
    packed = allocate((panels[-1].stop * depth,), words.dtype)
    for panel in panels:
        columns = words[panel]
        packed[panel.start * depth : panel.stop * depth].reshape(depth, -1)[:, : len(columns)] = columns.T
    return packed


def _transform(tile: int) -> Array:
    """Winograd's matrix G, which maps three taps to the positions of a tile."""
    points = _POINTS[tile]
    finite = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
    return np.array([*finite, [0, 0, 1]])


def _strided_transform() -> Array:
    """The outer taps take the place of the last two of three, and the middle tap stays as it is."""
    return np.array([*([first, 0, last] for _, first, last in _transform(4)[1:]), [0, 1, 0]])


def _transformed_line(weights: Array) -> Array:
    """One matrix of [output channels, groups of three taps, input channels] for each position of a tile."""
    taps = np.pad(weights[:, 0], [(0, 0), (0, -weights.shape[2] % 3), (0, 0)])
    groups = taps.reshape(len(taps), -1, 3, taps.shape[-1])
    return np.asarray(np.einsum("pt,ogti->pogi", _transform(4), groups))


def _transformed(weights: Array, algorithm: Algorithm) -> Iterator[Array]:
    """One matrix of [output channels, input channels] for each position of a tile, a column at a time."""
    transform = _strided_transform() if algorithm is Algorithm.WINOGRAD_STRIDED else _transform(algorithm.tile)
    taps = np.moveaxis(weights, 0, 2).astype(np.float64)
    if weights.dtype.kind == "i":
        transform *= 2  # G has halves, and this keeps the weights whole.
    for across in transform:
        column = np.einsum("x,yxoi->yoi", across, taps)
        yield from (np.einsum("y,yoi->oi", down, column) for down in transform)
