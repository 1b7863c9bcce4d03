"""Kernels that combine elements along axes."""

import math

import numpy as np

from inferd.graph import Array, ops
from inferd.graph.ops import Reduction
from inferd_reference.kernel import COMBINERS, kernel


@kernel(ops.Reduce)
def reduce(op: ops.Reduce, x: Array) -> Array:
    if op.function in (Reduction.MAX, Reduction.MIN):
        lowest, highest = _extremes(x)
        find, initial = (np.max, lowest) if op.function is Reduction.MAX else (np.min, highest)
        return np.asarray(find(x, op.axes, keepdims=op.keep_dims, initial=initial))
    # NumPy sums pairwise only along the last axis; in float32, long sums along another would drift.
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    if op.function is Reduction.PRODUCT:
        return np.asarray(x.prod(op.axes, wide, keepdims=op.keep_dims))
    total = np.asarray(x.sum(op.axes, wide, keepdims=op.keep_dims))
    return total / math.prod(x.shape[axis] for axis in op.axes) if op.function is Reduction.MEAN else total


def _extremes(x: Array) -> tuple[float, float]:
    if x.dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


@kernel(ops.ArgReduce)
def arg_reduce(op: ops.ArgReduce, x: Array) -> Array:
    find = np.argmax if op.function is Reduction.MAX else np.argmin
    return np.asarray(find(x, op.axis, keepdims=op.keep_dims))


@kernel(ops.Cumulative)
def cumulative(op: ops.Cumulative, x: Array) -> Array:
    return COMBINERS[op.function].accumulate(x, op.axis, np.float64 if x.dtype.kind == "f" else x.dtype)
