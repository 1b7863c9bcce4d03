"""The bound on the bytes that requests and replies hold, `server.max_held_size`. No I/O."""

from collections.abc import Callable

from inferd.config.live import LiveConfig
from inferd.errors import DroppedError

#: The rest of the bound is kept for urgent models and for those that hold nothing, which a flood would shut out.
_COMMON_SHARE = 3 / 4
#: There is a burst when a request grows while others hold more than this. So a lone client never makes one.
_BURST_BYTES = 2**22


class HeldBytes:
    """Adds up what all requests hold, from the first byte of a body to the last of a reply.

    Only `MemoryReservation` changes it.
    """

    def __init__(self, config: LiveConfig, after_burst: Callable[[], None]) -> None:
        """`after_burst` is called when the last request of a burst has gone, so that its memory can be given back."""
        self._config = config
        self._after_burst = after_burst
        self._has_burst = False
        self.total = 0
        self._by_model = dict[str, int]()

    def check(self, model: str, is_urgent: bool, more: int, own: int = 0) -> None:
        """Raises `DroppedError` unless there is room for more. A request that is alone may have any size.

        `own` is what the asking request holds already.
        """
        limit = self._config.current.server.max_held_size
        if self.total + more <= limit * _COMMON_SHARE or self.total <= own:
            return
        is_favoured = is_urgent or self._by_model.get(model, 0) == own
        if not (is_favoured and self.total + more <= limit):
            raise DroppedError(
                "held_size", f"requests hold {self.total} bytes already, of {limit} (server.max_held_size)"
            )

    def add(self, model: str, change: int, own: int) -> None:
        """`own` is what the request held before the change."""
        if self.total - own > _BURST_BYTES and change > 0:
            self._has_burst = True
        self.total += change
        if held := self._by_model.pop(model, 0) + change:
            self._by_model[model] = held
        if self._has_burst and not self.total:
            self._has_burst = False
            self._after_burst()


class MemoryReservation:
    """Counts the bytes that one request holds. The protocol that took the request releases it after the reply."""

    __slots__ = ("_held", "_is_urgent", "_model", "_size")

    def __init__(self, held: HeldBytes, model: str, is_urgent: bool) -> None:
        self._held = held
        self._model = model
        self._is_urgent = is_urgent
        self._size = 0

    def check(self, size: int) -> None:
        """Raises `DroppedError` if so many more bytes would not fit now. It reserves nothing."""
        self._held.check(self._model, self._is_urgent, size, self._size)

    def grow(self, size: int) -> None:
        """Raises `DroppedError` if the bytes do not fit."""
        self._held.check(self._model, self._is_urgent, size, self._size)
        self.count(size)

    def count(self, size: int) -> None:
        """Adds a reply's bytes, even past the bound. Finished work is kept, and later requests are refused instead."""
        self._held.add(self._model, size, self._size)
        self._size += size

    def release(self) -> None:
        self._held.add(self._model, -self._size, self._size)
        self._size = 0
