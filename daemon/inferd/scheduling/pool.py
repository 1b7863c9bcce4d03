"""The worker processes, and which models each has loaded.

A model is always loaded in one worker, and spreads to others when requests find that one busy. Loads go to a worker
that is not serving, so there may be one more worker than there are requests running.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Protocol

from inferd.config import Config
from inferd.errors import ProcessError, UnavailableError, WithdrawnError
from inferd.ipc import messages
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.planning.plan import StepReport
from inferd.scheduling.cores import Cores
from inferd.scheduling.faults import BackOff
from inferd.scheduling.sequences import OpenSequence
from inferd.scheduling.served import Phase, ServedModel
from inferd.scheduling.timers import call_at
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
        self._spawner = spawner
        self._cores = cores
        self._listener = listener
        #: Oldest first. Requests go to the first that fits, so that the others fall idle and retire.
        self.workers: list[Worker] = []
        #: By how they ended.
        self.deaths = Counter[str]()
        self._last_death: ChildEndedError | None = None
        self._served: set[ServedModel] = set()
        self._back_off = BackOff()
        self._room = asyncio.Event()
        self._explaining = asyncio.Lock()
        self._may_lack_models = self._is_stopped = False

    @property
    def capacity(self) -> int:
        """How many requests can run at once."""
        return self._cores.capacity

    def idle_with(self, model: ServedModel) -> Iterator[Worker]:
        return (worker for worker in self.workers if worker.is_idle and worker.models.get(model))

    async def add(self, model: ServedModel) -> None:
        """Returns once one worker has it warm. Raises `ProcessError`, after a second try if the worker died."""
        try:
            await self._load_in_spare(model)
        except ChildEndedError:
            await self._load_in_spare(model)

    def spread(self, model: ServedModel) -> bool:
        """Begins to load it in one more worker, unless that is under way. False if there is none to spare."""
        if any(worker.models.get(model) is False for worker in self.workers):
            return True
        if worker := self._spare_for(model):
            self._load_behind(worker, model)
        return worker is not None

    async def evict(self, model: ServedModel) -> None:
        """From every worker, after what each is doing. The model must not be open."""
        self._served.discard(model)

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

    def forget(self, sequences: Iterable[OpenSequence[Worker]]) -> None:
        for sequence in sequences:
            sequence.worker.start(partial(sequence.worker.tell, messages.Forget(sequence.model, sequence.id)))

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
            elif oldest.is_idle and now - oldest.served_at > _QUIET_SECONDS:
                for model in self._served.intersection(only_here):
                    if model.phase is Phase.OPEN and now >= model.back_off.not_before:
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
        if (now := time.monotonic()) < model.back_off.not_before or self._is_stopped:
            return None
        idle = [worker for worker in self.workers if worker.is_idle and model not in worker.models]
        if quiet := [worker for worker in idle if now - worker.served_at > _QUIET_SECONDS]:
            return quiet[0]
        if self._may_grow():
            if now >= self._back_off.not_before and (worker := self._start_worker()):
                return worker
            if model.phase is Phase.NEW:  # nothing waits for it, and it may be what kills them
                return None
        return min(idle, key=lambda worker: worker.served_at, default=None)

    def _may_grow(self) -> bool:
        return len(self.workers) <= self.capacity

    def _new_workers(self) -> list[Worker]:
        return Worker.in_one_process(self._spawner, "worker", 1, self._on_room, self._on_death)

    def _start_worker(self) -> Worker | None:
        try:
            self.workers += (started := self._new_workers())
        except OSError as error:
            _logger.warning("cannot start a worker: %s", error.strerror)
            self._pause(self._back_off)
            return None
        return started[0]

    def _start_load(
        self, worker: Worker, model: ServedModel, on_failure: Callable[[ProcessError], None] | None = None
    ) -> "asyncio.Task[None]":
        """The task raises a failure only if there is no `on_failure` to take it."""
        threads = model.description.cpu_limits.max_threads(self._cores.topology)
        cpus = self._cores.topology.within(model.description.cpu_limits.cpus)[0]
        cache = messages.CacheFolder.of(self.config)
        request = messages.Load(model.id, model.settings, cache, threads, cpus, model.last_shapes)

        async def load() -> None:
            try:
                seconds = self.config.repository.compile_timeout
                await worker.call(request, messages.Done, seconds, [model.descriptor])
            except ProcessError as error:
                worker.models.pop(model, None)
                if not on_failure:
                    raise
                on_failure(error)
            else:
                worker.models[model] = True
                model.back_off = BackOff()

        worker.models[model] = False
        return worker.start(load)

    def _load_behind(self, worker: Worker, model: ServedModel) -> None:
        def on_failure(error: ProcessError) -> None:
            self._pause(model.back_off)
            if not (has_died := isinstance(error, ChildEndedError)):
                _logger.warning("%s: one more worker cannot load it: %s", model.name, error)
            if has_died or not any(other.models.get(model) for other in self.workers):
                self._listener.on_crash(model, error)

        self._start_load(worker, model, on_failure)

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
        if error is not self._last_death:  # the lanes of one process die as one
            _logger.warning("%s", error)
            self.deaths[error.cause] += 1
            self._last_death = error
        self.workers.remove(worker)
        worker.close()
        self._may_lack_models = True
        self._listener.on_death(worker, error)
        self._pause(self._back_off, time.monotonic() - worker.started_at)
        # Others may have died with it, and a request must not spend its one retry on them.
        for other in self.workers:
            other.start(partial(other.tell, messages.Ping()))

    def _pause(self, back_off: BackOff, lifetime: float = 0) -> None:
        back_off.fail(time.monotonic(), lifetime)
        call_at(back_off.not_before, self._on_room)
