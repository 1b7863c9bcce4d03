"""Timers on the monotonic clock."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

#: The loop's own clock is coarser, and may fire this much early.
_SLACK = 0.002


def call_at(moment: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
    """Never before that moment."""
    return asyncio.get_running_loop().call_later(moment - time.monotonic() + _SLACK, callback)


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
