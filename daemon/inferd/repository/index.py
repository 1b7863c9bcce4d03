"""The catalog as clients see it: a state and a reason for each version that was found."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from inferd.repository import policy
from inferd.repository.catalog import Catalog
from inferd.repository.policy import CandidateStatus

IndexState = Literal["LOADING", "READY", "UNAVAILABLE"]


class IndexEntry(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One row of Triton's repository index."""

    name: str
    version: str | None = None
    state: IndexState
    reason: str | None = None


def index(catalog: Catalog) -> list[IndexEntry]:
    names = {*catalog.names(), *catalog.scan.skipped}
    return [entry for name in sorted(names) for entry in entries_of(catalog, name)]


def entries_of(catalog: Catalog, name: str) -> Iterator[IndexEntry]:
    """Gives a model's entries, from the highest version down."""
    statuses = catalog.statuses(name)
    serving = catalog.versions(name)
    rule = catalog.policy(name)
    if not (statuses or serving) and name in catalog.scan.skipped:
        yield IndexEntry(name=name, state="UNAVAILABLE", reason="; ".join(catalog.scan.skipped[name]))
    arriving = [number for number, status in statuses.items() if status is CandidateStatus.ARRIVING]
    wanted = policy.wanted(rule, statuses, serving) | policy.wanted(rule, statuses, [*serving, *arriving])

    for number in sorted(statuses.keys() | serving.keys(), reverse=True):
        candidate = catalog.candidates.get((name, number))
        refusal = candidate.refusal if candidate else None
        delay = candidate.delay if candidate else None
        waits_for = delay.reason if delay and not delay.is_brief else None
        state: IndexState = "UNAVAILABLE"
        if number in serving:
            state = "READY"
            news = refusal or waits_for
            reason = news and f"still serving the files as they were; the new ones: {news}"
        elif number in wanted:
            state = "LOADING"
            reason = waits_for
        elif catalog.is_unloaded(name):
            reason = "unloaded"
        elif isinstance(rule, tuple):
            reason = refusal or f"it is not among the configured versions, {list(rule)}"
        else:
            reason = refusal or f"superseded by version {max(wanted)}"
        yield IndexEntry(name=name, version=str(number), state=state, reason=reason)


def why_not_loaded(catalog: Catalog, name: str) -> str | None:
    """Gives None if each version that the policy would choose is served as its files are now."""
    entries = list(entries_of(catalog, name))
    first_choice = policy.chosen(catalog.policy(name), catalog.statuses(name))
    chosen = [entry for entry in entries if entry.version and int(entry.version) in first_choice]
    for entry in chosen or entries:
        if entry.state != "READY" or entry.reason:
            return entry.reason or "it is still loading"
    return None
