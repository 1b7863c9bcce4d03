"""How soon a dead worker is replaced, and when a model is to blame. Pure logic: the time comes as a value."""

from collections import deque

CRASH_WINDOW_SECONDS = 300

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_HEALTHY_LIFETIME = 2.0


class BackOff:
    """One failure costs no time. The pause doubles with each further one, until a worker has lived for a while."""

    def __init__(self) -> None:
        self.not_before = self._pause = 0.0

    def fail(self, now: float, lifetime: float = 0) -> None:
        if lifetime > _HEALTHY_LIFETIME:
            self._pause = 0
        self.not_before = now + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)


class CrashRecord:
    """The workers that died or hung while they worked for one model."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def add(self, now: float) -> int:
        """Returns how many count."""
        while self._times and now - self._times[0] > CRASH_WINDOW_SECONDS:
            self._times.popleft()
        self._times.append(now)
        return len(self._times)

    def pardon(self) -> None:
        """The worker was killed from outside, and the same work then succeeded."""
        if self._times:
            self._times.pop()
