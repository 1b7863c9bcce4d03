"""Ways to wait on the event loop."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

#: The loop's own clock is coarser than the monotonic one, and may fire this much early.
_SLACK = 0.002

_Result = TypeVar("_Result")


def call_at(moment: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
    """Calls back at a moment on the monotonic clock, and never before it."""
    return asyncio.get_running_loop().call_later(moment - time.monotonic() + _SLACK, callback)


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Progress:
    """Lets tasks wait for a condition without polling. Whoever may have made it true calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()

    async def until(self, condition: Callable[[], _Result | None]) -> _Result:
        """Returns the first result that is true."""
        while not (result := condition()):
            self._event.clear()
            await self._event.wait()
        return result
