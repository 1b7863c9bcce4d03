"""Which on-demand versions are in memory. They share what the other versions leave of the memory budget."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection

from inferd.config.live import LiveConfig
from inferd.repository.budget import size_of
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionState
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.memory.broker import Claim
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.state import SequenceState

_logger = logging.getLogger(__name__)

Rank = tuple[int, float]
_LAST: Rank = (2**31, math.inf)


class Residency:
    """Lets a version in for its first request, and sends out the one that was used longest ago when room is needed.

    A version never leaves for a request that came after one of its own. So the oldest request always gets its model,
    and keeps it until it has run. A version with open sequences never leaves.
    """

    def __init__(
        self,
        config: LiveConfig,
        backlog: Backlog,
        sequences: SequenceState,
        pool_of: Callable[[ServedPlan], WorkerPool],
        on_room: Callable[[], None],
    ) -> None:
        self._config = config
        self._backlog = backlog
        self._sequences = sequences
        self._pool_of = pool_of
        self._on_room = on_room
        #: This has all versions whose plans may be loaded, on demand or not, and when each was last used.
        self._used_at: dict[Version, float] = {}
        self._leaving: dict[Version, asyncio.Task[None]] = {}

    def __contains__(self, version: Version) -> bool:
        return version in self._used_at

    @property
    def is_unloading(self) -> bool:
        return bool(self._leaving)

    def note_use(self, version: Version, now: float) -> None:
        if version in self._used_at:
            self._used_at[version] = now

    def on_version_change(self, version: Version) -> None:
        if version.state is VersionState.UNLOADED:
            self._used_at.pop(version, None)
        elif version.state is VersionState.READY and (version in self or not version.is_on_demand):
            self._enter(version)

    async def make_room_for(self, version: Version) -> None:
        """Counts a version that is always loaded, and returns once those that had to make way for it have gone."""
        self._used_at.setdefault(version, time.monotonic())
        self._shed(-self._free(), (0, -math.inf))
        if self._leaving:
            await asyncio.wait(self._leaving.values())

    def admits(self, version: Version, claim: Claim) -> bool:
        """Whether the version is in memory for this claim. If not, the one whose turn it is comes nearer to that."""
        if version in self:
            return True
        ranks = self._ranks()
        ranks[version] = min(claim.rank, ranks.get(version, _LAST))
        for cold in sorted((each for each in ranks if each.is_on_demand and each not in self), key=ranks.__getitem__):
            # One that the budget has become too small for is served alone. The account still bounds it.
            lacking = min(self._size_of(cold) - self._free(), sum(map(self._size_of, self._on_demand())))
            if lacking <= 0 and not self._leaving:
                self._enter(cold)
            elif lacking <= sum(map(self._size_of, self._removable())):
                self._shed(lacking, ranks[cold])
                break
        return version in self

    def evict_one(self, rank: Rank, spared: Collection[object]) -> bool:
        """Sends out one version for work of this rank that lacks memory. Returns false if none may go."""
        return self._shed(1, rank, spared)

    def tidy(self, now: float) -> None:
        """Sends out the versions that have been idle for `idle_unload`, or that the budget no longer has room for."""
        for version in self._removable():
            timeout = version.settings.idle_unload
            if timeout and now - self._used_at[version] > timeout and not version.is_in_use:
                self._leave(version, "it has been idle")
        self._shed(-self._free(), _LAST)

    def _size_of(self, version: Version) -> int:
        return size_of(version, lambda plan: self._pool_of(plan).capacity)

    def _free(self) -> int:
        """Gives what the budget has left once those that are leaving have gone."""
        return self._config.memory.models - sum(map(self._size_of, self._used_at))

    def _ranks(self) -> dict[Version, Rank]:
        """Gives the best rank among each version's requests, whether they wait or run."""
        ranks: dict[Version, Rank] = {}
        for queued in self._backlog.unanswered:
            if not (queued.is_parked or queued.outcome.done()):
                ranks[queued.version] = min(queued.claim.rank, ranks.get(queued.version, _LAST))
        return ranks

    def _on_demand(self) -> list[Version]:
        return [version for version in self._used_at if version.is_on_demand]

    def _removable(self) -> list[Version]:
        """Gives the one that was used longest ago first."""
        stateless = (version for version in self._on_demand() if not self._sequences.has_any(version))
        return sorted(stateless, key=self._used_at.__getitem__)

    def _shed(self, lacking: int, rank: Rank, spared: Collection[object] = ()) -> bool:
        """Sends out versions of at least so many bytes, if they may go for this rank. Returns whether any did."""
        if lacking <= 0:
            return False
        ranks = self._ranks()
        removable = (version for version in self._removable() if version not in spared)
        may_go = [version for version in removable if version not in ranks or ranks[version] > rank]
        for version in sorted(may_go, key=ranks.__contains__):
            if lacking > 0:
                lacking -= self._size_of(version)
                self._leave(version, "its room is needed")
        return bool(may_go)

    def _enter(self, version: Version) -> None:
        self._used_at.setdefault(version, time.monotonic())
        for plan in filter(None, (version.device_plan, version.main_plan)):
            self._pool_of(plan).keep_loaded(version, plan)

    def _leave(self, version: Version, why: str) -> None:
        _logger.debug("%s: version %d leaves memory, since %s", *version.key, why)
        del self._used_at[version]
        self._leaving[version] = asyncio.create_task(self._unload(version))

    async def _unload(self, version: Version) -> None:
        try:
            for plan in version.plans:
                await self._pool_of(plan).evict(plan)
        finally:
            del self._leaving[version]
        self._on_room()
