"""What a scenario reports."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str = ""
    at_most: float = math.inf
    at_least: float = -math.inf
    #: True for a time or a size, which other work on the machine disturbs. The tests leave those out.
    needs_quiet: bool = False

    @property
    def holds(self) -> bool:
        return self.at_least <= self.value <= self.at_most

    def __str__(self) -> str:
        bars = [(word, bar) for word, bar in (("most", self.at_most), ("least", self.at_least)) if math.isfinite(bar)]
        bar = ", ".join(f"at {word} {_shown(bar)}" for word, bar in bars)
        return f"| {self.what} | {f'{_shown(self.value)} {self.unit}'.strip()} | {bar}{' MISSED' * (not self.holds)} |"


def _shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
