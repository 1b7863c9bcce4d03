"""Whether a version runs on a device, and when that is to be tried again. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from inferd.backoff import BackOff
from inferd.planning.verdict import Cause, Verdict

_RETRIES = BackOff(600, 24 * 3600)


@dataclass(frozen=True)
class DevicePlacement:
    """How one version stands with the devices in its driver list. Its `Version` replaces it at each change."""

    #: This is None if the list has no device, or if the version cannot run without one.
    verdict: Verdict | None = None
    #: This says whether the device has been right and faster on copies of real requests.
    is_proven: bool = False
    #: From then on, the device is to be tried.
    retry_at: float = math.inf
    pause: float = 0
    #: This counts the device's faults by their cause.
    fallbacks: Mapping[Cause, int] = field(default_factory=dict)

    @property
    def is_ordered(self) -> bool:
        return bool(self.verdict and self.verdict.cause is Cause.ORDERED)

    @property
    def shown(self) -> Verdict | None:
        """Gives the verdict as users see it. A win on invented input is not enough for a switch."""
        if self.verdict and self.verdict.cause is Cause.FASTER and not self.is_proven:
            reason = f"{self.verdict.reason}; it has yet to prove right and faster on real requests"
            return self.verdict.changed(Cause.CHECKING, reason)
        return self.verdict

    def settled(self, verdict: Verdict, now: float) -> "DevicePlacement":
        cause = verdict.cause
        settled = replace(self, verdict=verdict, is_proven=False, retry_at=math.inf)
        if cause.is_transient:
            pause = _RETRIES.after(self.pause)
            settled = replace(settled, pause=pause, retry_at=now + pause)
        if cause.is_transient or cause is Cause.WRONG:
            settled = replace(settled, fallbacks={**self.fallbacks, cause: self.fallbacks.get(cause, 0) + 1})
        return settled
