"""The worker processes, and which models each has loaded.

A model is always loaded in one worker, and spreads to others when requests find that one busy. Loads go to a worker
that is not serving, so there may be one more worker than there are requests running.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Protocol

from inferd.config import Config
from inferd.errors import ProcessError, UnavailableError, WithdrawnError
from inferd.planning.plan import StepReport
from inferd.runtime import messages
from inferd.runtime.child import ChildEndedError
from inferd.runtime.spawner import Spawner
from inferd.scheduling.cores import Cores
from inferd.scheduling.faults import BackOff
from inferd.scheduling.served import Phase, ServedModel
from inferd.scheduling.worker import Worker

_logger = logging.getLogger(__name__)

#: A worker that has run no request for so long is taken to be free for a load.
_QUIET_SECONDS = 5


class PoolListener(Protocol):
    def on_room(self) -> None:
        """A worker may have become free, or can now be started."""

    def on_death(self, worker: Worker, error: ChildEndedError) -> None: ...

    def on_crash(self, model: ServedModel, error: ProcessError) -> None:
        """A load of a model that is being served has failed."""


class WorkerPool:
    def __init__(self, spawner: Spawner, config: Config, cores: Cores, listener: PoolListener) -> None:
        self.config = config
        self._spawner, self._cores, self._listener = spawner, cores, listener
        #: Oldest first. Requests go to the first that fits, so that the others fall idle and retire.
        self.workers: list[Worker] = []
        #: By how they ended.
        self.deaths = Counter[str]()
        self._served: set[ServedModel] = set()
        #: Those whose last load was cut short by a kill from outside.
        self._interrupted: set[ServedModel] = set()
        self._back_off = BackOff()
        self._room = asyncio.Event()
        self._explaining = asyncio.Lock()
        self._may_lack_models = self._is_stopped = False

    def idle_with(self, model: ServedModel) -> Worker | None:
        return next((worker for worker in self.workers if worker.is_idle and worker.models.get(model)), None)

    async def add(self, model: ServedModel) -> None:
        """Returns once one worker has it warm. Raises `ProcessError`, after a second try if the worker died."""
        try:
            await self._load_in_spare(model)
        except ChildEndedError:
            await self._load_in_spare(model)

    def spread(self, model: ServedModel) -> None:
        """Begins to load it in one more worker, unless that is under way or there is none to spare."""
        if not any(worker.models.get(model) is False for worker in self.workers) and (worker := self._spare_for(model)):
            self._load_behind(worker, model)

    async def evict(self, model: ServedModel) -> None:
        """From every worker, after what each is doing. The model must not be open."""
        self._served.discard(model)
        self._interrupted.discard(model)

        def unload_from(worker: Worker) -> "asyncio.Task[None]":
            async def unload() -> None:
                if worker.models.pop(model, False):
                    await worker.tell(messages.Unload(model.id))

            return worker.start(unload)

        await asyncio.shield(asyncio.gather(*(unload_from(each) for each in self.workers if model in each.models)))

    def keep_loaded(self, model: ServedModel) -> None:
        """From now on, it is loaded again if the workers that have it die."""
        self._served.add(model)
        self._restore()

    def forget(self, worker: Worker, model: int, sequence: messages.SequenceId) -> None:
        worker.start(lambda: worker.tell(messages.Forget(model, sequence)))

    async def explain(self, model: ServedModel, method: str) -> list[StepReport]:
        """One at a time, so that a client which polls cannot occupy the workers."""
        async with self._explaining:
            if model.phase is Phase.CLOSED:
                raise WithdrawnError
            holders = [worker for worker in self.workers if model in worker.models]
            if not holders or model.phase is Phase.PAUSED:
                raise UnavailableError(f"model '{model.name}' is being loaded again")
            worker = max(holders, key=lambda worker: worker.served_at)  # it knows the sizes that depend on data
            request = messages.Explain(model.id, method, model.last_shapes.get(method))
            seconds = self.config.repository.compile_timeout
            reply = await asyncio.shield(worker.start(lambda: worker.call(request, messages.Explained, seconds)))
            return reply.steps

    def retire_idle(self, now: float, with_state: Collection[Worker]) -> None:
        """Models that only such a worker has move to the oldest worker first, if that is not serving."""
        for worker in reversed(self.workers[1:]):
            is_unused = worker.is_idle and now - worker.active_at > self.config.scheduler.worker_idle_timeout
            if not is_unused or worker in with_state:
                continue
            oldest, *_ = rest = [other for other in self.workers if other is not worker]
            only_here = [model for model in worker.models if not any(other.models.get(model) for other in rest)]
            if not only_here:
                self.workers.remove(worker)
                worker.close()
            elif oldest.is_idle and now - oldest.served_at > _QUIET_SECONDS and now >= self._back_off.not_before:
                for model in self._served.intersection(only_here):
                    self._load_behind(oldest, model)

    async def stop(self) -> None:
        self._is_stopped = True
        for worker in list(self.workers):
            await worker.stop()

    async def _load_in_spare(self, model: ServedModel) -> None:
        while (worker := self._spare_for(model)) is None:
            self._room.clear()
            await self._room.wait()
        await asyncio.shield(self._start_load(worker, model))

    def _spare_for(self, model: ServedModel) -> Worker | None:
        """Where a load delays the fewest requests."""
        if (now := time.monotonic()) < self._back_off.not_before or self._is_stopped:
            return None
        idle = [worker for worker in self.workers if worker.is_idle and model not in worker.models]
        if quiet := [worker for worker in idle if now - worker.served_at > _QUIET_SECONDS]:
            return quiet[0]
        if len(self.workers) <= self._cores.capacity:
            try:
                self.workers.append(Worker(self._spawner, self._on_room, self._on_death))
            except OSError as error:
                _logger.warning("cannot start a worker: %s", error.strerror)
                self._pause()
            else:
                return self.workers[-1]
        return min(idle, key=lambda worker: worker.served_at, default=None)

    def _start_load(
        self, worker: Worker, model: ServedModel, on_end: Callable[[ProcessError | None], None] | None = None
    ) -> "asyncio.Task[None]":
        """The task raises a failure only if there is no `on_end` to take it."""
        threads = model.description.cpu_limits.most_threads(self._cores.topology)
        cpus = self._cores.topology.within(model.description.cpu_limits.cpus)[0]
        try_batches = model.settings.max_batch > 1 and not model.batching
        request = messages.Load(model.id, model.settings, threads, cpus, model.last_shapes, try_batches)

        async def load() -> None:
            try:
                seconds = self.config.repository.compile_timeout
                model.batching |= (await worker.call(request, messages.Loaded, seconds, [model.descriptor])).batching
            except ProcessError as error:
                worker.models.pop(model, None)
                if not on_end:
                    raise
                on_end(error)
            else:
                worker.models[model] = True
                if on_end:
                    on_end(None)

        worker.models[model] = False
        return worker.start(load)

    def _load_behind(self, worker: Worker, model: ServedModel) -> None:
        def on_end(error: ProcessError | None) -> None:
            if model in self._interrupted:
                self._interrupted.remove(model)
                if not error:
                    model.crashes.pardon()
            if isinstance(error, ChildEndedError):
                self._interrupted.update([model] * error.was_from_outside)
                self._listener.on_crash(model, error)
            elif error:
                _logger.warning("%s: one more worker cannot load it: %s", model.name, error)
                self._pause()
                if not any(other.models.get(model) for other in self.workers):
                    self._listener.on_crash(model, error)

        self._start_load(worker, model, on_end)

    def _restore(self) -> None:
        """One at a time, so that they gather in one worker and requests can get between."""
        lacking = self._served.difference(model for each in self.workers for model, has in each.models.items() if has)
        self._may_lack_models = bool(lacking)
        if not any(False in worker.models.values() for worker in self.workers):
            for model in [model for model in lacking if model.phase is Phase.OPEN][:1]:
                self.spread(model)

    def _on_room(self) -> None:
        if not self._is_stopped:
            self._room.set()
            self._listener.on_room()
            if self._may_lack_models:
                self._restore()

    def _on_death(self, worker: Worker, error: ChildEndedError) -> None:
        _logger.warning("%s", error)
        self.deaths[error.cause] += 1
        self.workers.remove(worker)
        worker.close()
        self._may_lack_models = True
        self._listener.on_death(worker, error)
        self._pause(time.monotonic() - worker.started_at)

    def _pause(self, lifetime: float = 0) -> None:
        self._back_off.fail(now := time.monotonic(), lifetime)
        # The loop's clock is coarser than ours.
        asyncio.get_running_loop().call_later(self._back_off.not_before - now + 0.002, self._on_room)
