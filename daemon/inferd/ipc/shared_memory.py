"""Tensors between two processes, in memory that has no name and so cannot outlive them."""

import math
import mmap
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from inferd.graph import Array, ElementType
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.ipc.messages import Slot
from inferd.pacing import Pace, in_slices

_ALIGNMENT = 64
#: The tensors begin after a header, which holds the mark of `outside_model`.
_HEADER_BYTES = _ALIGNMENT
_MARK = struct.Struct("d?")
_GRANULE = 2**20
#: After a larger request, the memory past this goes back to the system with the next small one.
_KEPT_BYTES = 16 * _GRANULE


class TensorBuffer:
    """Memory that one process writes and the other reads, in turns. It grows as needed."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("inferd-tensors") if descriptor is None else descriptor
        if descriptor is None:
            os.ftruncate(self.descriptor, _GRANULE)
        self._mapping = mmap.mmap(self.descriptor, 0)
        self._used = 0

    def close(self) -> None:
        """The mapping goes with the last array that views it."""
        os.close(self.descriptor)
        del self._mapping

    @contextmanager
    def outside_model(self) -> Iterator[None]:
        """Marks the time in which the worker does a task's own work, such as decoding a picture, and runs no model.

        The mark outlasts a worker that dies or hangs, so the front can tell whether the model is to blame.
        """
        _MARK.pack_into(self._mapping, 0, time.monotonic(), True)
        try:
            yield
        finally:
            _MARK.pack_into(self._mapping, 0, time.monotonic(), False)

    @property
    def is_outside_model(self) -> bool:
        return bool(_MARK.unpack_from(self._mapping)[1])

    @property
    def marked_at(self) -> float:
        """The moment at which `is_outside_model` last changed."""
        return float(_MARK.unpack_from(self._mapping)[0])

    def write(self, arrays: Sequence[Array]) -> list[Slot]:
        slots = self._make_room([(ElementType.of(array.dtype), array.shape) for array in arrays])
        for target, array in zip(self.read(slots), arrays, strict=True):
            target[...] = array
        return slots

    async def gather(self, tensors: Sequence[ChunkedTensor]) -> list[Slot]:
        """Does what `write` does, in slices that leave the event loop free."""
        slots = self._make_room([(tensor.dtype, tensor.shape) for tensor in tensors])
        pace = Pace()
        for slot, tensor in zip(slots, tensors, strict=True):
            offset = slot.offset
            for buffer in in_slices(tensor.buffers):
                end = offset + len(buffer)
                self._mapping[offset:end] = buffer
                offset = end
                await pace.keep()
        return slots

    def read(self, slots: Sequence[Slot]) -> list[Array]:
        """Gives views, which the next write changes."""
        if slots and slots[-1].offset + math.prod(slots[-1].shape) * slots[-1].dtype.size > len(self._mapping):
            self._mapping = mmap.mmap(self.descriptor, 0)
        return [np.ndarray(slot.shape, slot.dtype.numpy, self._mapping, slot.offset) for slot in slots]

    def _make_room(self, tensors: Sequence[tuple[ElementType, tuple[int, ...]]]) -> list[Slot]:
        slots = []
        end = _HEADER_BYTES
        for dtype, shape in tensors:
            slots.append(Slot(dtype, shape, end))
            end += math.prod(shape) * dtype.size
            end += -end % _ALIGNMENT
        if end > len(self._mapping):
            os.ftruncate(self.descriptor, end + -end % _GRANULE)
            self._mapping = mmap.mmap(self.descriptor, 0)
        elif end <= _KEPT_BYTES < self._used:
            self._mapping.madvise(mmap.MADV_REMOVE, _KEPT_BYTES)
        self._used = end
        return slots
