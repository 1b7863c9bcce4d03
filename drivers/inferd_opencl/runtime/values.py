"""Tensors on the device, as views of memory that is not allocated yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from inferd.graph import Array, Tensor

Shape = tuple[int, ...]


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def is_wide_integer(tensor: Tensor) -> bool:
    """Whether the device holds the tensor as int32. It holds all others as real numbers."""
    return tensor.real_type.is_integer and tensor.dtype.size > 1


@dataclass(eq=False)
class VirtualBuffer:
    """Memory that launches write, and that gets a buffer on the device later. Only lowering changes its size."""

    size: int


class Constant(NamedTuple):
    """Read-only memory, which all graphs on a device share."""

    #: Equal content has an equal key. The content is made only if the device lacks it.
    key: str
    make: Callable[[], Array]


@dataclass(frozen=True)
class Value:
    """A tensor on the device, as a view of some memory. The offset and the strides count elements.

    Kernels ask for one of three layouts, each stricter than the last: `is_in_slices`, `is_in_rows` and `is_dense`.
    """

    memory: VirtualBuffer | Constant
    shape: Shape
    strides: Shape
    offset: int = 0
    #: Whether zeros follow each row, up to the end of the slice in which it ends.
    is_padded: bool = True
    is_integer: bool = False

    @classmethod
    def dense(cls, memory: VirtualBuffer | Constant, shape: Shape, is_integer: bool = False) -> Value:
        return cls(memory, shape, _dense_strides(shape), is_integer=is_integer)

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def slices(self) -> int:
        return divide_up(self.width, 4)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def work(self) -> tuple[int, int]:
        """The global size that has one work item for each slice."""
        return self.slices, self.rows

    @property
    def is_in_slices(self) -> bool:
        """Whether each row is whole slices of four neighbouring channels, padded with zeros."""
        starts = (self.offset, *(stride for _, stride in self._row_axes))
        has_neighbours = self.width == 1 or self.strides[-1] == 1
        is_whole = self.is_padded or self.width % 4 == 0
        return 0 in self.shape or (has_neighbours and is_whole and not any(start % 4 for start in starts))

    @property
    def is_in_rows(self) -> bool:
        """Whether it is in slices, and one pitch leads from each row to the next."""
        return 0 in self.shape or (self.is_in_slices and len(self._row_axes) <= 1)

    @property
    def is_dense(self) -> bool:
        """Whether its rows follow each other from the start of the memory."""
        return 0 in self.shape or (self.is_in_rows and self.offset == 0 and self.pitch == self.slices)

    @property
    def pitch(self) -> int:
        """The slices from one row to the next."""
        return self._row_axes[-1][1] // 4 if self._row_axes else self.slices

    @property
    def as_rows(self) -> tuple[VirtualBuffer | Constant, tuple[int, int]]:
        """The arguments that `SOURCE_ROWS` and `TARGET_ROWS` in common.cl declare."""
        assert self.is_in_rows
        return self.memory, (self.offset // 4, self.pitch)

    @property
    def _row_axes(self) -> list[tuple[int, int]]:
        return merged_axes(self.shape[:-1], self.strides[:-1])

    def lies_at(self, other: Value) -> bool:
        """Whether both are the same elements of the same memory, in the same order."""
        has_same_axes = merged_axes(self.shape, self.strides) == merged_axes(other.shape, other.strides)
        return self.memory is other.memory and self.offset == other.offset and has_same_axes

    def sliced(self, axis: int, indices: range) -> Value:
        shape = (*self.shape[:axis], len(indices), *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], self.strides[axis] * indices.step if len(indices) > 1 else 0)
        keeps_ends = axis < len(shape) - 1 or (bool(indices) and indices[-1] == self.width - 1)
        return replace(
            self,
            shape=shape,
            strides=(*strides, *self.strides[axis + 1 :]),
            offset=self.offset + (indices.start * self.strides[axis] if indices else 0),
            is_padded=self.is_padded and keeps_ends,
        )

    def transposed(self, permutation: Sequence[int]) -> Value:
        shape, strides = (tuple(sizes[axis] for axis in permutation) for sizes in (self.shape, self.strides))
        keeps_ends = not shape or permutation[-1] == len(shape) - 1 or shape[-1] == self.width == 1
        return replace(self, shape=shape, strides=strides, is_padded=self.is_padded and keeps_ends)

    def broadcast(self, shape: Shape) -> Value:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: Shape) -> Value | None:
        """Returns None if no strides give the elements that shape."""
        if 0 in shape:
            return Value.dense(self.memory, shape, self.is_integer)
        axes = merged_axes(self.shape, self.strides)
        strides = []
        remaining = stride = 1
        for size in reversed(shape):
            if remaining == 1 and axes:
                remaining, stride = axes.pop()
            if remaining % size:
                return None
            strides.append(stride)
            remaining //= size
            stride *= size
        keeps_ends = (shape[-1] if shape else 1) == self.width
        return replace(self, shape=shape, strides=tuple(strides[::-1]), is_padded=self.is_padded and keeps_ends)


def merged_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Returns the size and the stride of the fewest axes that walk the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        else:
            axes.append((size, stride))
    return axes


def _dense_strides(shape: Shape) -> Shape:
    sizes = (*shape[:-1], *(4 * divide_up(width, 4) for width in shape[-1:]))
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))
