"""Takes each request from its queue to a worker, and brings back its answer or the reason why there is none."""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from inferd.config import Config
from inferd.errors import BadRequestError, DeadlineError, DroppedError, ProcessError, WithdrawnError
from inferd.graph import InferdError
from inferd.ipc import messages
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.machine.cpus import Topology
from inferd.scheduling.cores import Cores
from inferd.scheduling.faults import CRASH_WINDOW_SECONDS
from inferd.scheduling.jobs import Inference, Job, Request, joined_inputs, joined_kind, split_outputs
from inferd.scheduling.lanes import LanePool
from inferd.scheduling.offloading import Offloader
from inferd.scheduling.pool import WorkerPool
from inferd.scheduling.queues import Queues
from inferd.scheduling.seating import Seat, Seating
from inferd.scheduling.sequences import Sequences
from inferd.scheduling.served import Phase, ServedModel
from inferd.scheduling.timers import call_at
from inferd.scheduling.worker import Worker

_logger = logging.getLogger(__name__)

_DAMAGED = "the model's file in the cache was written to"


class Dispatcher:
    def __init__(self, spawner: Spawner, config: Config, topology: Topology) -> None:
        self.cores = Cores(topology, config.scheduler.worker_count)
        self.pool = WorkerPool(spawner, config, self.cores, self)
        self.lanes = LanePool(spawner, config, self.cores, self)
        self._queues = Queues[Job]()
        self._unanswered: set[Job] = set()
        #: By model name. A table outlives its model, since it knows which sequences were lost.
        self.sequences: dict[str, Sequences[Worker]] = defaultdict(Sequences)
        self.offloader = Offloader(self.lanes, self._on_device_left)
        self._seating = Seating(self.cores, self.pool, self.lanes, self.offloader, self._queues, self.sequences)
        self._progress = asyncio.Event()
        self._is_gathering = False
        self.lowest_priority_served = math.inf
        self.retries = 0
        #: Called with a model that has been closed because it keeps killing workers, and with the reason.
        self.on_set_aside: Callable[[ServedModel, str], None] = lambda model, reason: None
        #: Called with a model that has been paused because its plan file was written to.
        self.on_damaged: Callable[[ServedModel], None] = lambda model: None

    def waiting(self, model: ServedModel) -> int:
        return self._queues.waiting(model)

    def check_room(self, model: ServedModel) -> None:
        """For a refusal before the body is read. A full queue of frames may still take a newer one."""
        if model.settings.queue != "newest":
            self._check_length(model)

    async def infer(self, model: ServedModel, request: Request) -> Inference:
        """Raises `WithdrawnError` if the model stops serving first; the caller then asks what serves in its place."""
        self._enqueue(job := Job.of(model, request))
        timers = []
        if job.timeout:
            timers.append(call_at(request.arrived + job.timeout, lambda: self._leave(job, DeadlineError(job.timeout))))
        if model.settings.batch_delay and job.batchable and not job.is_bundled:
            timers.append(call_at(job.batchable.due, self.on_room))
        self._unanswered.add(job)
        try:
            return await job.outcome
        except asyncio.CancelledError:
            self._leave(job)
            raise
        except Exception:
            job.let_go()
            raise
        finally:
            self._unanswered.remove(job)
            for timer in timers:
                timer.cancel()

    def pool_of(self, plan: ServedModel) -> WorkerPool:
        return self.lanes if plan.description.needs_device else self.pool

    async def load(self, model: ServedModel, twin: ServedModel | None) -> None:
        """Returns once it is warm: its second plan if it has one that loads, or else its own. Raises `ProcessError`."""
        if not (twin and await self.offloader.adopt(model, twin)):
            await self.pool_of(model).add(model)

    def open(self, model: ServedModel) -> None:
        model.phase = Phase.OPEN
        if twin := model.offload.twin:
            twin.phase = Phase.OPEN
            self.lanes.keep_loaded(twin)
        self.pool_of(model.resident).keep_loaded(model.resident)
        self.on_room()

    async def pause(self, model: ServedModel) -> None:
        """Frees its memory. Its requests wait until it is opened again, or retired."""
        if model.phase is Phase.OPEN:
            model.phase = Phase.PAUSED
        await self._evict(model)

    async def retire(self, model: ServedModel) -> None:
        """An open model first finishes the requests that it has. No new ones may follow."""
        while model.phase is Phase.OPEN and (self._queues.waiting(model) or self._queues.running(model)):
            self._progress.clear()
            await self._progress.wait()
        self._close(model)
        await self.offloader.release(model)
        await self._evict(model)
        model.close()

    def shed(self, lowest_priority_served: float) -> None:
        self.lowest_priority_served = lowest_priority_served
        self._turn_away(lambda job: job.priority > lowest_priority_served, self._too_hot)
        self.on_room()

    def give_up(self, reason: str) -> None:
        """Fails every request, also those that are running."""
        for job in self._unanswered:
            self._dismiss(job)
            job.fail(DroppedError("stopping", reason))

    def tidy(self) -> None:
        """For calling now and then: expires sequences and retires idle workers."""
        now = time.monotonic()
        for name, table in self.sequences.items():
            if table:
                self.pool.forget(table.expire(now, self.pool.config.settings_for(name).sequence_timeout))
        for pool in (self.pool, self.lanes):
            pool.retire_idle(now, self._seating.sequences_by_worker())

    async def stop(self) -> None:
        for pool in (self.pool, self.lanes):
            await pool.stop()

    def on_room(self) -> None:
        self._is_gathering = False
        while self._queues and not self._seating.is_full:
            now = time.monotonic()
            if not any(self._start(batch, now) for batch in self._queues.candidates(now)):
                return

    def on_death(self, worker: Worker, error: ChildEndedError) -> None:
        for table in self.sequences.values():
            table.lose(lambda sequence: sequence.worker is worker, str(error))

    def on_crash(self, model: ServedModel, error: ProcessError, is_second: bool = False) -> None:
        if model in self.offloader.owners:
            self.offloader.give_up(model, error)
            return
        if model.phase is not Phase.OPEN or self._pause_if_damaged(model):
            return
        was_kill = isinstance(error, ChildEndedError) and error.was_from_outside
        if (count := model.crashes.add(time.monotonic(), was_kill, is_second)) >= model.settings.max_crashes:
            self._close(model)
            self.on_set_aside(
                model, f"set aside after it failed {count} workers in {CRASH_WINDOW_SECONDS} s; the last time, {error}"
            )

    def _enqueue(self, job: Job) -> None:
        if job.priority > self.lowest_priority_served:
            raise self._too_hot()
        if older := self._queues.supersede(job):
            older.fail(DroppedError("superseded", 'a newer frame has taken its place (queue = "newest")'))
        else:
            self._check_length(job.model)
            self._queues.push(job)
        if not (job.is_bundled and self._queues.running(job.model)):
            self.on_room()
        elif not self._is_gathering:  # others may have arrived with it
            self._is_gathering = True
            asyncio.get_running_loop().call_soon(self.on_room)

    def _start(self, batch: list[Job], now: float) -> bool:
        """Whether the queues have changed."""
        head = batch[0]
        model = batch[0].model
        if gone := [job for job in batch if job.outcome.done()]:
            return any([self._dismiss(job) for job in gone])  # noqa: C419 (all of them)
        if model.phase is not Phase.OPEN or self._pause_if_damaged(model):
            return False
        if (twin := model.offload.twin) and twin.is_damaged:
            self.offloader.give_up(twin, ProcessError(_DAMAGED))
        if not (seat := self._seating.find(batch)):
            return False
        try:
            sequence = head.request.wishes.sequence if head.sequence else None
            limit = model.settings.max_sequences
            turn = self.sequences[model.name].begin(model.id, sequence, seat.worker, limit) if sequence else None
        except InferdError as error:
            return self._dismiss(head, error)
        self._queues.take(batch, now)
        if seat.grant:
            self.cores.take(seat.grant)
        else:
            self.offloader.running[model] += 1
        seat.worker.start(partial(self._run, seat, batch, turn))
        return True

    async def _run(self, seat: Seat, batch: list[Job], turn: messages.Turn | None) -> None:
        model = batch[0].model
        succeeded = False
        try:
            await self._exchange(seat, batch, turn)
            succeeded = True
        except Exception as error:
            if seat.plan is model or isinstance(error, BadRequestError):
                self._recover(batch, error)
            else:
                self._leave_device(seat.plan, batch, error)
        finally:
            seat.worker.served_at = now = time.monotonic()
            if turn:
                self.pool.forget(self.sequences[model.name].finish(model.id, turn, succeeded, now))
            self._queues.finish(batch)
            if seat.grant:
                self.cores.release(seat.grant)
            else:
                self.offloader.running -= Counter([model])
            self._progress.set()

    async def _exchange(self, seat: Seat, batch: list[Job], turn: messages.Turn | None) -> None:
        plan, worker, grant = seat
        model = batch[0].model
        started = time.monotonic()
        method = batch[0].request.method
        inputs = joined_inputs(batch)
        threads, cpus = (len(grant.cores), grant.allowed) if grant else (1, ())
        runs = len(batch) if batch[0].is_bundled else 1
        request = messages.Infer(model.id, method, await worker.inputs.gather(inputs), runs, turn, threads, cpus)
        reply = await worker.call(request, messages.Inferred, model.settings.hang_timeout)
        if self._pause_if_damaged(model) if plan is model else plan.is_damaged:
            raise ProcessError(_DAMAGED)
        if (parts := await split_outputs(batch, worker.outputs.read(reply.outputs))) is None:
            raise BadRequestError("the outputs do not have the batch's rows")
        model.note_run(
            method, [value.shape for value in inputs[: len(inputs) // runs]], sum(reply.seconds.values()) / runs
        )
        shares = {driver: seconds / len(batch) for driver, seconds in reply.seconds.items()}
        for job, outputs in zip(batch, parts, strict=True):
            if not job.outcome.done():
                waited = started - job.request.arrived
                job.outcome.set_result(Inference(outputs, waited, shares, threads, job.is_bundled or job is batch[0]))
        model.crashes.note_success()
        if model.offload.twin and runs == 1:
            # As if it had had all its threads, so that a busy CPU does not make the device look fast.
            share = threads / model.description.cpu_limits.max_threads(self.cores.topology)
            self.offloader.follow(
                model, joined_kind(batch), inputs, sum(reply.seconds.values()) * share if grant else None
            )

    def _leave_device(self, twin: ServedModel, batch: Sequence[Job], error: Exception) -> None:
        """No request fails for a device's fault. One of a sequence then learns that its state is gone."""
        self.offloader.give_up(twin, error)
        self.retries += sum(map(self._run_again, reversed(batch)))

    def _on_device_left(self, model: ServedModel) -> None:
        if model.name in self.sequences:
            self.sequences[model.name].lose(
                lambda each: each.model == model.id and each.worker in self.lanes.workers, "the model left its device"
            )
        if model.phase is Phase.OPEN:
            self.open(model)

    def _recover(self, batch: Sequence[Job], error: Exception) -> None:
        """The requests of a batch are tried again one by one, so that each gets only its own error."""
        model = batch[0].model
        has_died = isinstance(error, ChildEndedError)
        # A model that cannot leave its device is set aside if that keeps failing.
        if isinstance(error, ProcessError) and (has_died or model.description.needs_device):
            self.on_crash(model, error, batch[0].has_been_retried)
        for job in reversed(batch):
            may_retry = (has_died or len(batch) > 1 or model.is_damaged) and not (job.has_been_retried or job.sequence)
            if not may_retry:
                job.fail(error)
            elif self._run_again(job):
                job.has_been_retried = has_died
                job.batchable = None
                self.retries += has_died

    def _run_again(self, job: Job) -> bool:
        if job.model.phase is Phase.CLOSED:
            job.fail(WithdrawnError())
        elif job.timeout and time.monotonic() > job.request.arrived + job.timeout:
            job.fail(DeadlineError(job.timeout))
        if is_wanted := not job.outcome.done():
            self._queues.push(job, at_front=True)
        return is_wanted

    def _dismiss(self, job: Job, error: Exception | None = None) -> bool:
        """False if it is not waiting. One that is running is never cut short."""
        if was_waiting := self._queues.remove(job):
            self._progress.set()
            if error:
                job.fail(error)
        return was_waiting

    def _turn_away(self, is_meant: Callable[[Job], bool], error: Callable[[], Exception]) -> None:
        for job in filter(is_meant, self._queues):
            self._dismiss(job, error())

    def _leave(self, job: Job, error: Exception | None = None) -> None:
        if self._dismiss(job, error):
            self.on_room()  # those behind it may not have to wait for what it did

    def _close(self, model: ServedModel) -> None:
        model.phase = Phase.CLOSED
        self._turn_away(lambda job: job.model is model, WithdrawnError)
        self._progress.set()

    def _pause_if_damaged(self, model: ServedModel) -> bool:
        if (is_damaged := model.is_damaged) and model.phase is Phase.OPEN:
            _logger.warning("%s: its file in the cache has been written to; loading it again", model.name)
            model.phase = Phase.PAUSED
            self._progress.set()
            self.on_damaged(model)
        return is_damaged

    async def _evict(self, model: ServedModel) -> None:
        if twin := model.offload.twin:
            twin.phase = Phase.PAUSED
            await self.lanes.evict(twin)
        await self.pool_of(model).evict(model)
        if model.name in self.sequences:
            self.sequences[model.name].lose(lambda sequence: sequence.model == model.id, "the model was replaced")

    def _check_length(self, model: ServedModel) -> None:
        if self._queues.waiting(model) >= (limit := model.settings.max_queue):
            raise DroppedError("queue_full", f"{limit} requests are waiting for '{model.name}' (max_queue)")

    def _too_hot(self) -> DroppedError:
        return DroppedError(
            "heat",
            f"the board is too hot for priorities past {self.lowest_priority_served} (scheduler.max_temperature)",
        )
