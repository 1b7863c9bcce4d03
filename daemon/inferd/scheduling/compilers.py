"""Gives compilers their memory, and has them give way to requests."""

import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import NoRoomError
from inferd.ipc.child import Child
from inferd.repository.host import CompilerMemory
from inferd.scheduling.memory.account import Charge, Use
from inferd.scheduling.memory.broker import Claim, MemoryBroker
from inferd.scheduling.preemption import Preemptor


class CompilerHost:
    """The scheduler's side of the one compiler that runs at a time, as `repository.host` describes it."""

    def __init__(self, broker: MemoryBroker, preemptor: Preemptor) -> None:
        self._broker = broker
        self._preemptor = preemptor
        self._charge = Charge(broker.account, Use.COMPILER)
        self._revocable: Child | None = None

    @property
    def is_busy(self) -> bool:
        return self._charge.size > 0

    @asynccontextmanager
    async def memory(self, least: int, likely: int, plenty: int, may_wait: bool) -> AsyncIterator[CompilerMemory]:
        broker = self._broker
        most = broker.most()
        claim = Claim(NORMAL_PRIORITY, time.monotonic())
        if may_wait:
            with suppress(NoRoomError):  # It tries with what there is.
                await broker.until_room(claim, min(least, most))
        room = broker.room(claim, math.inf)
        # Half of what is free stays so, unless the compiler is expected to need it.
        self._charge.resize(max(0, min(room, max(least, likely, min(plenty, room // 2)))))
        try:
            yield CompilerMemory(self._charge.size, most)
        finally:
            self._charge.resize(0)

    @contextmanager
    def giving_way(self, child: Child, may_suspend: bool, may_kill: bool) -> Iterator[None]:
        self._revocable = child if may_kill else None
        try:
            with self._preemptor.in_background(child) if may_suspend else nullcontext():
                yield
        finally:
            self._revocable = None

    def revoke_background(self) -> bool:
        """Kills a compiler that nobody waits for, and returns whether there was one."""
        if child := self._revocable:
            self._revocable = None
            child.abort(NoRoomError("memory", "a request needed its memory"))
        return child is not None
