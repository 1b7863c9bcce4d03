"""Takes requests from their queues to workers, and brings back their answers."""

import asyncio
import time
from functools import partial

from inferd.errors import ProcessError
from inferd.graph import InferdError
from inferd.ipc import messages
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.batches import Batch, joined_inputs, joined_shapes, split_outputs
from inferd.scheduling.coalescing import Coalescer
from inferd.scheduling.cores import Cores
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.recovery import DAMAGED, Recovery
from inferd.scheduling.requests import Inference
from inferd.scheduling.selector import Assignment, WorkerSelector
from inferd.scheduling.state import SequenceState
from inferd.scheduling.tickets import QueuedRequest


class Dispatcher:
    """Starts each batch for which the `WorkerSelector` finds a worker, and holds its cores until the run has ended."""

    def __init__(
        self,
        backlog: Backlog,
        selector: WorkerSelector,
        cores: Cores,
        sequences: SequenceState,
        devices: DeviceRouter,
        recovery: Recovery,
    ) -> None:
        self._backlog = backlog
        self._queues = backlog.queues
        self._selector = selector
        self._cores = cores
        self._sequences = sequences
        self._devices = devices
        self._recovery = recovery
        self._coalescer = Coalescer(self.dispatch)
        self._is_scheduled = False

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
        while self._queues and not self._selector.is_full:
            now = time.monotonic()
            if not any(self._try_to_start(batch, now) for batch in self._queues.candidates(now)):
                return

    def _try_to_start(self, batch: Batch, now: float) -> bool:
        """Returns whether the queues may have changed."""
        head = batch[0]
        version = head.version
        if abandoned := [each for each in batch if each.outcome.done()]:
            for each in abandoned:
                self._backlog.dismiss(each)
            return True
        if head.is_bundled and self._coalescer.holds_back(batch, now):
            return False
        if self._recovery.finds_damage(version):
            return True
        assignment = self._selector.select(batch)
        if not assignment:
            return False
        try:
            turn = self._sequences.begin(head, assignment.replica) if head.sequence else None
        except InferdError as error:
            return self._backlog.dismiss(head, error)
        self._queues.take(batch, now)
        if head.is_bundled:
            self._coalescer.note_start(batch, now)
        if assignment.grant:
            self._cores.take(assignment.grant)
        else:
            self._devices.note_start(version)
        assignment.worker.start(partial(self._run, assignment, batch, turn))
        return True

    async def _run(self, assignment: Assignment, batch: Batch, turn: messages.Turn | None) -> None:
        version = batch[0].version
        has_succeeded = False
        try:
            await self._exchange(assignment, batch, turn)
            has_succeeded = True
        except Exception as error:
            self._recovery.after_failure(assignment.replica, batch, error)
        finally:
            now = time.monotonic()
            assignment.worker.note_served(now)
            if turn:
                self._sequences.finish(version, turn, has_succeeded, now)
            self._queues.finish(batch)
            self._coalescer.note_end(batch)
            if assignment.grant:
                self._cores.release(assignment.grant)
            else:
                self._devices.note_end(version)

    async def _exchange(self, assignment: Assignment, batch: Batch, turn: messages.Turn | None) -> None:
        plan, worker, grant = assignment
        head = batch[0]
        version = head.version
        method = head.request.method
        started = time.monotonic()
        threads = len(grant.cores) if grant else 1
        runs = len(batch) if head.is_bundled else 1

        wanted = []
        if head.request.picture:
            await worker.set_up_pictures(plan, method, head.request.picture.setup)
            wanted = [each.request.picture.wanted for each in batch if each.request.picture]
        slots = await worker.inputs.gather(joined_inputs(batch))
        message = messages.Infer(plan.id, method, slots, runs, turn, threads, grant.allowed if grant else (), wanted)
        reply = await worker.call(message, messages.Inferred, version.settings.hang_timeout)
        if plan.is_damaged:
            raise ProcessError(DAMAGED)
        outputs = await split_outputs(batch, worker.outputs.read(reply.outputs))

        seconds = sum(reply.seconds.values())
        version.recent.add(method, joined_shapes(batch), seconds / runs)
        version.note_success()
        shares = {driver: spent / len(batch) for driver, spent in reply.seconds.items()}
        for position, each in enumerate(batch):
            if not each.outcome.done():
                picture = reply.pictures[position] if wanted else None
                waited = started - each.request.arrived
                leads_run = each.is_bundled or each is head
                each.outcome.set_result(Inference(outputs[position], picture, waited, shares, threads, leads_run))

        if version.device_plan and runs == 1:
            # The CPU counts as if it had had all its threads, so that a busy one does not make the device look fast.
            share = threads / version.description.cpu_limits.max_threads(self._cores.topology)
            self._devices.follow_run(batch, seconds * share if grant else None)
