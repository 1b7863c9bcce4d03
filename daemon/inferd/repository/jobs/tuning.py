"""Tuning: a serving version is compiled again with its drivers measuring, and takes the faster plan."""

import logging
from dataclasses import dataclass, field
from weakref import WeakSet

from inferd.errors import NoRoomError, reason_of
from inferd.repository.budget import MemoryBudget
from inferd.repository.deployment import Deployer
from inferd.repository.jobs.compiler_client import CompilerClient
from inferd.repository.jobs.queue import Job, JobKind
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version, VersionState

_logger = logging.getLogger(__name__)


@dataclass
class Tuner:
    """Says which versions are to be tuned. Each plan gets one full try; if that fails, it serves as it is."""

    compiler: CompilerClient
    budget: MemoryBudget
    deployer: Deployer
    #: Only `TuneJob` adds to these.
    tried: WeakSet[ServedPlan] = field(default_factory=WeakSet)

    def is_pending(self, version: Version) -> bool:
        is_wanted = version.description.tuning == "due" and not version.placement.is_ordered
        return is_wanted and version.plan not in self.tried

    def job_for(self, version: Version) -> Job | None:
        has_shapes = version.has_known_shapes or bool(version.recent.task_shapes)
        is_due = version.state is VersionState.READY and self.is_pending(version) and has_shapes
        return TuneJob(self, version) if is_due else None


class TuneJob(Job):
    """Tunes one version. A tuned plan that cannot take over now stays in the cache, where the next load finds it."""

    def __init__(self, tuner: Tuner, version: Version) -> None:
        super().__init__(JobKind.TUNE, version)
        self._tuner = tuner
        self._version = version
        self._tuned: ServedPlan | None = None

    async def measure(self) -> None:
        budget = self._tuner.budget
        activations = budget.size_of(self._version) - self._version.plan.weight_bytes
        room = budget.room_beside(self._version) - activations
        try:
            self._tuned = await self._tuner.compiler.tune(self._version, room)
        except NoRoomError:
            raise
        except Exception as error:
            self._give_up(error)

    async def apply(self) -> None:
        version = self._version
        self._tuner.tried.add(version.plan)
        if not self._tuned:
            return
        # A swap would lose the state of sequences, and needs room for both plans.
        if version.state is not VersionState.READY or version.description.has_state or version.settings.unload_first:
            self._tuned.close()
            return
        try:
            await self._tuner.deployer.replace_plan(version, self._tuned)
        except Exception as error:
            self._give_up(error)
        else:
            _logger.info("%s: version %d is tuned", *version.key)

    def _give_up(self, error: Exception) -> None:
        _logger.warning("%s: version %d serves without tuning: %s", *self._version.key, reason_of(error))
