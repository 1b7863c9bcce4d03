"""Memory that grows to the largest size that it has been asked for."""

import mmap

import numpy as np

from inferd_xnnpack.runtime.library import allocate, library

#: Spare room saves an allocation when sizes creep up. It is reserved only once, so there must not be much of it.
_MAX_SPARE_BYTES = 2**21


class Arena:
    """A block of memory for programs that run one at a time. What it holds is lost when `reserve` makes it grow."""

    def __init__(self) -> None:
        self._is_populated = False
        self._allocate(0)

    def reserve(self, size: int) -> None:
        if size > self.memory.size:
            self._allocate(max(size, self.memory.size + min(self.memory.size // 2, _MAX_SPARE_BYTES)))

    def populate(self) -> None:
        """Has the kernel back every page, so that all of the block is seen to be held."""
        if not self._is_populated:
            self.memory[:: mmap.PAGESIZE] = 0
            self._is_populated = True

    def _allocate(self, size: int) -> None:
        self.memory = allocate((size,), np.dtype(np.uint8))
        self.pointer = library().pointer(self.memory)
        self._is_populated = False
