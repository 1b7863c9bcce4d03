"""The front's record of the tasks with text or speech that have begun, and of the workers that hold them.

Each step of a task is a request of its own. So between two steps the task holds no core, and its worker is free.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary, ref

from inferd.errors import ProcessError
from inferd.ipc import messages
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version
from inferd.scheduling.worker import Replica, Worker
from inferd.tasks.performer import TaskRequest
from inferd.timers import Progress

_ids = itertools.count(1)


@dataclass(eq=False)
class OpenTask:
    """One client's order, from its first step to its last. Only `OpenTasks` changes it."""

    version: Version
    request: TaskRequest
    id: int = field(default_factory=_ids.__next__)
    #: It has this from the start of its first step.
    home: Replica | None = None
    #: This is true once a step has succeeded. Until then, it may start anew in any worker.
    is_under_way: bool = False
    is_over: bool = False
    #: Its next step gets this error, since its worker has gone.
    loss: ProcessError | None = None


class OpenTasks:
    """Only the scheduler uses it."""

    def __init__(self) -> None:
        self._homes: dict[OpenTask, Replica] = {}
        self._last_workers = WeakKeyDictionary[ServedPlan, ref[Worker]]()
        self._progress = Progress()

    def count(self, version: Version) -> int:
        return sum(task.version is version for task in self._homes)

    def replicas(self) -> list[Replica]:
        return list(self._homes.values())

    def was_last_in(self, plan: ServedPlan, worker: Worker) -> bool:
        """Whether the plan's latest task began in this worker."""
        last = self._last_workers.get(plan)
        return last is not None and last() is worker

    def settle_in(self, task: OpenTask, replica: Replica) -> None:
        """Precedes each step."""
        if not task.home:
            task.home = self._homes[task] = replica
            self._last_workers[replica.plan] = ref(replica.worker)

    def note_step(self, task: OpenTask, is_last: bool) -> None:
        task.is_under_way = True
        task.is_over = is_last
        if is_last:
            self._forget(task)

    def note_failure(self, task: OpenTask) -> None:
        """A worker keeps nothing of a first step that has failed."""
        if not task.is_under_way:
            self._forget(task)
            task.loss = None

    def lose(self, is_gone: Callable[[Replica], bool], cause: str) -> None:
        for task in [task for task, home in self._homes.items() if is_gone(home)]:
            task.loss = ProcessError(f"the request was cut short: {cause}")
            self._forget(task)

    def close(self, task: OpenTask) -> None:
        """Has the worker drop the task, after the step that it may be in."""
        if task.home:
            plan, worker = task.home
            worker.start(partial(worker.tell, messages.Abandon(plan.id, task.id)))
            self._forget(task)

    async def until_none_on(self, plan: ServedPlan) -> None:
        await self._progress.until(lambda: all(home.plan is not plan for home in self._homes.values()))

    def _forget(self, task: OpenTask) -> None:
        task.home = None
        self._homes.pop(task, None)
        self._progress.notify()
