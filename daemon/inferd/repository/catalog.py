"""What is in the model directory, and what is being served. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from inferd.config.live import LiveConfig
from inferd.config.schema import VersionPolicy
from inferd.repository import policy
from inferd.repository.candidate import Candidate
from inferd.repository.policy import CandidateStatus
from inferd.repository.source.directory import Survey
from inferd.repository.source.layout import Scan
from inferd.repository.source.side_files import Listing
from inferd.repository.source.snapshots import Key
from inferd.repository.version import Version


class Catalog:
    """Lists the candidates that the last scan found, and the versions that requests can find.

    Anyone may read it. It follows the scans through `observe`, and the versions through `on_version_change`.
    """

    def __init__(self, config: LiveConfig, listing: Listing) -> None:
        self._config = config
        self._listing = listing
        self._candidates = {key: _new_candidate(listing, key) for key in listing.side_files}
        #: It is keyed by name, and then by number. No inner dictionary is empty.
        self._serving: dict[str, dict[int, Version]] = {}
        self._receiving: set[str] = set()
        #: These are the models that a client has had unloaded.
        self._unloaded: set[str] = set()
        #: For each serving version whose files have gone, this has the time until which they may be on their way back.
        self._missing_until: dict[Key, float] = {}
        #: These are the serving versions for which that time has not come, or whose folder cannot be read.
        self._lingering: set[Key] = set()
        self._loads = Counter[tuple[str, str]]()

    # What is served.

    def names(self) -> list[str]:
        """Gives the models that are in the directory or being served."""
        return list(self.scan.models | self._serving)

    def versions(self, name: str) -> Mapping[int, Version]:
        return self._serving.get(name, {})

    def all_versions(self) -> list[Version]:
        return [version for versions in self._serving.values() for version in versions.values()]

    def serving_keys(self) -> set[Key]:
        return {version.key for version in self.all_versions()}

    def lists(self, version: Version) -> bool:
        return self.versions(version.name).get(version.number) is version

    def on_version_change(self, version: Version) -> None:
        """Lists a version for as long as it is serving. A new one takes the place of an older one with its number."""
        if version.is_serving:
            self._serving.setdefault(version.name, {})[version.number] = version
        elif self.lists(version):
            del self._serving[version.name][version.number]
            if not self._serving[version.name]:
                del self._serving[version.name]

    @property
    def loads(self) -> Mapping[tuple[str, str], int]:
        """Gives the number of loads for each model and outcome."""
        return self._loads

    def count_load(self, name: str, outcome: str) -> None:
        self._loads[name, outcome] += 1

    # What is in the directory.

    @property
    def scan(self) -> Scan:
        return self._listing.scan

    @property
    def candidates(self) -> Mapping[Key, Candidate]:
        return self._candidates

    def observe(self, survey: Survey, revisions: Mapping[Candidate, int], now: float) -> bool:
        """Takes in a scan, which began when the candidates had these revisions.

        Returns whether the files of a serving version have now been missing for too long.
        """
        listing = self._listing = survey.listing
        self._receiving = survey.receiving
        earlier = self._candidates
        self._candidates = {}
        for key, side_files in listing.side_files.items():
            found = listing.scan.models[key[0]][key[1]]
            candidate = earlier.get(key)
            if not candidate or candidate.found.path != found.path:
                candidate = _new_candidate(listing, key)
            if revisions.get(candidate, 0) == candidate.revision:
                candidate.observe(found, side_files, survey.files[key], now)
            self._candidates[key] = candidate
        names = set(self.names())
        self._loads = Counter({key: count for key, count in self._loads.items() if key[0] in names})
        self._unloaded &= names
        return self._follow_missing(now)

    def observe_nothing(self) -> None:
        """Takes in a scan that has failed. What is loaded keeps serving, and no load waits for that scan."""
        for candidate in self._candidates.values():
            candidate.observe_nothing()

    def seconds_until_due(self, now: float) -> float:
        """Gives the time after which a scan could lead to a change, even if no file changes."""
        candidates = self._candidates.values()
        moments = [self._listing.expires_at]
        moments += [each.attempt.retry_at for each in candidates if each.attempt and each.is_current]
        moments += [now + each.delay.seconds for each in candidates if each.delay]
        moments += [self._missing_until.get(key, math.inf) for key in self._lingering]
        return min(moments) - now

    def _follow_missing(self, now: float) -> bool:
        """Another file that has come to stand for a version, such as a spare one in its folder, has to wait too."""
        missing = {
            version.key
            for version in self.all_versions()
            if version.path not in self.scan.files or version.key not in self._candidates
        }
        gone_before = self._missing_until.keys() - self._lingering
        deadline = now + self._config.current.repository.removal_delay
        self._missing_until = {
            key: self._missing_until.get(key, deadline) for key in missing if key[0] not in self.scan.unreadable
        }
        gone = {key for key, until in self._missing_until.items() if now >= until}
        self._lingering = missing - gone
        return bool(gone - gone_before)

    # What the version policy sees.

    def is_unloaded(self, name: str) -> bool:
        return name in self._unloaded

    def set_unloaded(self, name: str, is_unloaded: bool) -> None:
        if is_unloaded:
            self._unloaded.add(name)
        else:
            self._unloaded.discard(name)

    def policy(self, name: str) -> VersionPolicy:
        return () if name in self._unloaded else self._config.current.settings_for(name).version_policy

    def refusal(self, key: Key) -> str | None:
        candidate = self._candidates.get(key)
        return candidate.refusal if candidate else None

    def statuses(self, name: str) -> dict[int, CandidateStatus]:
        """A version whose files may be on their way back counts as loaded."""
        statuses = {number: self._status((name, number)) for number in self.scan.models.get(name, ())}
        lingering = [number for number in self.versions(name) if (name, number) in self._lingering]
        return statuses | dict.fromkeys(lingering, CandidateStatus.LOADED)

    def untried(self, name: str, stand_ins: Iterable[int] = ()) -> list[Candidate]:
        """Gives the candidates that the policy wants loaded, in the order to load them.

        Those with most of the traffic come first, and otherwise the highest. The stand-ins count as serving.
        """
        statuses = self.statuses(name)
        wanted = policy.wanted(self.policy(name), statuses, {*self.versions(name), *stand_ins})
        numbers = [number for number in wanted if statuses[number] is CandidateStatus.UNTRIED]
        weights = self._config.current.settings_for(name).traffic_weights
        numbers.sort(key=lambda number: (weights.get(number, 0), number), reverse=True)
        return [self._candidates[name, number] for number in numbers]

    def is_loading(self, name: str) -> bool:
        """Whether the policy wants a version whose files are still to be tried, or still being written."""
        statuses = {
            number: CandidateStatus.UNTRIED if status is CandidateStatus.ARRIVING else status
            for number, status in self.statuses(name).items()
        }
        wanted = policy.wanted(self.policy(name), statuses, self.versions(name))
        return any(statuses[number] is CandidateStatus.UNTRIED for number in wanted)

    def has_newer_pending(self, name: str, number: int) -> bool:
        """Whether a higher version that the policy would serve is on its way, or has been refused."""
        if name in self._receiving:
            return True
        rule = self.policy(name)
        unfinished = {other: CandidateStatus.ARRIVING for each, other in self.scan.unfinished if each == name}
        return any(
            status in (CandidateStatus.ARRIVING, CandidateStatus.REFUSED) or other not in self.versions(name)
            for other, status in (self.statuses(name) | unfinished).items()
            if other > number and policy.chosen(rule, [other])
        )

    def _status(self, key: Key) -> CandidateStatus:
        candidate = self._candidates[key]
        if candidate.refusal:
            return CandidateStatus.REFUSED
        if candidate.is_current and key[1] in self.versions(key[0]):
            return CandidateStatus.LOADED
        if candidate.delay and not candidate.delay.is_brief:
            return CandidateStatus.ARRIVING
        return CandidateStatus.UNTRIED


def _new_candidate(listing: Listing, key: Key) -> Candidate:
    return Candidate(key, listing.scan.models[key[0]][key[1]], listing.side_files[key])
