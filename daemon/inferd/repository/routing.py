"""From the name in a request to the version and the method that answer it. No I/O."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from inferd.errors import NotFoundError, UnavailableError
from inferd.graph import InferdError
from inferd.ipc.messages import SequenceId
from inferd.repository.catalog import Catalog
from inferd.repository.index import entries_of
from inferd.repository.version import Version

#: Its multiples spread evenly from 0 to 1, and never fall into step with clients that take turns.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Route(NamedTuple):
    """What answers a request."""

    version: Version
    method: str


class VersionRouter:
    """Resolves `NAME` or `NAME:METHOD`, and shares out the requests that name no version.

    Its methods raise `NotFoundError`, or `UnavailableError` for a model that may serve later.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        #: For each model whose traffic is split, this is the point from 0 to 1 that its last request drew.
        self._last_draws = defaultdict[str, float](float)

    def find(self, model_name: str, number: str | None = None) -> Route:
        """With no number, gives the version that gets the most requests. That is the highest, unless they are split."""
        versions, method = self._serving(model_name, number)
        version = versions[max(versions)]
        if len(versions) > 1 and (shares := _shares(versions)):
            version = versions[max(shares, key=lambda each: (shares[each], each))]
        return Route(version, version.description.method(method))

    def draw(self, model_name: str, number: str | None = None, sequence: SequenceId | None = None) -> Route:
        """Chooses the version for one request. While the split stays as it is, a sequence always gets the same."""
        versions, method = self._serving(model_name, number)
        version = versions[max(versions)]
        if len(versions) > 1 and (shares := _shares(versions)):
            point = self._next_point(version.name) if sequence is None else _point_of(sequence)
            version = versions[_owner_of(point, shares)]
        return Route(version, version.description.method(method))

    def _next_point(self, name: str) -> float:
        self._last_draws[name] = (self._last_draws[name] + _GOLDEN_RATIO) % 1
        return self._last_draws[name]

    def _serving(self, model_name: str, number: str | None) -> tuple[Mapping[int, Version], str | None]:
        """Gives the versions that may answer, of which there is at least one, and the method that was named."""
        name = model_name
        method = None
        if ":" in model_name and model_name not in self._catalog.names():
            name, _, method = model_name.rpartition(":")
        versions = self._catalog.versions(name)
        if number is not None:
            versions = {each: version for each, version in versions.items() if str(each) == number}
        if not versions:
            raise self._not_serving(model_name, name, number)
        return versions, method

    def _not_serving(self, model_name: str, name: str, number: str | None) -> InferdError:
        entries = [entry for entry in entries_of(self._catalog, name) if number in (None, entry.version)]
        if not entries:
            return NotFoundError(f"unknown model '{model_name}'" + (f", version {number}" if number else ""))
        if any(entry.state == "LOADING" for entry in entries):
            return UnavailableError(f"model '{name}' is still loading")
        text = f"model '{name}' is unavailable: {entries[0].reason}"
        is_superseded = number and not self._catalog.refusal((name, int(number)))
        return NotFoundError(text) if is_superseded or self._catalog.is_unloaded(name) else UnavailableError(text)


def _shares(versions: Mapping[int, Version]) -> dict[int, float]:
    """Gives the weights of those serving versions that have one, lowest version first."""
    weights = versions[max(versions)].settings.traffic_weights
    return {number: weights[number] for number in sorted(versions) if weights.get(number)}


def _owner_of(point: float, shares: Mapping[int, float]) -> int:
    """The versions lie side by side from 0 to 1, so a change of weights moves no more sequences than it has to."""
    left = point * sum(shares.values())
    for number, weight in shares.items():
        left -= weight
        if left < 0:
            return number
    return max(shares)


def _point_of(sequence: SequenceId) -> float:
    digest = hashlib.blake2b(ascii(sequence).encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
