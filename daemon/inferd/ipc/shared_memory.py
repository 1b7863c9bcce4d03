"""Tensors between two processes, in memory that has no name and so cannot outlive them."""

import math
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from inferd.allowance import reserve_memory
from inferd.graph import Array, ElementType
from inferd.high_water import HighWater
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.ipc.messages import Slot
from inferd.pacing import Pace, in_slices

_ALIGNMENT = 64
#: The tensors begin after a header, which is the `ControlBlock` in the buffer of a worker's inputs.
_HEADER_BYTES = _ALIGNMENT
_GRANULE = 2**20
#: These are the positions of the block's fields, in words of 64 bits.
_ALLOWANCE, _HELD, _STOP, _IS_OUTSIDE, _MARKED_AT = range(5)


class ControlBlock:
    """What the front and a worker tell each other without a message. Only one side writes each field."""

    def __init__(self, descriptor: int) -> None:
        header = memoryview(mmap.mmap(descriptor, _HEADER_BYTES))
        self._integers = header.cast("q")
        self._floats = header.cast("d")
        #: The front sets its one byte to have the run stopped.
        self.stop_flag = header[_STOP * self._integers.itemsize :][:1]

    def close(self) -> None:
        """The mapping, and the descriptor that it holds, go with the last view of it."""
        del self._integers, self._floats, self.stop_flag

    @property
    def allowance(self) -> int:
        """The front has reserved so many bytes for what the worker holds."""
        return self._integers[_ALLOWANCE]

    @allowance.setter
    def allowance(self, size: int) -> None:
        self._integers[_ALLOWANCE] = size

    @property
    def held(self) -> int:
        """The worker held so many bytes after its last message, with the buffer of its outputs."""
        return self._integers[_HELD]

    @held.setter
    def held(self, size: int) -> None:
        self._integers[_HELD] = size

    @contextmanager
    def outside_model(self) -> Iterator[None]:
        """Marks the time in which the worker does a task's own work, such as decoding a picture, and runs no model.

        The mark outlasts a worker that dies or hangs, so the front can tell whether the model is to blame.
        """
        self._mark(True)
        try:
            yield
        finally:
            self._mark(False)

    @property
    def is_outside_model(self) -> bool:
        return bool(self._integers[_IS_OUTSIDE])

    @property
    def marked_at(self) -> float:
        """The moment at which `is_outside_model` last changed."""
        return self._floats[_MARKED_AT]

    def _mark(self, is_outside: bool) -> None:
        self._floats[_MARKED_AT] = time.monotonic()
        self._integers[_IS_OUTSIDE] = is_outside


class TensorBuffer:
    """Memory that one process writes and the other reads, in turns. It grows as needed."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("inferd-tensors") if descriptor is None else descriptor
        if descriptor is None:
            os.ftruncate(self.descriptor, _GRANULE)
        self._mapping = mmap.mmap(self.descriptor, 0)
        self._use = HighWater()

    def close(self) -> None:
        """The mapping goes with the last array that views it."""
        os.close(self.descriptor)
        del self._mapping

    @property
    def size(self) -> int:
        """The memory that it takes, as far as its writer knows."""
        return self._use.mark

    def trim(self, is_pressing: bool = False) -> None:
        """Ends a period, and gives back what that did not need. Only the writer may, between requests."""
        needed = self._use.end_period()
        if is_pressing:
            needed = 0
        if needed is not None and needed < self.size:
            kept = needed + _GRANULE - needed % _GRANULE
            if kept < len(self._mapping):
                self._mapping.madvise(mmap.MADV_REMOVE, kept)
            self._use.lower_to(min(kept, self.size))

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
        if end > self.size:
            reserve_memory(end - self.size)
        if end > len(self._mapping):
            os.ftruncate(self.descriptor, end + -end % _GRANULE)
            self._mapping = mmap.mmap(self.descriptor, 0)
        self._use.note(end)
        return slots
