"""Who gets the memory that is left, who waits for it, and who is refused.

1. Large work leaves a margin free. Small or urgent work may use half of that, and work that is both may use all.
2. Large work waits its turn: it leaves room for whatever has waited for memory since before it came.
3. While something waits, memory is taken back from those who only keep it in case.
4. Once no more can be taken back, a claim that has waited for `PATIENCE_SECONDS` is refused.

Nothing waits while it holds a worker, so two runs cannot wait for each other's memory.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import NoRoomError, TooLargeError
from inferd.machine.memory import format_size
from inferd.scheduling.cores import level_of
from inferd.scheduling.memory.account import MemoryAccount, Use
from inferd.timers import call_at

PATIENCE_SECONDS = 5

#: Those that wait ask again this often.
_RETRY_SECONDS = 0.01
#: A claim that has not been renewed for this long has gone, or waits for something else now.
_LAPSE_SECONDS = 0.25
#: Work is small if it takes no more than this share of the margin.
_SMALL_SHARE = 1 / 4


@dataclass(eq=False, slots=True)
class Claim:
    """The standing of one request, load or compiler. Only the broker changes it."""

    priority: int
    arrived: float
    #: It first lacked memory then.
    short_since: float = math.inf
    #: It last asked at that time, and so much is kept free for it.
    size: int = 0
    asked_at: float = -math.inf

    @property
    def is_urgent(self) -> bool:
        return self.priority < NORMAL_PRIORITY

    @property
    def rank(self) -> tuple[int, float]:
        """The lower goes first. Low priorities rank by their age with the normal one, so that they cannot starve."""
        return level_of(self.priority), self.arrived


#: It begins to take memory back for a claim, sparing what is given, and returns whether any may still come.
Reclaim = Callable[[Claim, Collection[object]], bool]


class MemoryBroker:
    """Applies the rules above. It takes nothing: whoever is told that there is room raises a charge at once."""

    def __init__(
        self, account: MemoryAccount, most: Callable[[], int], reclaim: Reclaim, on_retry: Callable[[], None]
    ) -> None:
        """`on_retry` has all that `wait` has turned away ask again."""
        self.account = account
        #: It gives what large work could have if nothing ran, and all that can leave memory had left.
        self.most = most
        self._reclaim = reclaim
        self._on_retry = on_retry
        self._waiting: set[Claim] = set()
        self._timer: asyncio.TimerHandle | None = None

    def is_large(self, size: float) -> bool:
        return size > self.account.margin * _SMALL_SHARE

    def room(self, claim: Claim, whole: float) -> int:
        """Gives what the claim may take now, as a part of work that takes `whole` bytes in all."""
        margin = self.account.margin
        is_small = not self.is_large(whole)
        if is_small and claim.is_urgent:
            return self.account.free
        if is_small or claim.is_urgent:
            return self.account.free - margin // 2
        lapsed_before = time.monotonic() - _LAPSE_SECONDS
        senior = (each for each in self._waiting if each.rank < claim.rank and each.asked_at > lapsed_before)
        return self.account.free - margin - max((each.size for each in senior), default=0)

    def wait(self, claim: Claim, size: int, spared: Collection[object] = ()) -> bool:
        """Notes that the claim lacks room, and has memory taken back. Returns whether any may still come that way."""
        now = time.monotonic()
        claim.short_since = min(claim.short_since, now)
        # It would be no use to keep others out for a claim that only clients can make room for.
        claim.size = size if size <= self.most() - self.account.by_use[Use.REQUESTS] else 0
        claim.asked_at = now
        self._waiting.add(claim)
        self.retry_soon()
        return self._reclaim(claim, spared)

    def retry_soon(self) -> None:
        self._timer = self._timer or call_at(time.monotonic() + _RETRY_SECONDS, self._retry)

    def withdraw(self, claim: Claim) -> None:
        """Notes that the claim has got what it waited for, or has given up."""
        self._waiting.discard(claim)

    async def until_room(self, claim: Claim, size: int) -> None:
        """Returns once so much may be taken. Raises `NoRoomError` if there is no hope of that."""
        try:
            while size > self.room(claim, size):
                if not self.wait(claim, size) and has_waited_enough(claim):
                    raise self.shortage(size)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self.withdraw(claim)

    def shortage(self, size: int) -> NoRoomError:
        account = self.account
        uses = ", ".join(f"{format_size(used)} for {use}" for use, used in account.by_use.items() if used)
        text = f"it needs {format_size(size)} of memory, which is not free now"
        if account.used + account.free < account.limit:
            return NoRoomError("memory", f"{text}: other programs have taken it")
        limit = f"{format_size(account.limit)} (server.memory_limit)"
        return NoRoomError("memory", f"{text}: of {limit}, the daemon has reserved {uses}")

    def excess(self, size: int, most: int) -> TooLargeError:
        return TooLargeError(
            f"the request needs at least {format_size(size)} of memory, and {format_size(max(most, 0))} is all that "
            f"the daemon and its models leave of {format_size(self.account.limit)} (server.memory_limit)"
        )

    def _retry(self) -> None:
        self._timer = None
        lapsed_before = time.monotonic() - _LAPSE_SECONDS
        self._waiting = {claim for claim in self._waiting if claim.asked_at > lapsed_before}
        self._on_retry()


def has_waited_enough(claim: Claim) -> bool:
    return time.monotonic() - claim.arrived >= PATIENCE_SECONDS
