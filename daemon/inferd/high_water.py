"""The one rule for giving memory back: it goes once a whole period has needed no more than half of it."""

#: The front ends a period this often, for itself and for its workers.
PERIOD_SECONDS = 2


class HighWater:
    """Follows the use of memory that grows to the largest request, and is kept for the next."""

    def __init__(self) -> None:
        #: This is the largest use since the memory was last given back.
        self.mark = 0
        self._recent = 0

    def note(self, use: int) -> None:
        if use > self._recent:
            self._recent = use
            self.mark = max(self.mark, use)

    def end_period(self) -> int | None:
        """Gives the period's largest use if the rest should go, and else None."""
        recent = self._recent
        self._recent = 0
        return recent if self.mark and 2 * recent <= self.mark else None

    def lower_to(self, use: int) -> None:
        """Notes that the memory beyond this use has been given back."""
        self.mark = use
        self._recent = min(self._recent, use)
