"""How one model stands with the devices in its driver list."""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inferd.planning.verdict import CPU, Cause, Verdict
from inferd.scheduling.trust import Trust

if TYPE_CHECKING:
    from inferd.scheduling.served import ServedModel

#: Until a device that has failed is tried again.
_FIRST_PAUSE, _LONGEST_PAUSE = 600, 24 * 3600


@dataclass(eq=False)
class Offload:
    #: None if it lists none, or cannot run without them.
    verdict: Verdict | None = None
    #: Its second plan, which has steps on a device.
    twin: "ServedModel | None" = None
    trust: Trust = field(default_factory=lambda: Trust(0))
    retry_at: float = math.inf
    #: By cause.
    fallbacks: Counter[Cause] = field(default_factory=Counter)
    _pause: float = 0
    _first_kill: weakref.ref[Exception] | None = None

    @property
    def is_ordered(self) -> bool:
        return bool(self.verdict and self.verdict.cause is Cause.ORDERED)

    @property
    def shown(self) -> Verdict | None:
        """Invented input is not enough for a switch."""
        if self.verdict and self.verdict.cause is Cause.FASTER and not self.trust.has_been_earned:
            reason = f"{self.verdict.reason}; it has yet to prove right and faster on real requests"
            return self.verdict.changed(Cause.CHECKING, reason)
        return self.verdict

    def settle(self, verdict: Verdict, now: float) -> None:
        self.verdict = verdict
        self.retry_at = math.inf
        if verdict.cause.may_pass:
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self.retry_at = now + self._pause
        if verdict.cause.may_pass or verdict.cause is Cause.WRONG:
            self.fallbacks[verdict.cause] += 1

    def attach(self, twin: "ServedModel") -> None:
        self.twin = twin
        self.trust = Trust(twin.settings.max_shapes)
        self._first_kill = None
        if self.verdict and self.verdict.timed:
            seconds = self.verdict.seconds
            self.trust.note_race(self.verdict.timed, seconds[CPU], min(seconds.values()))

    def detach(self) -> "ServedModel | None":
        twin = self.twin
        self.twin = None
        return twin

    def forgives(self, kill: Exception) -> bool:
        """The first may be an operator's. Each lane reports it."""
        self._first_kill = self._first_kill or weakref.ref(kill)
        return self._first_kill() is kill
