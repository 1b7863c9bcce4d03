"""The memory of the values that pass between a program's stages."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from inferd.graph import Array
from inferd_xnnpack.library import allocate

_ALIGNMENT = 64
_GROWTH = 1.25

_Key = TypeVar("_Key", bound=Hashable)


def lay_out(uses: Sequence[Iterable[_Key]], sizes: Mapping[_Key, int]) -> tuple[dict[_Key, int], int]:
    """Takes what each stage uses. Returns offsets at which no two that are alive together overlap, and the end."""
    last_use = {key: position for position, keys in enumerate(uses) for key in keys}
    offsets: dict[_Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use
    total = 0
    for position, keys in enumerate(uses):
        live = [block for block in live if block[2] >= position]
        for key in sorted(dict.fromkeys(key for key in keys if key not in offsets), key=lambda key: -sizes[key]):
            size, offset = sizes[key] + -sizes[key] % _ALIGNMENT, 0
            for start, end, _ in sorted(live):
                if offset + size > start:
                    offset = max(offset, end)
            offsets[key], total = offset, max(total, offset + size)
            live.append((offset, offset + size, last_use[key]))
    return offsets, total


class Arena:
    """A model's programs run one at a time, so they share it. Those made before it last grew keep the older memory."""

    def __init__(self) -> None:
        self._memory = allocate((0,), np.dtype(np.uint8))

    def memory(self, size: int) -> Array:
        if size > self._memory.size:
            self._memory = allocate((max(size, int(self._memory.size * _GROWTH)),), self._memory.dtype)
        return self._memory
