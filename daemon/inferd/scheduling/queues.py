"""Whose turn is next. The time comes as a value.

1. A higher priority, which is a lower number, goes first.
2. Among equals, the version with the fewest requests running goes first, and otherwise they take turns. A request
   that has been passed over for `STARVATION_SECONDS` at the head of its queue goes before its equals.
3. A queue that higher priorities have kept waiting for as long gets one turn ahead of them. No two such turns follow
   each other.
4. The requests of a sequence run one at a time, in their order.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

STARVATION_SECONDS = 1.0


class Batchable(NamedTuple):
    """The terms on which a ticket joins others."""

    #: This is equal for requests that can be joined.
    kind: Hashable
    rows: int
    max_rows: int
    #: Until then, the ticket waits for a full batch.
    due: float


@dataclass(eq=False, kw_only=True, slots=True)
class Ticket:
    """What the queues need to know of a request."""

    version: Hashable
    priority: int
    sequence: Hashable | None = None
    #: A newer ticket of the same stream takes its place.
    stream: Hashable | None = None
    batchable: Batchable | None = None
    #: It is waiting for more than a worker, so the ticket behind it is tried too.
    is_held_up: bool = False
    passed_over_at: float = math.inf


_Ticket = TypeVar("_Ticket", bound=Ticket)


@dataclass
class _Queue(Generic[_Ticket]):
    """The tickets of one version and one priority."""

    tickets: deque[_Ticket] = field(default_factory=deque)
    has_sequences: bool = False
    passed_over_at: float = math.inf


class Queues(Generic[_Ticket]):
    """The tickets that are waiting, and the count of those that run. Tickets are taken by the rules above."""

    def __init__(self) -> None:
        #: The queue whose turn was longest ago comes first.
        self._queues: dict[tuple[Hashable, int], _Queue[_Ticket]] = {}
        self._waiting = Counter[Hashable]()
        self._running = Counter[Hashable]()
        self._running_sequences: set[Hashable] = set()
        self._may_rescue = True

    def __len__(self) -> int:
        return sum(self._waiting.values())

    def __iter__(self) -> Iterator[_Ticket]:
        return iter([ticket for queue in self._queues.values() for ticket in queue.tickets])

    def waiting(self, version: Hashable) -> int:
        return self._waiting.get(version, 0)

    def waiting_up_to(self, priority: float) -> int:
        return sum(len(queue.tickets) for (_, own), queue in self._queues.items() if own <= priority)

    def kinds(self) -> Iterable[tuple[Hashable, int]]:
        """Gives each version and priority that has tickets waiting."""
        return self._queues.keys()

    def running(self, version: Hashable) -> int:
        return self._running.get(version, 0)

    def push(self, ticket: _Ticket, *, at_front: bool = False) -> None:
        key = (ticket.version, ticket.priority)
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
        if at_front:
            queue.tickets.appendleft(ticket)
        else:
            queue.tickets.append(ticket)
        queue.has_sequences |= ticket.sequence is not None
        self._waiting[ticket.version] = self.waiting(ticket.version) + 1

    def supersede(self, ticket: _Ticket) -> _Ticket | None:
        """Puts the ticket in the place of the waiting one of its stream, and returns that one if there is one."""
        if ticket.stream is not None and (queue := self._queues.get((ticket.version, ticket.priority))):
            for position, older in enumerate(queue.tickets):
                if older.stream == ticket.stream:
                    queue.tickets[position] = ticket
                    ticket.passed_over_at = older.passed_over_at
                    if ticket.batchable and older.batchable:  # A steady stream must not put the run off for ever.
                        ticket.batchable = ticket.batchable._replace(due=older.batchable.due)
                    return older
        return None

    def remove(self, ticket: _Ticket) -> bool:
        """Returns false if the ticket is not waiting."""
        queue = self._queues.get(key := (ticket.version, ticket.priority))
        if not (queue and ticket in queue.tickets):
            return False
        queue.tickets.remove(ticket)
        _count_down(self._waiting, ticket.version)
        if not queue.tickets:
            del self._queues[key]
        return True

    def candidates(self, now: float) -> Iterator[list[_Ticket]]:
        """Gives the batches that could start, best first. Most have one ticket. Stop at the first that is taken."""

        def rank(key: tuple[Hashable, int]) -> tuple[int, float]:
            queue = self._queues[key]
            if self._is_starving(queue, now):
                return 0, queue.passed_over_at
            version, priority = key
            is_overdue = now - queue.tickets[0].passed_over_at >= STARVATION_SECONDS
            return priority, -1 if is_overdue else self._running[version]

        for key in sorted(self._queues, key=rank) if len(self._queues) > 1 else [*self._queues]:
            for head in self._heads(queue := self._queues[key]):
                if batch := _batch(head, queue.tickets, now):
                    yield batch

    def take(self, batch: Sequence[_Ticket], now: float) -> None:
        """Removes a batch, which then counts as running until `finish`."""
        head = batch[0]
        queue = self._queues.pop(key := (head.version, head.priority))
        self._may_rescue = not self._is_starving(queue, now)
        queue.passed_over_at = math.inf
        for (_, priority), other in self._queues.items():
            other.tickets[0].passed_over_at = min(other.tickets[0].passed_over_at, now)
            if priority > head.priority:
                other.passed_over_at = min(other.passed_over_at, now)
        self._queues[key] = queue
        for ticket in batch:
            self.remove(ticket)
        self._running[head.version] += 1
        if head.sequence is not None:
            self._running_sequences.add(head.sequence)

    def finish(self, batch: Sequence[_Ticket]) -> None:
        _count_down(self._running, batch[0].version)
        self._running_sequences.discard(batch[0].sequence)

    def _is_starving(self, queue: _Queue[_Ticket], now: float) -> bool:
        return self._may_rescue and now - queue.passed_over_at >= STARVATION_SECONDS

    def _heads(self, queue: _Queue[_Ticket]) -> Iterator[_Ticket]:
        """Sequences are tied to their workers, so one may be able to start where another cannot."""
        seen = set(self._running_sequences)
        for ticket in queue.tickets:
            if ticket.sequence not in seen:
                yield ticket
                if ticket.sequence is not None or not ticket.is_held_up:
                    seen.add(ticket.sequence)
                    if not queue.has_sequences:
                        return


def _batch(head: _Ticket, tickets: deque[_Ticket], now: float) -> list[_Ticket]:
    """Gives the head with those that can join it, or nothing while it is worth waiting for more."""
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
    """A version that has gone must not stay as a key."""
    if left := counter.pop(key) - 1:
        counter[key] = left
