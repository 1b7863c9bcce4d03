"""Takes requests from their queues to workers, and brings back their answers."""

import asyncio
import logging
import time
from functools import partial

from inferd.errors import ProcessError
from inferd.graph import InferdError
from inferd.ipc import messages
from inferd.planning.verdict import Cause, HalfVerdict
from inferd.repository.version import Version
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.batches import Batch, count_runs, joined_inputs, joined_pictures, joined_shapes, split_outputs
from inferd.scheduling.coalescing import Coalescer
from inferd.scheduling.cores import LONG_RUN_SECONDS, Run, level_of
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.open_tasks import OpenTask
from inferd.scheduling.preemption import Preemptor
from inferd.scheduling.recovery import DAMAGED, Recovery
from inferd.scheduling.requests import Inference
from inferd.scheduling.run_memory import RunMemory
from inferd.scheduling.selector import Assignment, WorkerSelector
from inferd.scheduling.state import SequenceState
from inferd.scheduling.tickets import QueuedRequest
from inferd.scheduling.worker import Worker
from inferd.timers import call_at

_logger = logging.getLogger(__name__)


class Dispatcher:
    """Starts each batch for which the `WorkerSelector` finds a worker, and holds its cores until the run has ended."""

    def __init__(
        self,
        backlog: Backlog,
        selector: WorkerSelector,
        preemptor: Preemptor,
        memory: RunMemory,
        sequences: SequenceState,
        devices: DeviceRouter,
        recovery: Recovery,
    ) -> None:
        self._backlog = backlog
        self._queues = backlog.queues
        self._selector = selector
        self._preemptor = preemptor
        self._memory = memory
        self._sequences = sequences
        self._devices = devices
        self._recovery = recovery
        self._coalescer = Coalescer(self.dispatch)
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None

    def notice(self, queued: QueuedRequest) -> None:
        """Dispatches for a request that has just been queued."""
        if queued.is_bundled and self._queues.running(queued.version):
            self.dispatch_soon()  # Others may have arrived with it.
        else:
            self.dispatch()

    def dispatch_soon(self) -> None:
        """Dispatches once the event loop has done what it is busy with."""
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self.dispatch)

    def dispatch(self) -> None:
        """Starts all that can start now."""
        self._is_scheduled = False
        while self._queues:
            now = time.monotonic()
            candidates = () if self._selector.is_full(now) else self._queues.candidates(now)
            if not any(self._try_to_start(batch, now) for batch in candidates):
                self._look_again_later(now)
                return

    def _look_again_later(self, now: float) -> None:
        """A model that has no run may displace another's, once that has turned out to be long."""
        if not self._timer and not all(self._queues.running(version) for version, _ in self._queues.kinds()):
            self._timer = call_at(now + LONG_RUN_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.dispatch()

    def _try_to_start(self, batch: Batch, now: float) -> bool:
        """Returns whether the queues may have changed."""
        head = batch[0]
        version = head.version
        if abandoned := [each for each in batch if each.outcome.done()]:
            for each in abandoned:
                self._backlog.dismiss(each)
            return True
        task = head.request.task
        if task and task.loss:
            return self._backlog.dismiss(head, task.loss)
        if head.is_bundled and self._coalescer.holds_back(batch, now):
            return False
        if self._recovery.finds_damage(version):
            return True
        assignment = self._selector.select(batch, now)
        if not assignment:
            return False
        try:
            if not self._memory.admit(batch, assignment.replica):
                return False
            turn = self._sequences.begin(head, assignment.replica) if head.sequence and not task else None
        except InferdError as error:
            return self._backlog.dismiss(head, error)
        if task:
            self._sequences.tasks.settle_in(task, assignment.replica)
        self._queues.take(batch, now)
        if head.is_bundled:
            self._coalescer.note_start(batch, now)
        self._start(assignment, batch, turn, now)
        return True

    def _start(self, assignment: Assignment, batch: Batch, turn: messages.Turn | None, now: float) -> None:
        head = batch[0]
        worker = assignment.worker
        run = None
        if assignment.grant:
            is_quick = head.is_bundled or (len(batch) == 1 and head.is_quick)
            run = Run(head.version, level_of(head.priority), assignment.grant, now, is_quick)
            self._preemptor.begin(run, worker.child)
        else:
            self._devices.note_start(head.version)
        stop = partial(_stop_if_abandoned, worker, batch)
        for each in batch:
            each.on_abandoned = stop
        worker.note_start()
        worker.start(partial(self._run, assignment, batch, turn, run))

    async def _run(self, assignment: Assignment, batch: Batch, turn: messages.Turn | None, run: Run | None) -> None:
        version = batch[0].version
        task = batch[0].request.task
        has_succeeded = False
        try:
            await (self._advance(assignment, batch[0], task) if task else self._exchange(assignment, batch, turn))
            has_succeeded = True
        except Exception as error:
            if task:
                self._sequences.tasks.note_failure(task)
            self._recovery.after_failure(assignment.replica, batch, error)
        finally:
            now = time.monotonic()
            for each in batch:
                each.on_abandoned = None
            assignment.worker.note_served(now)
            self._selector.residency.note_use(version, now)
            if turn:
                self._sequences.finish(version, turn, has_succeeded, now)
            self._queues.finish(batch)
            self._coalescer.note_end(batch)
            if run:
                self._preemptor.end(run)
            else:
                self._devices.note_end(version)

    async def _exchange(self, assignment: Assignment, batch: Batch, turn: messages.Turn | None) -> None:
        plan, worker, grant = assignment
        head = batch[0]
        version = head.version
        method = head.request.method
        started = time.monotonic()
        threads = len(grant.cores) if grant else 1
        runs = count_runs(batch)

        if head.request.picture:
            await worker.set_up_pictures(plan, method, head.request.picture.setup)
        slots = await worker.inputs.gather(joined_inputs(batch))
        cpus = grant.allowed if grant else ()
        pictures = joined_pictures(batch)
        message = messages.Infer(plan.id, method, slots, runs, turn, threads, cpus, pictures, _half_dropped(version))
        on_ask = partial(self._memory.answer, batch, assignment.replica)
        reply = await worker.call(message, messages.Inferred, version.settings.hang_timeout, on_ask=on_ask)
        if plan.is_damaged:
            raise ProcessError(DAMAGED)
        outputs = await split_outputs(batch, worker.outputs.read(reply.outputs))

        seconds = sum(reply.seconds.values())
        version.recent.add(method, joined_shapes(batch), seconds / runs)
        version.note_success()
        if reply.half_precision:
            _follow_half_precision(version, reply.half_precision)
        shares = {driver: spent / len(batch) for driver, spent in reply.seconds.items()}
        for position, each in enumerate(batch):
            if not each.outcome.done():
                found = reply.pictures if len(batch) == 1 else reply.pictures[position : position + 1]
                waited = started - each.request.arrived
                leads_run = each.is_bundled or each is head
                each.outcome.set_result(Inference(outputs[position], found, waited, shares, threads, leads_run))

        if version.device_plan and (runs == 1 or not head.is_bundled):
            # The CPU counts as if it had had all its threads, so that a busy one does not make the device look fast.
            share = threads / version.description.cpu_limits.max_threads(self._selector.cores.topology)
            self._devices.follow_run(batch, seconds / runs * share if grant else None)

    async def _advance(self, assignment: Assignment, queued: QueuedRequest, task: OpenTask) -> None:
        plan, worker, grant = assignment
        version = queued.version
        waited = time.monotonic() - queued.request.arrived
        threads = len(grant.cores) if grant else 1
        slots = await worker.inputs.gather(queued.request.inputs)
        request = None if task.is_under_way else task.request
        cpus = grant.allowed if grant else ()
        message = messages.Advance(plan.id, task.id, request, slots, threads, cpus, _half_dropped(version))
        on_ask = partial(self._memory.answer, [queued], assignment.replica)
        reply = await worker.call(message, messages.Advanced, version.settings.hang_timeout, on_ask=on_ask)
        if plan.is_damaged:
            raise ProcessError(DAMAGED)

        progress = reply.progress
        self._sequences.tasks.note_step(task, progress.is_last)
        version.recent.task_shapes |= progress.shapes
        version.note_success()
        if reply.half_precision:
            _follow_half_precision(version, reply.half_precision)
        if not queued.outcome.done():
            queued.outcome.set_result(Inference([], [], waited, progress.seconds, threads, True, progress.events))


def _half_dropped(version: Version) -> HalfVerdict | None:
    half = version.half_precision
    return half if half and half.is_final else None


def _follow_half_precision(version: Version, verdict: HalfVerdict) -> None:
    if version.note_half_precision(verdict) and verdict.cause is not Cause.CHECKING:
        level = logging.WARNING if verdict.cause in (Cause.WRONG, Cause.FAILED) else logging.INFO
        _logger.log(level, "%s: version %d is %s", *version.key, verdict)


def _stop_if_abandoned(worker: Worker, batch: Batch) -> None:
    if all(each.outcome.done() for each in batch):
        worker.stop_run()
