"""Which versions of a model to serve. These are pure functions."""

import enum
from collections.abc import Collection, Iterable, Mapping

from inferd.config.schema import Latest, VersionPolicy


class CandidateStatus(enum.Enum):
    """What is known of a version's files as they are now. `Catalog` derives it, and nothing stores it."""

    UNTRIED = enum.auto()
    #: The files are still being written.
    ARRIVING = enum.auto()
    LOADED = enum.auto()
    REFUSED = enum.auto()


#: This has each version number that is in the directory.
Statuses = Mapping[int, CandidateStatus]


def chosen(policy: VersionPolicy, versions: Iterable[int]) -> set[int]:
    """Gives those of the versions that the policy picks."""
    if isinstance(policy, tuple):
        return set(policy).intersection(versions)
    if policy == "all":
        return set(versions)
    count = policy.latest if isinstance(policy, Latest) else 1
    return set(sorted(versions, reverse=True)[:count])


def wanted(policy: VersionPolicy, found: Statuses, serving: Collection[int]) -> set[int]:
    """Picks among the versions that can serve. One that is serving still can, even if its files have turned bad."""
    can_serve = (CandidateStatus.UNTRIED, CandidateStatus.LOADED)
    return chosen(policy, (number for number in found if found[number] in can_serve or number in serving))


def surplus(policy: VersionPolicy, found: Statuses, serving: Collection[int]) -> set[int]:
    """Gives the serving versions that can go. The highest stand in for those that are still to load, or will not."""
    goal = wanted(policy, found, serving)
    stand_ins = len(goal.difference(serving)) if goal else min(len(chosen(policy, found)), 1)
    return set(sorted(set(serving) - goal, reverse=True)[stand_ins:])


def to_restore(policy: VersionPolicy, found: Statuses, serving: Collection[int], before: Collection[int]) -> set[int]:
    """Gives the versions that served before a restart and would still serve, though their files cannot."""
    both = {*serving, *before}
    if any(found[number] is CandidateStatus.UNTRIED for number in wanted(policy, found, both)):
        return set()
    return both - surplus(policy, found, both) - set(serving)
