"""Keeps the daemon's background loops alive, since the end of one would end the daemon."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from inferd.backoff import BackOff

_logger = logging.getLogger(__name__)

_FIRST_PAUSE = 1
_MAX_PAUSE = 60


async def keep_running(what: str, loop: Callable[[], Awaitable[None]]) -> None:
    """Runs `loop` until it returns or is cancelled. After an error it starts again, with exponential back-off."""
    clock = asyncio.get_running_loop().time
    back_off = BackOff(_FIRST_PAUSE, _MAX_PAUSE)
    pause = 0.0
    while True:
        started = clock()
        try:
            return await loop()
        except Exception:
            has_run_long = clock() - started > back_off.longest
            pause = back_off.first if has_run_long else back_off.after(pause)
            _logger.exception("%s failed, and starts again in %d s", what, pause)
        await asyncio.sleep(pause)
