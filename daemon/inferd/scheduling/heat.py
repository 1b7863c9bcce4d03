"""Which priorities are served at a given temperature."""

import math

from inferd.config.schema import NORMAL_PRIORITY

_DEGREES_UNTIL_NORMAL = 5
_DEGREES_TO_COOL = 2


def lowest_priority_served(celsius: float | None, limit: float | None, before: float) -> float:
    """Low priorities go at the limit, and the normal one some degrees above it. Urgent work is never shed."""
    if celsius is None or limit is None:
        return math.inf
    for priority, threshold in ((NORMAL_PRIORITY - 1, limit + _DEGREES_UNTIL_NORMAL), (NORMAL_PRIORITY, limit)):
        margin = _DEGREES_TO_COOL if before <= priority else 0
        if celsius > threshold - margin:
            return priority
    return math.inf
