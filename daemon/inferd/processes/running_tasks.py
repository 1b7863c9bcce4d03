"""One plan's tasks with text or speech, between their steps in a worker."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from inferd.graph import Array
from inferd.planning.plan import CompiledModel
from inferd.runtime.executor import Executor
from inferd.tasks.choice import performer_for
from inferd.tasks.performer import Performer, TaskRequest
from inferd.tasks.steps import Progress, Task


class RunningTasks:
    """Knows each task by the front's id. The performer is made for the first of them, and then stays."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._performer: Performer | None = None
        self._tasks: dict[int, Task] = {}

    @property
    def state_bytes(self) -> int:
        running = sum(x.nbytes for task in self._tasks.values() for x in task.state.values())
        return running + (self._performer.cached_bytes if self._performer else 0)

    def start(self, number: int, request: TaskRequest, sound: Array | None = None) -> None:
        self._performer = self._performer or performer_for(self._model)
        self._tasks[number] = self._performer.start(request, sound)

    def advance(
        self, number: int, executor: Executor, own_work: Callable[[], AbstractContextManager[None]]
    ) -> Progress:
        progress = self._tasks[number].advance(executor, own_work)
        if progress.is_last:
            del self._tasks[number]
        return progress

    def drop(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.close()

    def drop_cache(self) -> bool:
        """Gives up what is kept of earlier tasks, and returns whether there was any."""
        if not (self._performer and self._performer.cached_bytes):
            return False
        self._performer.drop_cache()
        return True

    def close(self) -> None:
        for number in list(self._tasks):
            self.drop(number)
