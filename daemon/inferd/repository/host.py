"""What the repository needs of the scheduler: workers for its plans, and memory for its compilers."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import NamedTuple, Protocol

from inferd.ipc.child import Child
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
        """Returns once one worker has the plan warm, or at once for a version on demand. Raises `ProcessError`."""

    async def evict(self, plan: ServedPlan, cause: str) -> None:
        """Returns once no worker has the plan. The sequences whose state goes with it are told the cause."""

    def on_version_change(self, version: Version) -> None:
        """Acts on the version's new state or plans."""


class CompilerMemory(NamedTuple):
    """What has been reserved for a compiler."""

    size: int
    #: It could have no more than this, however long it waited.
    most: int


class CompilerRoom(Protocol):
    """Fits compilers in beside the requests."""

    def memory(
        self, least: int, likely: int, plenty: int, may_wait: bool
    ) -> AbstractAsyncContextManager[CompilerMemory]:
        """Reserves what is free of `likely`, and of `plenty` if much is. It may wait for `least`, and get less."""

    def giving_way(self, child: Child, may_suspend: bool, may_kill: bool) -> AbstractContextManager[None]:
        """Meanwhile, urgent runs may suspend it. If it is killed for a request's memory, it raises `NoRoomError`."""
