"""What is in the model directory and what is being served, as requests and the index see it. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import msgspec

from inferd.config import Config
from inferd.config.schema import VersionPolicy
from inferd.errors import NotFoundError, UnavailableError
from inferd.repository import policy
from inferd.repository.attempts import Attempt, Delay
from inferd.repository.policy import Standing
from inferd.repository.source.layout import Scan
from inferd.repository.source.side_files import Listing
from inferd.repository.source.snapshots import Key
from inferd.scheduling.served import ServedModel


class IndexEntry(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    name: str
    version: str | None = None
    state: Literal["LOADING", "READY", "UNAVAILABLE"]
    reason: str | None = None


class Catalog:
    def __init__(self, config: Config, listing: Listing) -> None:
        #: It has the keys that each `config.pbtxt` adds.
        self.config = config
        self.listing = listing
        #: The models of which a graph or weights are being written.
        self.receiving: set[str] = set()
        #: The models that a client has had unloaded.
        self.unloaded: set[str] = set()
        #: By name, then version. No inner one is empty.
        self.serving: dict[str, dict[int, ServedModel]] = {}
        #: Counts the changes of `serving`.
        self.changes = 0
        self.attempts: dict[Key, Attempt] = {}
        self.delays: dict[Key, Delay] = {}
        #: Serving versions whose files have gone so lately that they may be on their way back, or cannot be seen.
        self.lingering: set[Key] = set()
        #: By name and outcome.
        self.loads = Counter[tuple[str, str]]()

    @property
    def scan(self) -> Scan:
        return self.listing.scan

    def serving_keys(self) -> set[Key]:
        return {(name, version) for name, versions in self.serving.items() for version in versions}

    def models(self) -> list[ServedModel]:
        return [model for versions in self.serving.values() for model in versions.values()]

    def versions(self, name: str) -> dict[int, ServedModel]:
        return self.serving.get(name, {})

    def add(self, model: ServedModel) -> None:
        self.serving.setdefault(model.name, {})[model.version] = model
        self.changes += 1

    def remove(self, model: ServedModel) -> bool:
        """False if it was not there."""
        if is_there := self.versions(model.name).get(model.version) is model:
            del self.serving[model.name][model.version]
            self.changes += 1
            if not self.serving[model.name]:
                del self.serving[model.name]
        return is_there

    def lookup(self, address: str, version: str | None) -> ServedModel | None:
        """With no version, the highest that is being served."""
        versions = self.versions(self._split(address)[0])
        if version is None:
            return versions[max(versions)] if versions else None
        return next((model for model in versions.values() if str(model.version) == version), None)

    def find(self, address: str, version: str | None) -> tuple[ServedModel, str]:
        """The model and the method that `NAME` or `NAME:METHOD` stands for."""
        if version is None and (versions := self.serving.get(address)):
            return (latest := versions[max(versions)]), latest.description.method(None)
        name, method = self._split(address)
        if model := self.lookup(address, version):
            return model, model.description.method(method)
        entries = [entry for entry in self.entries_of(name) if version in (None, entry.version)]
        if not entries:
            raise NotFoundError(f"unknown model '{address}'" + (f", version {version}" if version else ""))
        if any(entry.state == "LOADING" for entry in entries):
            raise UnavailableError(f"model '{name}' is still loading")
        is_passed_over = name in self.unloaded or (version and not self.refusal(name, int(version)))
        raise (NotFoundError if is_passed_over else UnavailableError)(
            f"model '{name}' is unavailable: {entries[0].reason}"
        )

    def index(self) -> list[IndexEntry]:
        names = self.scan.models.keys() | self.scan.skipped.keys() | self.serving.keys()
        return [entry for name in sorted(names) for entry in self.entries_of(name)]

    def policy(self, name: str) -> VersionPolicy:
        return () if name in self.unloaded else self.config.settings_for(name).versions

    def refusal(self, name: str, version: int) -> str | None:
        if (found := self.scan.models.get(name, {}).get(version)) is None:
            return None
        attempt = self.attempts.get((name, version))
        return (
            found.conflict
            or self.listing.side_files[name, version].fault
            or (attempt.refusal if attempt and attempt.holds else None)
        )

    def standings(self, name: str) -> dict[int, Standing]:
        lingering = {version: Standing.LOADED for version in self.versions(name) if (name, version) in self.lingering}
        return {version: self._standing(name, version) for version in self.scan.models.get(name, ())} | lingering

    def has_newer_pending(self, name: str, version: int) -> bool:
        """Whether a higher version that the policy would serve is on its way, or has been refused."""
        rule = self.policy(name)
        serving = self.versions(name)
        unfinished = {other: Standing.ARRIVING for each, other in self.scan.unfinished if each == name}
        return name in self.receiving or any(
            standing in (Standing.ARRIVING, Standing.REFUSED) or other not in serving
            for other, standing in (self.standings(name) | unfinished).items()
            if other > version and policy.chosen(rule, [other])
        )

    def is_loading(self, name: str) -> bool:
        """Whether a version that the policy wants has files that are still to be tried."""
        found = {
            version: Standing.UNTRIED if standing is Standing.ARRIVING else standing
            for version, standing in self.standings(name).items()
        }
        return any(
            found[version] is Standing.UNTRIED
            for version in policy.wanted(self.policy(name), found, self.versions(name))
        )

    def why_not_loaded(self, name: str) -> str | None:
        """None if each version that the policy would choose is served as its files are now."""
        entries = list(self.entries_of(name))
        first_choice = policy.chosen(self.policy(name), self.standings(name))
        for entry in [entry for entry in entries if entry.version and int(entry.version) in first_choice] or entries:
            if entry.state != "READY" or entry.reason:
                return entry.reason or "it is still loading"
        return None

    def _standing(self, name: str, version: int) -> Standing:
        attempt = self.attempts.get((name, version))
        delay = self.delays.get((name, version))
        if self.refusal(name, version):
            return Standing.REFUSED
        if attempt and attempt.holds and version in self.versions(name):
            return Standing.LOADED
        return Standing.ARRIVING if delay and not delay.is_brief else Standing.UNTRIED

    def _split(self, address: str) -> tuple[str, str | None]:
        if address in self.serving or address in self.scan.models or ":" not in address:
            return address, None
        name, _, method = address.rpartition(":")
        return name, method

    def entries_of(self, name: str) -> Iterator[IndexEntry]:
        """From the highest version down."""
        found = self.standings(name)
        serving = self.versions(name)
        rule = self.policy(name)
        if not (found or serving) and name in self.scan.skipped:
            yield IndexEntry(name=name, state="UNAVAILABLE", reason="; ".join(self.scan.skipped[name]))
        wanted = policy.wanted(rule, found, serving)
        awaited = policy.wanted(rule, found, [*serving, *(each for each in found if found[each] is Standing.ARRIVING)])
        for version in sorted(found.keys() | serving.keys(), reverse=True):
            refusal = self.refusal(name, version)
            delay = self.delays.get((name, version))
            waits = delay.reason if delay and not delay.is_brief else None
            state: Literal["LOADING", "READY", "UNAVAILABLE"]
            if version in serving:
                state = "READY"
                news = refusal or waits
                reason = news and f"still serving the files as they were; the new ones: {news}"
            elif version in wanted | awaited:
                state = "LOADING"
                reason = waits
            elif name in self.unloaded:
                state = "UNAVAILABLE"
                reason = "unloaded"
            elif isinstance(rule, tuple):
                state = "UNAVAILABLE"
                reason = refusal or f"it is not among the configured versions, {list(rule)}"
            else:
                state = "UNAVAILABLE"
                reason = refusal or f"superseded by version {max(wanted | awaited)}"
            yield IndexEntry(name=name, version=str(version), state=state, reason=reason)
