"""Where a tensor lies: a buffer, an offset and strides, all of which may depend on a request's sizes."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from inferd.graph import Array, SymInt, sizes

Sizes = tuple[SymInt, ...]


class Region(enum.IntEnum):
    """The memory that a buffer lies in, as `region` in `interface.h` defines it."""

    ARENA = 0
    PORTS = 1
    NO_REGION = 2


@dataclass(eq=False)
class Buffer:
    """Memory for `count` elements, which gets its address at run time. Only the builder changes its region."""

    count: SymInt
    element_bytes: int
    region: Region = Region.ARENA
    #: A constant lies in no region, but in this array.
    constant: Array | None = None


@dataclass(frozen=True)
class View:
    """A tensor's elements in a buffer. The offset and the strides count elements."""

    buffer: Buffer
    shape: Sizes
    strides: Sizes
    offset: SymInt = 0

    @property
    def is_dense(self) -> bool:
        """Whether the view is row-major with no gaps, whatever the sizes."""
        wanted = dense_strides(self.shape)
        return all(size == 1 or own == dense for size, own, dense in zip(self.shape, self.strides, wanted, strict=True))

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def pixel_stride(self) -> SymInt | None:
        """The distance between pixels, if each has its last axis dense, and all are evenly spaced."""
        channels = self.shape[-1]
        if self.is_dense:
            return channels
        pixels = self.reshaped((sizes.product(self.shape[:-1]), channels)) if self.has_dense_rows else None
        stride = pixels.strides[0] if pixels else None
        return stride if isinstance(stride, int) and isinstance(channels, int) and stride >= channels else None

    def transposed(self, permutation: Sequence[int]) -> "View":
        shape, strides = (tuple(each[axis] for axis in permutation) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, first: SymInt, length: SymInt, step: int = 1) -> "View":
        stride = self.strides[axis]
        shape = _replaced(self.shape, axis, length)
        strides = _replaced(self.strides, axis, stride * step)
        return View(self.buffer, shape, strides, self.offset + first * stride)

    def at(self, axis: int, index: SymInt) -> "View":
        """Takes one index along an axis, and drops that axis."""
        offset = self.offset + index * self.strides[axis]
        return View(self.buffer, _replaced(self.shape, axis), _replaced(self.strides, axis), offset)

    def split(self, axis: int, outer: SymInt, inner: SymInt) -> "View":
        stride = self.strides[axis]
        shape = _replaced(self.shape, axis, outer, inner)
        strides = _replaced(self.strides, axis, stride * inner, stride)
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Sequence[SymInt]) -> "View":
        """A free size may turn out to be 1, and is then repeated too."""
        missing = len(shape) - len(self.shape)
        strides = (
            stride if own == wanted else sizes.select(sizes.equal(own, 1), 0, stride)
            for own, wanted, stride in zip(self.shape, shape[missing:], self.strides, strict=True)
        )
        return replace(self, shape=tuple(shape), strides=(*[0] * missing, *strides))

    def reshaped(self, shape: Sizes) -> "View | None":
        """Returns None unless it can be shown that no element has to move."""
        strides = dense_strides(shape) if self.is_dense else _regrouped(self, shape)
        return None if strides is None else replace(self, shape=shape, strides=strides)


def dense_strides(shape: Sequence[SymInt]) -> Sizes:
    strides: list[SymInt] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def _replaced(values: Sizes, axis: int, *new: SymInt) -> Sizes:
    return (*values[:axis], *new, *values[axis + 1 :])


class _Run(NamedTuple):
    """Elements that lie one stride apart."""

    size: SymInt
    stride: SymInt


def _regrouped(view: View, shape: Sizes) -> Sizes | None:
    """From the last axis on, each run of evenly spaced elements must be a whole number of the new axes."""
    runs: list[_Run] = []
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if runs and stride == runs[-1].size * runs[-1].stride:
            runs[-1] = _Run(runs[-1].size * size, runs[-1].stride)
        elif size != 1:
            runs.append(_Run(size, stride))
    strides: list[SymInt] = []
    taken: SymInt = 1
    for size in reversed(shape):
        if size != 1 and not runs:
            return None
        strides.append(runs[0].stride * taken if runs else 0)
        taken *= size
        if runs and taken == runs[0].size:
            del runs[0]
            taken = 1
    return None if runs else tuple(reversed(strides))
