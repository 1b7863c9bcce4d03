"""The bytes that requests and replies hold in the front. They count in the account, and in `server.max_held_size`."""

import math
from collections.abc import Callable
from time import monotonic

from inferd.config.live import LiveConfig
from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import NoRoomError
from inferd.high_water import HighWater
from inferd.scheduling.memory.account import Use
from inferd.scheduling.memory.broker import Claim, MemoryBroker

#: Bodies stop at this share of the bound, so that a full queue leaves room for its replies.
_BODY_SHARE = 3 / 4
_REPLY_SHARE = 7 / 8
#: Small requests and a model that holds nothing may go this far. The rest is for models that are urgent or hold little.
_QUIET_SHARE = 15 / 16
#: A request that holds less is small. Memory that is let go in pieces of this size may stay in the heap.
_LARGE_BYTES = 2**20
#: A body up to this size is let in while the account has anything left, since it may be what ends a sequence.
_TINY_BYTES = 2**16


class HeldBytes:
    """Adds up what all requests hold, from the first byte of a body to the last of a reply.

    Only `MemoryReservation` changes it.
    """

    def __init__(self, config: LiveConfig, broker: MemoryBroker, on_large_release: Callable[[], None]) -> None:
        self._on_large_release = on_large_release
        self._config = config
        self.broker = broker
        self.total = 0
        self._of_large_requests = 0
        self.high_water = HighWater()
        #: This counts the requests that hold a reply.
        self.replies = 0
        self._by_model = dict[str, int]()

    def has_room(self, model: str, is_urgent: bool, own: int, size: int, share: float) -> bool:
        """Whether a request that holds `own` bytes may hold `size`. One that is alone may have any size."""
        limit = self._config.memory.held
        others = self.total - own
        if others + size <= limit * share or not others:
            return True
        of_model = self._by_model.get(model, 0) - own
        rest = limit * (1 - _QUIET_SHARE)
        if is_urgent or of_model + size <= rest:
            # Only what was let through alone passes the bound, and that must not shut these out.
            return others + size <= limit or (others > limit and of_model + size <= rest)
        # Large requests and slow readers must not take their own model from its other clients either.
        of_small = self.total - self._of_large_requests - own + _if_large(own)
        if size < _LARGE_BYTES and of_small + size <= rest:
            return others + size <= limit * _QUIET_SHARE or others > limit
        return not of_model and others + size <= limit * _QUIET_SHARE

    def check_possible(self, size: int) -> None:
        if size > (most := self.broker.most()):
            raise self.broker.excess(size, most)

    def refusal(self) -> NoRoomError:
        limit = self._config.memory.held
        return NoRoomError("held_size", f"requests hold {self.total} bytes already, of {limit} (server.max_held_size)")

    def resize(self, model: str, own: int, size: int) -> None:
        change = size - own
        self.total += change
        if change > 0:
            self.high_water.note(self.total)
        self.broker.account.add(Use.REQUESTS, change)
        if held := self._by_model.pop(model, 0) + change:
            self._by_model[model] = held
        if own >= _LARGE_BYTES or size >= _LARGE_BYTES:
            self._of_large_requests += _if_large(size) - _if_large(own)
            if change <= -_LARGE_BYTES:
                self._on_large_release()


def _if_large(size: int) -> int:
    return size if size >= _LARGE_BYTES else 0


class MemoryReservation:
    """Counts the bytes that one request holds. The protocol that took the request releases it after the reply.

    Each method that makes room raises `NoRoomError` if there is none now, and `TooLargeError` if there never is.
    """

    __slots__ = ("_held", "_is_released", "_is_urgent", "_model", "_priority", "_reply", "size")

    def __init__(self, held: HeldBytes, model: str, priority: int = NORMAL_PRIORITY) -> None:
        self._held = held
        self._model = model
        self._priority = priority
        self._is_urgent = priority < NORMAL_PRIORITY
        self.size = 0
        #: So much of the size is the reply's.
        self._reply = 0
        self._is_released = False

    async def expect(self, size: int) -> None:
        """Waits until the account has room for so many more bytes, if it can be made. It reserves nothing."""
        self._check_bound(self.size + size, _BODY_SHARE)
        if size > self._room(size):
            self._held.check_possible(self.size + size)
            await self._held.broker.until_room(Claim(self._priority, monotonic()), size)

    async def make_room(self, size: int) -> None:
        await self.expect(size)
        self._resize(self.size + size)

    def grow(self, size: int) -> None:
        self._check_bound(self.size + size, _BODY_SHARE)
        if size > self._room(size):
            self._held.check_possible(self.size + size)
            raise self._held.broker.shortage(self.size + size)
        self._resize(self.size + size)

    def shrink(self, size: int) -> None:
        self._resize(self.size - size)

    def reserve_reply(self, size: int) -> None:
        """Has at least so much set aside for the reply, which will take the body's place.

        A size of 0 only asks whether replies are leaving. One reply may always be under way, if the account has room.
        """
        if self._is_released:  # Its client has gone while it ran, and nobody would release it again.
            return
        if self._held.replies > bool(self._reply):
            self._check_bound(size, _REPLY_SHARE)
        if (more := size - self._reply) > 0:
            if more > self._room(more):
                raise self._held.broker.shortage(size)
            self._resize(self.size + more)
            self._set_reply(size)

    def hold_reply(self, size: int) -> None:
        """Counts a reply that has been made, in the place of all that was reserved."""
        self._resize(size)
        self._set_reply(size)

    def release(self) -> None:
        self._is_released = True
        self.hold_reply(0)

    def _check_bound(self, size: int, share: float) -> None:
        if not self._held.has_room(self._model, self._is_urgent, self.size, size, share):
            raise self._held.refusal()

    def _room(self, more: int) -> int:
        broker = self._held.broker
        if self.size + more <= _TINY_BYTES:
            return broker.account.free
        # What has begun to arrive holds memory already, so it does not stand back for what waits.
        return broker.room(Claim(self._priority, -math.inf), self.size + more)

    def _resize(self, size: int) -> None:
        self._held.resize(self._model, self.size, size)
        self.size = size

    def _set_reply(self, size: int) -> None:
        self._held.replies += bool(size) - bool(self._reply)
        self._reply = size
