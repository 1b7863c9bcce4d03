"""How soon a dead worker is replaced, and when a model is to blame. Pure logic: the time comes as a value."""

import math

CRASH_WINDOW_SECONDS = 300

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_HEALTHY_LIFETIME = 2.0
_SECONDS_BETWEEN_KILLS = 1.0


class BackOff:
    """One failure costs no time. The pause doubles with each further one, until a worker has lived for a while."""

    def __init__(self) -> None:
        self.not_before = self._pause = 0.0
        self._last_failure = -math.inf

    def fail(self, now: float, lifetime: float = 0) -> None:
        if now - lifetime < self._last_failure and lifetime <= _HEALTHY_LIFETIME:
            return  # it is no replacement, but one more of those that died together
        if lifetime > _HEALTHY_LIFETIME:
            self._pause = 0
        self._last_failure = now
        self.not_before = now + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)


class CrashRecord:
    """The workers that died or hung while they worked for one model.

    A kill may be an operator's, or the kernel's answer to the model's hunger for memory. So kills that come together
    count as one, and only until a request succeeds; unless one request has been killed twice.
    """

    def __init__(self) -> None:
        self._certain: list[float] = []
        self._suspected: list[float] = []
        self._last_kills = {False: -math.inf, True: -math.inf}

    def add(self, now: float, was_kill: bool = False, is_second: bool = False) -> int:
        """Returns how many count."""
        if not was_kill:
            self._certain.append(now)
        elif now - self._last_kills[is_second] >= _SECONDS_BETWEEN_KILLS:
            self._last_kills[is_second] = now
            (self._certain if is_second else self._suspected).append(now)
        for times in (self._certain, self._suspected):
            times[:] = [time for time in times if now - time <= CRASH_WINDOW_SECONDS]
        return len(self._certain) + len(self._suspected)

    def note_success(self) -> None:
        self._suspected.clear()
