"""Long jobs on the event loop, done in slices so that other clients are not kept waiting."""

import asyncio
from collections.abc import Iterable, Iterator
from time import perf_counter

Bytes = bytes | bytearray | memoryview

#: So many bytes are copied in a fraction of a slice.
COPY_BYTES = 2**18
_SLICE_SECONDS = 0.0005


class Pace:
    """Makes one job yield to the event loop whenever it has used up a time slice. Each job has its own."""

    def __init__(self) -> None:
        self._due = perf_counter() + _SLICE_SECONDS

    async def keep(self) -> None:
        """Call it between small pieces of work. A job that ends within its first slice never yields."""
        if perf_counter() > self._due:
            await asyncio.sleep(0)
            self._due = perf_counter() + _SLICE_SECONDS


def in_slices(buffers: Iterable[Bytes]) -> Iterator[Bytes]:
    """Yields the buffers in parts, each so short that copying it does not hold up the event loop."""
    for buffer in buffers:
        if len(buffer) <= COPY_BYTES:
            yield buffer
        else:
            yield from (memoryview(buffer)[start : start + COPY_BYTES] for start in range(0, len(buffer), COPY_BYTES))
