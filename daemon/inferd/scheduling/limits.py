"""When requests are turned away: too many bytes held, or too much heat. Pure logic."""

import math

from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import DroppedError

#: The rest of the bound is kept for urgent models and for those that hold nothing, which a flood would shut out.
_COMMON_SHARE = 3 / 4
_DEGREES_UNTIL_NORMAL = 5
_DEGREES_TO_COOL = 2


class HeldBytes:
    """Of request bodies and replies, from their first byte to their last."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._by_model = dict[str, int]()

    def check(self, model: str, is_urgent: bool, more: int, own: int = 0) -> None:
        """`own` is what the asking request holds already. The only one there is may have any size."""
        if self.total + more <= self.limit * _COMMON_SHARE:
            return
        is_favoured = is_urgent or self._by_model.get(model, 0) == own
        if self.total > own and not (is_favoured and self.total + more <= self.limit):
            raise DroppedError(
                "held_size", f"requests hold {self.total} bytes already, of {self.limit} (server.max_held_size)"
            )

    def add(self, model: str, change: int) -> None:
        self.total += change
        if held := self._by_model.pop(model, 0) + change:
            self._by_model[model] = held


def lowest_priority_served(celsius: float | None, limit: float | None, before: float) -> float:
    """Low priorities go at the limit, and the normal one some degrees above. Urgent work is never shed."""
    if celsius is not None and limit is not None:
        for priority, threshold in ((NORMAL_PRIORITY - 1, limit + _DEGREES_UNTIL_NORMAL), (NORMAL_PRIORITY, limit)):
            if celsius > threshold - (_DEGREES_TO_COOL if before <= priority else 0):
                return priority
    return math.inf
