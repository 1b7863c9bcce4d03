"""One request's share of `server.max_held_size`."""

from inferd.scheduling.limits import HeldBytes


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
        self._size += size
        self._held.add(self._model, size)

    def release(self) -> None:
        self._held.add(self._model, -self._size)
        self._size = 0
