"""Memory in which a sequence's state is updated where it lies."""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np

from inferd.allowance import reserve_memory
from inferd.graph import Array

#: Pages that are never written take no memory, so the spare room is free.
_GROWTH = 2
_MIN_CAPACITY = 64
#: Kernels may read so far past the end.
_PADDING = 64


class StateBuffer(mmap.mmap):
    """Memory for one state of a sequence, and the `base` of the arrays that are its values, one after the other.

    Only the latest value may be updated in place, by the driver that has claimed it.

    A state that grows is a view of the buffer's start along one axis, so earlier states stay as they were. Any other is
    overwritten, and its driver can undo that.
    """

    #: The buffer's row-major shape, which has its capacity along the axis that grows.
    shape: tuple[int, ...]
    _strides: tuple[int, ...]
    _latest: "weakref.ref[Array]"
    _overwritten: "weakref.ref[Array] | None" = None

    @classmethod
    def claim(cls, state: Array, shape: Sequence[int], axis: int | None, must_copy: bool = False) -> tuple[Self, Array]:
        """Returns the buffer that holds the state, and the array of that shape in it which is to be the next state.

        The state is first copied to a new buffer unless it is the latest of one that has room.
        """
        base: object = state.base
        if isinstance(base, cls) and not must_copy and base._can_follow(state, shape, axis):
            reserve_memory(math.prod(shape) * state.itemsize - state.nbytes)
            buffer = base
            buffer._overwritten = buffer._latest if axis is None else None
        else:
            buffer = cls._holding(state, shape, axis)
        following = np.ndarray(shape, state.dtype, buffer, 0, buffer._strides)
        buffer._latest = weakref.ref(following)
        return buffer, following

    @classmethod
    def set_apart(cls, states: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        """Copies each state whose buffer the run also reads under another name, which must not see it change."""
        owners = [id(_owner_of(x)) for x in (*states, *inputs)]
        if len(set(owners)) == len(owners):
            return list(states)
        return [x.copy() if isinstance(x.base, cls) and owners.count(id(x.base)) > 1 else x for x in states]

    @property
    def has_stale_holder(self) -> bool:
        """Whether the state that the last update overwrote is still held by someone."""
        return self._overwritten is not None and self._overwritten() is not None

    def _can_follow(self, state: Array, shape: Sequence[int], axis: int | None) -> bool:
        return self._latest() is state and (axis is None or state.shape[axis] <= shape[axis] <= self.shape[axis])

    @classmethod
    def _holding(cls, state: Array, shape: Sequence[int], axis: int | None) -> Self:
        reserve_memory(math.prod(shape) * state.itemsize)
        capacity = list(shape)
        if axis is not None:
            capacity[axis] = max(_GROWTH * shape[axis], state.shape[axis], _MIN_CAPACITY)
        try:
            buffer = cls(-1, math.prod(capacity) * state.itemsize + _PADDING, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError from None
        buffer.shape = tuple(capacity)
        buffer._strides = tuple(math.prod(capacity[each + 1 :]) * state.itemsize for each in range(len(capacity)))
        # A cache that starts as zeros takes memory only as it is filled.
        if axis is not None or np.ascontiguousarray(state).view(np.uint8).any():
            np.ndarray(state.shape, state.dtype, buffer, 0, buffer._strides)[...] = state
        return buffer


def _owner_of(x: object) -> object:
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    return x
