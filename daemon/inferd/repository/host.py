"""What the repository needs of the processes that run plans."""

from typing import Protocol

from inferd.machine.cpus import Topology
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version


class PlanHost(Protocol):
    """Keeps plans in workers. In the daemon, this is the `Scheduler`."""

    @property
    def topology(self) -> Topology: ...

    def concurrency(self, plan: ServedPlan) -> int:
        """Gives the number of requests that can run on the plan at once."""

    async def load(self, version: Version, plan: ServedPlan) -> None:
        """Returns once one worker has the plan warm. Raises `ProcessError`."""

    async def evict(self, plan: ServedPlan, cause: str) -> None:
        """Returns once no worker has the plan. The sequences whose state goes with it are told the cause."""

    def on_version_change(self, version: Version) -> None:
        """Acts on the version's new state or plans."""
