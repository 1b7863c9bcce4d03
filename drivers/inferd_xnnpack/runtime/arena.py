"""Memory that grows to the largest size that it has been asked for."""

import numpy as np

from inferd_xnnpack.runtime.library import allocate, library

#: Pages that are never written take no memory, so the spare room is free.
_GROWTH = 1.5


class Arena:
    """A block of memory for programs that run one at a time. What it holds is lost when `reserve` makes it grow."""

    def __init__(self) -> None:
        self._allocate(0)

    def reserve(self, size: int) -> None:
        if size > self.memory.size:
            self._allocate(max(size, int(self.memory.size * _GROWTH)))

    def _allocate(self, size: int) -> None:
        self.memory = allocate((size,), np.dtype(np.uint8))
        self.pointer = library().pointer(self.memory)
