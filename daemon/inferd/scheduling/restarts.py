"""How soon a worker that has died is replaced. The time comes as a value."""

import math

from inferd.backoff import BackOff

_PAUSES = BackOff(0.05, 5.0)
_HEALTHY_LIFETIME = 2.0


class RestartDelay:
    """One failure costs no time. The pause doubles with each further one, until a worker has lived for a while."""

    def __init__(self) -> None:
        self.not_before = 0.0
        self._pause = 0.0
        self._last_failure = -math.inf

    def fail(self, now: float, lifetime: float = 0) -> None:
        if lifetime > _HEALTHY_LIFETIME:
            self._pause = 0
        elif now - lifetime < self._last_failure:
            return  # It is no replacement, but one more of those that died together.
        self._last_failure = now
        self.not_before = now + self._pause
        self._pause = _PAUSES.after(self._pause)
