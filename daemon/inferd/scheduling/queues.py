"""Whose turn is next. Pure logic: the time comes as a value.

1. A higher priority, which is a lower number, goes first.
2. Among equals, the model with the fewest requests running goes first, and otherwise they take turns. A request
   that has been passed over for `STARVATION_SECONDS` at the head of its queue goes before its equals.
3. A queue that higher priorities have kept waiting for as long gets one turn ahead of them. No two such turns follow
   each other.
4. The requests of a sequence run one at a time, in their order.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

STARVATION_SECONDS = 1.0


class Batchable(NamedTuple):
    #: Equal for requests that can be joined.
    kind: Hashable
    rows: int
    max_rows: int
    #: Until then, it waits for a full batch.
    due: float


@dataclass(eq=False, kw_only=True, slots=True)
class Ticket:
    model: Hashable
    priority: int
    sequence: Hashable | None = None
    #: A newer ticket of the same stream takes its place.
    stream: Hashable | None = None
    batchable: Batchable | None = None
    passed_over_at: float = math.inf


_Ticket = TypeVar("_Ticket", bound=Ticket)


@dataclass
class _Lane(Generic[_Ticket]):
    """Those of one model and one priority."""

    tickets: deque[_Ticket] = field(default_factory=deque)
    has_sequences: bool = False
    passed_over_at: float = math.inf


class Queues(Generic[_Ticket]):
    def __init__(self) -> None:
        #: The one whose turn was longest ago comes first.
        self._lanes: dict[tuple[Hashable, int], _Lane[_Ticket]] = {}
        self._waiting = Counter[Hashable]()
        self._running = Counter[Hashable]()
        self._running_sequences: set[Hashable] = set()
        self._may_rescue = True

    def __len__(self) -> int:
        return sum(self._waiting.values())

    def __iter__(self) -> Iterator[_Ticket]:
        return iter([ticket for lane in self._lanes.values() for ticket in lane.tickets])

    def waiting(self, model: Hashable) -> int:
        return self._waiting.get(model, 0)

    def running(self, model: Hashable) -> int:
        return self._running.get(model, 0)

    def push(self, ticket: _Ticket, *, at_front: bool = False) -> None:
        lane = self._lanes.get(key := (ticket.model, ticket.priority)) or self._lanes.setdefault(key, _Lane())
        (lane.tickets.appendleft if at_front else lane.tickets.append)(ticket)
        lane.has_sequences |= ticket.sequence is not None
        self._waiting[ticket.model] = self.waiting(ticket.model) + 1

    def supersede(self, ticket: _Ticket) -> _Ticket | None:
        """Puts it in the place of the one of its stream that is waiting, and returns that. With none, does nothing."""
        if ticket.stream is not None and (lane := self._lanes.get((ticket.model, ticket.priority))):
            for position, older in enumerate(lane.tickets):
                if older.stream == ticket.stream:
                    lane.tickets[position] = ticket
                    ticket.passed_over_at = older.passed_over_at
                    if ticket.batchable and older.batchable:  # or a steady stream would put the run off for ever
                        ticket.batchable = ticket.batchable._replace(due=older.batchable.due)
                    return older
        return None

    def remove(self, ticket: _Ticket) -> bool:
        """False if it is not waiting."""
        lane = self._lanes.get(key := (ticket.model, ticket.priority))
        if not (lane and ticket in lane.tickets):
            return False
        lane.tickets.remove(ticket)
        _count_down(self._waiting, ticket.model)
        if not lane.tickets:
            del self._lanes[key]
        return True

    def candidates(self, now: float) -> Iterator[list[_Ticket]]:
        """The batches that could start, best first. Most have one ticket. Stop at the first that is taken."""

        def rank(key: tuple[Hashable, int]) -> tuple[int, float]:
            lane = self._lanes[key]
            if self._is_starving(lane, now):
                return 0, lane.passed_over_at
            return key[1], -1 if now - lane.tickets[0].passed_over_at >= STARVATION_SECONDS else self._running[key[0]]

        for key in sorted(self._lanes, key=rank) if len(self._lanes) > 1 else [*self._lanes]:
            for head in self._heads(lane := self._lanes[key]):
                if batch := _batch(head, lane.tickets, now):
                    yield batch

    def take(self, batch: Sequence[_Ticket], now: float) -> None:
        """It then counts as running, until `finish`."""
        head = batch[0]
        lane = self._lanes.pop(key := (head.model, head.priority))
        self._may_rescue = not self._is_starving(lane, now)
        lane.passed_over_at = math.inf
        for (_, priority), other in self._lanes.items():
            other.tickets[0].passed_over_at = min(other.tickets[0].passed_over_at, now)
            if priority > head.priority:
                other.passed_over_at = min(other.passed_over_at, now)
        self._lanes[key] = lane
        for ticket in batch:
            self.remove(ticket)
        self._running[head.model] += 1
        if head.sequence is not None:
            self._running_sequences.add(head.sequence)

    def finish(self, batch: Sequence[_Ticket]) -> None:
        _count_down(self._running, batch[0].model)
        self._running_sequences.discard(batch[0].sequence)

    def _is_starving(self, lane: _Lane[_Ticket], now: float) -> bool:
        return self._may_rescue and now - lane.passed_over_at >= STARVATION_SECONDS

    def _heads(self, lane: _Lane[_Ticket]) -> Iterator[_Ticket]:
        """Sequences are tied to their workers, so one may be able to start where another cannot."""
        seen = set(self._running_sequences)
        for ticket in lane.tickets if lane.has_sequences else (lane.tickets[0],):
            if ticket.sequence not in seen:
                seen.add(ticket.sequence)
                yield ticket


def _batch(head: _Ticket, tickets: deque[_Ticket], now: float) -> list[_Ticket]:
    """Empty while it is worth waiting for more."""
    if not (own := head.batchable):
        return [head]
    batch = list[_Ticket]()
    rows = 0
    for ticket in tickets:
        if ticket.batchable and ticket.batchable.kind == own.kind:
            if batch and rows + ticket.batchable.rows > own.max_rows:
                return batch
            batch.append(ticket)
            rows += ticket.batchable.rows
    return batch if rows >= own.max_rows or now >= own.due else []


def _count_down(counter: Counter[Hashable], key: Hashable) -> None:
    """A model that has gone must not stay as a key."""
    if left := counter.pop(key) - 1:
        counter[key] = left
