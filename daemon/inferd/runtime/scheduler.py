"""Decides whose turn is next. Pure logic."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

_Ticket = TypeVar("_Ticket")


class Scheduler(Generic[_Ticket]):
    """Each model has a queue, first in, first out; models take turns, so a busy one cannot starve the others."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[_Ticket]] = {}

    def waiting(self, model: Hashable) -> int:
        return len(self._queues.get(model, ()))

    def push(self, model: Hashable, ticket: _Ticket) -> None:
        self._queues.setdefault(model, deque()).append(ticket)

    def pop(self) -> _Ticket | None:
        if not self._queues:
            return None
        model = next(iter(self._queues))
        queue = self._queues.pop(model)
        ticket = queue.popleft()
        if queue:
            self._queues[model] = queue
        return ticket
