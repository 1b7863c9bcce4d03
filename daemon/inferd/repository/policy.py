"""Which versions of a model to serve. Pure logic."""

import enum
from collections.abc import Collection, Iterable, Mapping

from inferd.config.schema import Latest, VersionPolicy


class Standing(enum.Enum):
    """Of a version in the directory, as its files are now."""

    UNTRIED = enum.auto()
    #: Its files are still being written.
    ARRIVING = enum.auto()
    LOADED = enum.auto()
    REFUSED = enum.auto()


def chosen(policy: VersionPolicy, versions: Iterable[int]) -> set[int]:
    if isinstance(policy, tuple):
        return set(policy).intersection(versions)
    count = None if policy == "all" else policy.latest if isinstance(policy, Latest) else 1
    return set(sorted(versions, reverse=True)[:count])


def wanted(policy: VersionPolicy, found: Mapping[int, Standing], serving: Collection[int]) -> set[int]:
    """The choice among those that can serve. If a serving version's files turn bad, what was loaded from them stays."""
    can_serve = (Standing.UNTRIED, Standing.LOADED)
    return chosen(policy, (number for number in found if found[number] in can_serve or number in serving))


def surplus(policy: VersionPolicy, found: Mapping[int, Standing], serving: Collection[int]) -> set[int]:
    """The serving versions that can go. The highest stand in for those that are still to load, or that will not."""
    goal = wanted(policy, found, serving)
    stand_ins = len(goal.difference(serving)) if goal else min(len(chosen(policy, found)), 1)
    return set(sorted(set(serving) - goal, reverse=True)[stand_ins:])


def to_restore(
    policy: VersionPolicy, found: Mapping[int, Standing], serving: Collection[int], before: Collection[int]
) -> set[int]:
    """Of the versions that served before a restart: those that would still serve, though their files cannot."""
    both = {*serving, *before}
    if any(found[number] is Standing.UNTRIED for number in wanted(policy, found, both)):
        return set()
    return both - surplus(policy, found, both) - set(serving)
