"""Keeps the daemon's background loops alive, since the end of one would end the daemon."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

_logger = logging.getLogger(__name__)

_FIRST_PAUSE = 1
_MAX_PAUSE = 60


async def keep_running(what: str, loop: Callable[[], Awaitable[None]]) -> None:
    """Runs `loop` until it returns or is cancelled. After an error it starts again, with exponential back-off."""
    clock = asyncio.get_running_loop().time
    pause = _FIRST_PAUSE
    while True:
        started = clock()
        try:
            return await loop()
        except Exception:
            if clock() - started > _MAX_PAUSE:
                pause = _FIRST_PAUSE
            _logger.exception("%s failed, and starts again in %d s", what, pause)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE)
