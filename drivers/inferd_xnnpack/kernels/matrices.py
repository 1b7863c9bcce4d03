"""A layer's weights, arranged for a method of our own kernels."""

import math
from collections.abc import Iterator

import numpy as np

from inferd.graph import Array, Tensor
from inferd_xnnpack.kernels.algorithms import Method
from inferd_xnnpack.kernels.fusion import FusedLayer
from inferd_xnnpack.lowering.weights import steps_of
from inferd_xnnpack.runtime.library import allocate, readable
from inferd_xnnpack.runtime.native import native
from inferd_xnnpack.runtime.weights_cache import WeightsCache

#: By tile. With infinity, these are the points of `csrc/winograd.h`.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def matrix_count(method: Method) -> int:
    axes = 1 if method is Method.WINOGRAD_LINE else 2
    return int((method.tile + 2) ** axes) if method.tile else 1


def packed_for(method: Method, layer: FusedLayer, cache: WeightsCache) -> Array:
    """Bytes. Several matrices follow each other, all of one size."""
    weights = layer.weights
    width = native().vector_lanes() if method is Method.DEPTHWISE else native().panel_columns()
    in_steps = layer.is_quantized or method.element_bytes < 4

    def pack() -> Array:
        if method is Method.IM2COL_INT8:
            return _byte_panels(weights, width)
        values = steps_of(weights).reshape(weights.fixed_shape) if in_steps else weights.real_value()
        return _panels(values.astype(np.int16 if method.element_bytes == 2 else np.float32, copy=False), width, method)

    return cache.packed((method, width, in_steps, weights), pack)


def signed_zero_points(weights: Tensor) -> Array:
    """For each column, as if the weights were stored signed."""
    assert weights.quantization
    zero_points = weights.quantization.zero_point.astype(np.int32).reshape(-1) - 128 - weights.dtype.limits[0]
    return np.broadcast_to(zero_points, len(weights.value))


def _byte_panels(weights: Tensor, width: int) -> Array:
    steps = steps_of(weights)
    zero_points = signed_zero_points(weights)
    terms = _in_panels(np.stack([steps.sum(1, np.int32), zero_points], 1), width, 1).view(np.int8)
    values = _in_panels((steps + zero_points[:, None].astype(np.int16)).astype(np.int8), width, 4)
    return readable(np.concatenate([terms, values], 1))


def _panels(weights: Array, width: int, method: Method) -> Array:
    """Of floats, or of 16-bit integers in pairs."""
    run = 4 // method.element_bytes
    if not method.tile:
        return _in_panels(weights, width, run)
    if method is Method.WINOGRAD_LINE:
        return readable(np.stack([_in_panels(matrix, width, run) for matrix in _transformed_line(weights)]))
    panels = -(-len(weights) // width)
    runs = -(-weights.shape[-1] // run)
    packed = allocate((matrix_count(method), panels, runs, width, run), weights.dtype)
    for target, matrix in zip(packed, _transformed(weights, method.tile), strict=True):
        target[...] = _in_panels(matrix, width, run)
    return packed


def _in_panels(weights: Array, width: int, run: int) -> Array:
    """As [columns / width, depth / run, width, run], filled up with zeros."""
    rows = weights.reshape(len(weights), -1)
    rows = np.pad(rows, [(0, -len(rows) % width), (0, -rows.shape[1] % run)])
    return readable(rows.reshape(len(rows) // width, width, -1, run).swapaxes(1, 2).copy())


def _transform(tile: int) -> Array:
    """From three taps to the positions of a tile."""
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
        transform *= 2  # it has halves, and this keeps the weights whole
    with np.errstate(all="ignore"):
        for across in transform:
            column = np.einsum("x,yxoi->yoi", across, taps)
            yield from (np.einsum("y,yoi->oi", down, column).astype(weights.dtype) for down in transform)
