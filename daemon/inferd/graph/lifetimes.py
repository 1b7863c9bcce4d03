"""Liveness analysis: when each tensor, or each buffer that holds one, is first and last used."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value", bound=Hashable)


class Lifetime(NamedTuple):
    """The positions of a value's first and last use. The value is alive at both."""

    first: int
    last: int


def lifetimes(uses: Iterable[Iterable[_Value]]) -> dict[_Value, Lifetime]:
    """Takes the values that each operation uses, in the order of execution. The result is in the order of first use."""
    first: dict[_Value, int] = {}
    last: dict[_Value, int] = {}
    for position, values in enumerate(uses):
        for value in values:
            first.setdefault(value, position)
            last[value] = position
    return {value: Lifetime(start, last[value]) for value, start in first.items()}
