"""A layer's weights, arranged for a method of the C helper."""

import math
from collections.abc import Iterator

import numpy as np

from inferd.graph import Array, Tensor
from inferd_xnnpack.glue import glue
from inferd_xnnpack.library import allocate, readable
from inferd_xnnpack.methods import Method
from inferd_xnnpack.packing import WeightsCache

#: By tile. With infinity, these are the points of `csrc/winograd.c`.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def matrix_count(method: Method) -> int:
    return (method.tile + 2) ** 2 if method.tile else 1


def packed_for(method: Method, weights: Tensor, cache: WeightsCache) -> Array:
    """Bytes. Several matrices follow each other, all of one size."""
    lanes, panel = glue().vector_lanes(), glue().panel_columns()
    if method is Method.DEPTHWISE:
        return cache.packed((method, lanes, weights), lambda: _in_panels(_real(weights), lanes, 1))
    if method is Method.IM2COL_INT16:
        return cache.packed((method, panel, weights), lambda: _in_panels(_steps(weights), panel, 2))
    if method is Method.IM2COL_INT8:
        return cache.packed((method, panel, weights), lambda: _byte_panels(weights, panel))
    return cache.packed((method, panel, weights), lambda: _float_panels(_real(weights), panel, method))


def _real(weights: Tensor) -> Array:
    return weights.real_value().astype(np.float32, copy=False)


def _steps(weights: Tensor) -> Array:
    assert weights.quantization
    rows = weights.value.reshape(len(weights.value), -1).astype(np.int16)
    return rows - weights.quantization.zero_point.astype(np.int16).reshape(-1, 1)


def signed_zero_points(weights: Tensor) -> Array:
    """For each column, as if the weights were stored signed."""
    assert weights.quantization
    zero_points = weights.quantization.zero_point.astype(np.int32).reshape(-1) - 128 - weights.dtype.limits[0]
    return np.broadcast_to(zero_points, len(weights.value))


def _byte_panels(weights: Tensor, width: int) -> Array:
    steps, zero_points = _steps(weights), signed_zero_points(weights)
    terms = _in_panels(np.stack([steps.sum(1, np.int32), zero_points], 1), width, 1).view(np.int8)
    values = _in_panels((steps + zero_points[:, None].astype(np.int16)).astype(np.int8), width, 4)
    return readable(np.concatenate([terms, values], 1))


def _float_panels(weights: Array, width: int, method: Method) -> Array:
    if not method.tile:
        return _in_panels(weights, width, 1)
    packed = allocate((matrix_count(method), -(-len(weights) // width), weights.shape[-1], width, 1), weights.dtype)
    for target, matrix in zip(packed, _transformed(weights, method.tile), strict=True):
        target[...] = _in_panels(matrix, width, 1)
    return packed


def _in_panels(weights: Array, width: int, run: int) -> Array:
    """As [columns / width, depth / run, width, run], filled up with zeros."""
    rows = weights.reshape(len(weights), -1)
    rows = np.pad(rows, [(0, -len(rows) % width), (0, -rows.shape[1] % run)])
    return readable(rows.reshape(len(rows) // width, width, -1, run).swapaxes(1, 2).copy())


def _transformed(weights: Array, tile: int) -> Iterator[Array]:
    """One matrix of [output channels, input channels] for each position of a tile, a column at a time."""
    points = _POINTS[tile]
    finite = [np.array([1, p, p * p]) / math.prod(p - other for other in points if other != p) for p in points]
    transform, taps = np.array([*finite, [0, 0, 1]]), np.moveaxis(weights, 0, 2).astype(np.float64)
    with np.errstate(all="ignore"):
        for across in transform:
            column = np.einsum("x,yxoi->yoi", across, taps)
            yield from (np.einsum("y,yoi->oi", down, column).astype(np.float32) for down in transform)
