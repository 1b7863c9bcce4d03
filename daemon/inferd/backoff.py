"""Exponential back-off."""

from typing import NamedTuple


class BackOff(NamedTuple):
    """The pauses between tries, in seconds. Each is twice the one before, within these bounds."""

    first: float
    longest: float

    def after(self, pause: float) -> float:
        """Gives the pause that follows this one. The first follows a pause of 0."""
        return min(max(2 * pause, self.first), self.longest)
