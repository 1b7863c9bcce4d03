"""Reserves what a run needs: before it starts, as far as that is known, and whenever its worker asks for more.

A worker's request is answered at once. If there is no room, the run gives back all that it took, and goes to its queue
again. It then waits there for what it turned out to need.
"""

import math
from collections.abc import Callable

from inferd.errors import NoRoomError
from inferd.ipc import messages
from inferd.repository.plan import ServedPlan
from inferd.scheduling.batches import Batch, output_sizes_of_each
from inferd.scheduling.memory.account import Use
from inferd.scheduling.memory.broker import Claim, MemoryBroker, has_waited_enough
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Replica

#: A run that was cut short has shown only a part of what it needs, so its next try gets more if there is room.
_RETRY_FACTOR = 2


class RunMemory:
    """Only the `Dispatcher` uses it. Its methods raise `TooLargeError` for a request that could never fit."""

    def __init__(self, broker: MemoryBroker, most_for: Callable[[ServedPlan], int]) -> None:
        """`most_for` gives what a run of that plan could have if nothing else ran."""
        self._broker = broker
        self._most_for = most_for

    def admit(self, batch: Batch, replica: Replica) -> bool:
        """Reserves what the batch needs to start, or returns false if it has to wait. Raises `NoRoomError` at last."""
        head = batch[0]
        if self._admit_reply(head, replica) and self._admit_run(batch, replica):
            if head.is_held_up:
                self._broker.withdraw(head.claim)
            return True
        head.hold_up()
        return False

    def answer(self, batch: Batch, replica: Replica, request: messages.Reserve | messages.ReserveReply) -> None:
        """Grants what a running batch asks for, or raises `NoRoomError`."""
        if isinstance(request, messages.ReserveReply):
            self._reserve_replies(batch, replica.plan, request)
            return
        head = batch[0]
        self._check_possible(head, replica.plan, request.need + head.input_bytes)
        try:
            replica.worker.memory.grant(request, _claim_of(head), _whole(head, request.need))
        except NoRoomError:
            if len(batch) == 1:
                head.memory_needed = max(head.memory_needed, request.need)
            raise

    def _admit_reply(self, head: QueuedRequest, replica: Replica) -> bool:
        try:
            head.request.reply.reserve(head.reply_needed)
        except NoRoomError as error:
            spared = replica.worker, head.version
            may_come = error.cause == "memory" and self._broker.wait(head.claim, head.reply_needed, spared)
            if not may_come and has_waited_enough(head.claim):
                raise
            self._broker.retry_soon()
            return False
        return True

    def _admit_run(self, batch: Batch, replica: Replica) -> bool:
        head = batch[0]
        memory = replica.worker.memory
        inputs = sum(each.input_bytes for each in batch)
        needed = head.memory_needed
        lacking = memory.shortfall(inputs, needed)
        if not lacking:
            return True
        self._check_possible(head, replica.plan, head.input_bytes + needed)
        attainable = self._most_for(replica.plan) - self._broker.account.by_use[Use.REQUESTS] - inputs
        wanted = max(needed, min(needed * _RETRY_FACTOR, attainable))
        room = self._broker.room(_claim_of(head), _whole(head, inputs + needed))
        if memory.shortfall(inputs, wanted) > room:
            if self._broker.wait(head.claim, memory.shortfall(inputs, wanted), (replica.worker, head.version)):
                return False
            if lacking > room:
                if has_waited_enough(head.claim):
                    raise self._broker.shortage(inputs + needed + replica.plan.shared_bytes)
                return False
            wanted = needed + room - lacking
        memory.reserve(inputs, wanted)
        return True

    def _reserve_replies(self, batch: Batch, plan: ServedPlan, request: messages.ReserveReply) -> None:
        for queued, outputs in zip(batch, output_sizes_of_each(batch, request.sizes), strict=True):
            size = queued.request.reply.size_of(outputs)
            queued.reply_needed = max(queued.reply_needed, size)
            self._check_possible(queued, plan, sum(count * itemsize for count, itemsize in outputs))
            queued.request.reply.reserve(size)

    def _check_possible(self, queued: QueuedRequest, plan: ServedPlan, in_worker: int) -> None:
        most = self._most_for(plan)
        in_front = queued.input_bytes + queued.reply_needed
        if in_front + in_worker > most:
            raise self._broker.excess(in_front + in_worker, most)


def _claim_of(queued: QueuedRequest) -> Claim:
    """The request that ends a sequence counts as urgent, since it is what gives the state's memory back."""
    sequence = queued.request.options.sequence
    return Claim(1, queued.claim.arrived) if queued.sequence and sequence and sequence.end else queued.claim


def _whole(queued: QueuedRequest, size: int) -> float:
    """A new sequence never counts as small, so that those that are open keep room to go on."""
    sequence = queued.request.options.sequence
    return math.inf if queued.sequence and sequence and sequence.start else size
