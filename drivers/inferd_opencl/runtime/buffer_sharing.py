"""Lets virtual buffers that are never alive together share a buffer on the device. It does no I/O.

Whole buffers are shared, and no large one is cut up, since a device limits the size of each.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from inferd.graph.lifetimes import Lifetime, lifetimes
from inferd_opencl.runtime.values import VirtualBuffer


@dataclass
class _SharedBuffer:
    """One buffer on the device, which `share_buffers` fills with the virtual buffers that take turns in it."""

    users: list[VirtualBuffer] = field(default_factory=list)
    #: The lifetimes of the users are sorted, and do not overlap.
    busy: list[Lifetime] = field(default_factory=list)

    def is_free_for(self, lifetime: Lifetime) -> bool:
        position = bisect.bisect(self.busy, lifetime)
        follows_previous = position == 0 or self.busy[position - 1].last < lifetime.first
        precedes_next = position == len(self.busy) or lifetime.last < self.busy[position].first
        return follows_previous and precedes_next


def share_buffers(uses: Sequence[Iterable[VirtualBuffer]]) -> list[list[VirtualBuffer]]:
    """Takes the virtual buffers of each launch, and returns those of each device buffer, with the largest first."""
    lifetime_of = lifetimes(uses)
    shared: list[_SharedBuffer] = []
    for virtual in sorted(lifetime_of, key=lambda virtual: -virtual.size):
        lifetime = lifetime_of[virtual]
        smallest_free = next((buffer for buffer in reversed(shared) if buffer.is_free_for(lifetime)), None)
        if smallest_free is None:
            smallest_free = _SharedBuffer()
            shared.append(smallest_free)
        smallest_free.users.append(virtual)
        bisect.insort(smallest_free.busy, lifetime)
    return [buffer.users for buffer in shared]
