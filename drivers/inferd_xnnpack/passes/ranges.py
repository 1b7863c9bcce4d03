"""Interval arithmetic: what a node's result can hold, given what its operands can.

A number is *ordinary* if it is no larger than `MAX_ORDINARY`, and any other counts as infinite. Sums and products of
ordinary numbers are taken to be ordinary. So an overflow that builds up over several operations goes unseen.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from inferd.graph import ElementType, Tensor, ops

#: This is about 1e15. Millions of products of two such numbers still sum to a finite float32.
MAX_ORDINARY = 2.0**50
#: Kernels flush a smaller float32 to zero.
_MIN_NORMAL = 2.0**-126


class Range(NamedTuple):
    """The values that a tensor can hold."""

    low: float
    high: float
    has_nan: bool = False

    @property
    def is_ordinary(self) -> bool:
        return ORDINARY.includes(self)

    def includes(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high and (self.has_nan or not other.has_nan)

    def intersection(self, other: "Range") -> "Range":
        return Range(max(self.low, other.low), min(self.high, other.high), self.has_nan and other.has_nan)

    def clamped(self, bounds: ops.Bounds) -> "Range":
        low, high = bounds
        return Range(min(max(self.low, low), high), min(max(self.high, low), high), self.has_nan)


ORDINARY = Range(-MAX_ORDINARY, MAX_ORDINARY)
NOT_NAN = Range(-math.inf, math.inf)
ANYTHING = Range(-math.inf, math.inf, has_nan=True)

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
#: The result is one of the operand's elements, perhaps rounded.
_SELECTIONS = {"convert", "clamp", "max_pool", "reduce_max", "reduce_min"}
_ROUNDINGS = {"round", "floor", "ceil"}
#: These can make a NaN or an infinity of ordinary numbers.
_UNBOUNDED = {"log", "expm1", "power", "cumulative_product"}
_BOUNDED = {"sigmoid": Range(0, 1), "softmax": Range(0, 1), "tanh": Range(-1, 1)}


def range_of_constant(x: Tensor) -> Range:
    if not x.value.size:
        return ORDINARY
    if x.value.size == 1:  # Most constants are scalars, and reductions are slow to start.
        low = high = x.value.item()
    else:
        low = float(x.value.min())
        high = float(x.value.max())
    return ANYTHING if math.isnan(low) else Range(low, high)


@lru_cache(1024)  # A model asks the same for each of its blocks.
def range_of_result(op: ops.Operation, operands: tuple[Range, ...], dtype: ElementType) -> Range:
    """The range of a float result before its activation.

    An operation that is not named here makes ordinary numbers of ordinary numbers.
    """
    label = op.label
    x = operands[0]
    if isinstance(op, ops.Pad):
        return _hull([x, ANYTHING if math.isnan(op.value) else Range(op.value, op.value)])
    if isinstance(op, ops.Concat):
        return _hull(operands)
    if isinstance(op, ops.Where):
        return _hull(operands[1:])
    if isinstance(op, ops.ScatterNd):
        return _hull(operands[::2])
    if isinstance(op, ops.UpdateCache):
        return _hull([*operands[:2], Range(0, 0)])
    if isinstance(op, ops.Bitcast) or label in _UNBOUNDED:
        return ANYTHING
    if isinstance(op, ops.LayerNorm | ops.RmsNorm) and op.epsilon < _MIN_NORMAL:
        return ANYTHING  # A row of zeros is divided by zero.
    if any(operand.has_nan for operand in operands):
        return ANYTHING
    if isinstance(op, ops.Clamp):
        x = x.clamped(op.bounds)
    if op.moves_data or label in _SELECTIONS:
        return _as_stored(x, dtype)
    if label in ("maximum", "minimum"):
        pick = max if label == "maximum" else min
        return Range(pick(each.low for each in operands), pick(each.high for each in operands))
    if label in _BOUNDED:
        return _BOUNDED[label]
    if label == "exp":
        largest = min(MAX_ORDINARY, float(np.finfo(dtype.numpy).max))
        return Range(0, largest if x.high < math.log(largest) else math.inf)
    if not all(operand.is_ordinary for operand in operands):
        return ANYTHING
    result = _of_ordinary(label, operands)
    return result if result is ANYTHING else _as_stored(result.clamped((-MAX_ORDINARY, MAX_ORDINARY)), dtype)


def _of_ordinary(label: str, operands: Sequence[Range]) -> Range:
    x = operands[0]
    last = operands[-1]
    if label == "divide" and last.low <= 0 <= last.high:
        return ANYTHING
    if label in _ARITHMETIC:
        corners = [_ARITHMETIC[label](left, right) for left in (x.low, x.high) for right in (last.low, last.high)]
        return Range(min(corners), max(corners))
    if label == "sqrt":
        return Range(math.sqrt(x.low), math.sqrt(x.high)) if x.low >= 0 else ANYTHING
    if label == "rsqrt":
        return Range(0, x.low**-0.5) if x.low > 0 else ANYTHING
    if label == "negate":
        return Range(-x.high, -x.low)
    if label in _ROUNDINGS:
        return Range(math.floor(x.low), math.ceil(x.high))
    if label in ("abs", "square") or (label in ("reduce_sum", "reduce_mean") and x.low >= 0):
        return Range(0, MAX_ORDINARY)
    return ORDINARY


def _hull(ranges: Sequence[Range]) -> Range:
    lows, highs, nans = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), any(nans))


def _as_stored(exact: Range, dtype: ElementType) -> Range:
    """Widens a range to allow for rounding, and for subnormal numbers that are flushed to zero."""
    if not exact.is_ordinary:
        return exact
    limits = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    error = float(limits.eps)
    tiny = float(limits.tiny)
    low = 0 if 0 < exact.low < tiny else exact.low - error * abs(exact.low)
    high = 0 if -tiny < exact.high < 0 else exact.high + error * abs(exact.high)
    return Range(max(low, -MAX_ORDINARY), min(high, MAX_ORDINARY))
