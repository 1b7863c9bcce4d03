"""A worker process: maps plans, keeps the state of sequences, and runs one request at a time.

The process that owns the devices has two workers. Each is a thread with a socket of its own.
"""

import gc
import logging
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from inferd import allowance
from inferd.driver import StoppedError
from inferd.errors import BadRequestError, TooLargeError
from inferd.graph import Array, InferdError, OperandError
from inferd.ipc import messages
from inferd.ipc.channel import Channel
from inferd.ipc.shared_memory import ControlBlock, TensorBuffer
from inferd.machine.cpus import confine_process
from inferd.machine.memory import PrivateMemory, keep_freed_blocks, trim_heap
from inferd.planning.plan_file import MappedPlan
from inferd.processes.array_allocator import announce_arrays
from inferd.processes.loaded_plan import LoadedPlan
from inferd.processes.meter import Meter
from inferd.runtime.executor import Executor
from inferd.runtime.preparations import WrongResultError
from inferd.tasks.vision.results import PictureResult
from inferd.tasks.vision.task import Batch

_logger = logging.getLogger(__name__)

#: While requests keep coming, the heap may keep this much of what they have freed, for the next to use.
_KEPT_HEAP_BYTES = 16 * 2**20


class _NoRoomForReplyError(Exception):
    """The front cannot take the outputs now."""


class _Worker:
    """Answers the front's messages. Only its own thread uses it."""

    def __init__(self, channel: Channel, memory: PrivateMemory, inputs: int, outputs: int) -> None:
        self._channel = channel
        self._control = ControlBlock(inputs)
        self._inputs = TensorBuffer(inputs)
        self._outputs = TensorBuffer(outputs)
        self._meter = Meter(memory, self._control, self._outputs, self._ask_for_memory)
        self._plans: dict[int, LoadedPlan] = {}
        #: The last message was for this plan, which is charged for the memory that it took.
        self._subject: LoadedPlan | None = None
        self._cpus: tuple[int, ...] = ()
        self._has_run_in_period = False
        self._resident_after_trim = 0
        allowance.listener.set(self._meter.reserve)
        announce_arrays()

    def answer(self, request: messages.AnyMessage, descriptors: list[int]) -> messages.AnyMessage:
        self._meter.begin()
        self._subject = self._plans.get(getattr(request, "plan", 0))
        try:
            reply = self._handle(request, descriptors)
        except Exception as error:
            is_refused = self._meter.has_refused or isinstance(error, _NoRoomForReplyError)
            reply = messages.Failed("refused", "") if is_refused else _failure(request, error)
        has_run = isinstance(reply, messages.Inferred | messages.Advanced)
        if has_run and self._meter.is_current and not self._meter.has_refused:
            assert self._subject
            self._subject.note_sizes()
        else:
            self._settle()
        return reply

    def follow_up(self) -> None:
        """Gives back what preparing for the last request has left behind. This follows the reply."""
        if self._subject and self._subject.has_new_preparations():
            self._subject.mapping.release_constants()
            trim_heap()
            self._subject.count(self._meter.settle())

    def _handle(self, request: messages.AnyMessage, descriptors: list[int]) -> messages.AnyMessage:
        match request:
            case messages.Infer():
                return self._infer(self._plans[request.plan], request)
            case messages.Advance():
                return self._advance(self._plans[request.plan], request)
            case messages.Abandon(plan, task) if plan in self._plans:
                self._plans[plan].tasks.drop(task)
            case messages.Check():
                return self._check(self._plans[request.plan], request)
            case messages.Load():
                self._load(request, descriptors)
                return self._holdings()
            case messages.Tidy(is_pressing):
                self._tidy(is_pressing)
                return self._holdings()
            case messages.SetUpPictures(plan, method, setup):
                signature = self._plans[plan].mapping.model.description.methods[method]
                self._plans[plan].vision_tasks[method, setup.source] = setup.task(signature)
                keep_freed_blocks()
            case messages.Explain(plan, method, shapes):
                return messages.Explained(self._plans[plan].executor.report(method, shapes))
            case messages.Forget(plan, sequence) if plan in self._plans:
                self._plans[plan].sequences.pop(sequence, None)
            case messages.Unload(plan):
                self._subject = None
                self._plans.pop(plan).tasks.close()
                _collect()
        return messages.Done()

    # Plans.

    def _load(self, request: messages.Load, descriptors: list[int]) -> None:
        if not descriptors:  # The kernel drops those that the receiver has no room for.
            raise InferdError("the worker has too many open files")
        self._move_to(request.cpus)
        try:
            mapping = MappedPlan(descriptors[0])
        except (OSError, ValueError) as error:
            raise InferdError(f"the worker cannot map the plan: {error}") from None
        mapping.read_ahead()
        cache = request.cache.open()

        def make_executor() -> Executor:
            executor = Executor(mapping.model, request.settings, request.max_threads, cache)
            executor.host.stop_flag = self._control.stop_flag
            return executor

        self._subject = plan = LoadedPlan(mapping, make_executor)
        if request.likely_shapes is not None:
            self._warm_up(plan, request.likely_shapes)
        self._plans[request.plan] = plan
        self._settle()

    def _warm_up(self, plan: LoadedPlan, likely_shapes: messages.LikelyShapes) -> None:
        """A plan that finds no memory for this is left to be prepared by its first request."""
        try:
            plan.executor.host.threads = 1  # Other workers may be serving.
            plan.executor.warm_up()
            self.follow_up()
            plan.held_at_rest = plan.held - plan.state_bytes
            if likely_shapes and not likely_shapes.items() <= plan.executor.warm_shapes.items():
                plan.executor.warm_up(likely_shapes)
        except MemoryError:
            if not self._meter.has_refused:
                raise

    # Runs.

    def _get_ready(self, plan: LoadedPlan, request: messages.Infer | messages.Advance) -> None:
        self._has_run_in_period = True
        self._move_to(request.cpus)
        plan.executor.host.threads = request.threads
        if request.half_dropped:
            plan.executor.drop_half_precision(request.half_dropped)

    def _advance(self, plan: LoadedPlan, request: messages.Advance) -> messages.Advanced:
        self._get_ready(plan, request)
        if request.request:
            with self._control.outside_model():
                plan.tasks.start(request.task, request.request, *self._inputs.read(request.inputs))
        try:
            progress = plan.tasks.advance(request.task, plan.executor, self._control.outside_model)
        except Exception:
            # After a refusal, the front sends the same message again. A first step then starts the task anew.
            if request.request or not self._meter.has_refused:
                plan.tasks.drop(request.task)
            raise
        return messages.Advanced(progress, plan.executor.half_precision)

    def _infer(self, plan: LoadedPlan, request: messages.Infer) -> messages.Inferred:
        self._get_ready(plan, request)
        inputs = self._inputs.read(request.inputs)
        if request.pictures:
            return self._run_on_pictures(plan, request, request.pictures, inputs)
        if request.runs > 1:
            return self._run_bundle(plan.executor, request, inputs)
        slots: list[messages.Slot] = []
        plan.run(request, inputs, lambda outputs: slots.extend(self._deliver(outputs)))
        return messages.Inferred(slots, dict(plan.executor.seconds), [], plan.executor.half_precision)

    def _run_bundle(self, executor: Executor, request: messages.Infer, inputs: list[Array]) -> messages.Inferred:
        outputs = list[Array]()
        seconds = defaultdict[str, float](float)
        each = len(inputs) // request.runs
        for run in range(request.runs):
            outputs += map(np.array, executor.run(request.method, inputs[run * each : (run + 1) * each]))
            for driver, spent in executor.seconds.items():
                seconds[driver] += spent
        return messages.Inferred(self._deliver(outputs), dict(seconds), [], executor.half_precision)

    def _deliver(self, outputs: Sequence[Array]) -> list[messages.Slot]:
        self._reserve_reply([(x.size, x.itemsize) for x in outputs])
        return self._outputs.write(outputs)

    def _reserve_reply(self, sizes: list[tuple[int, int]]) -> None:
        """A large reply is reserved before a sequence's state moves on, since it could not be refused afterwards."""
        is_large = sum(count * itemsize for count, itemsize in sizes) > messages.SMALL_REPLY_BYTES
        if is_large and not self._is_granted(messages.ReserveReply(sizes)):
            raise _NoRoomForReplyError

    def _run_on_pictures(
        self, plan: LoadedPlan, request: messages.Infer, pictures: messages.Pictures, sent: list[Array]
    ) -> messages.Inferred:
        task = plan.vision_tasks[request.method, pictures.source]
        slots: list[messages.Slot] = []
        results: list[PictureResult] = []
        seconds = defaultdict[str, float](float)

        def interpret(batch: Batch, outputs: list[Array]) -> None:
            with self._control.outside_model():
                answer = task.interpret(outputs, batch)
            results.extend(answer.results)
            if answer.tensors:
                slots.extend(self._deliver(answer.tensors))
            else:
                self._reserve_reply([(sum(result.estimated_bytes for result in results), 1)])

        batches = task.batches(sent, pictures.wanted)
        while batch := self._next_batch(batches):
            plan.run(request, batch.inputs, partial(interpret, batch))
            for driver, spent in plan.executor.seconds.items():
                seconds[driver] += spent
        return messages.Inferred(slots, dict(seconds), results, plan.executor.half_precision)

    def _check(self, plan: LoadedPlan, request: messages.Check) -> messages.Inferred:
        inputs = self._inputs.read(request.inputs)
        if pictures := request.pictures:
            task = plan.vision_tasks[request.method, pictures.source]
            batch = self._next_batch(task.batches(inputs, pictures.wanted))
            assert batch
            inputs = batch.inputs
        plan.executor.trial_run(request.method, inputs, is_checked=True)
        return messages.Inferred([], dict(plan.executor.seconds))

    def _next_batch(self, batches: Iterator[Batch]) -> Batch | None:
        with self._control.outside_model():
            return next(batches, None)

    def _move_to(self, cpus: tuple[int, ...]) -> None:
        if cpus and cpus != self._cpus:
            confine_process(cpus)
            self._cpus = cpus

    # Memory.

    def _ask_for_memory(self, total: int, growth: int) -> bool:
        """What the plan has kept from earlier requests is no part of this one's need, since a refusal drops it."""
        plan = self._subject
        kept = min(plan.held, plan.held_at_rest) if plan else 0
        return self._is_granted(messages.Reserve(total, kept + growth))

    def _is_granted(self, request: messages.Reserve | messages.ReserveReply) -> bool:
        try:
            self._channel.send(request)
            answer, _ = self._channel.receive()
        except (EOFError, ConnectionError):  # The front has gone, and this may be a callback that cannot raise that.
            return False
        return isinstance(answer, messages.Done)

    def _settle(self) -> None:
        """Charges the plan for what the worker has grown by. A run that was refused memory gives all of it back."""
        plan = self._subject
        if plan and self._meter.has_refused:
            self._release(plan)
            self._meter.begin()
            return
        growth = self._meter.settle()
        if plan:
            plan.note_sizes()
            plan.count(growth)

    def _release(self, plan: LoadedPlan) -> None:
        plan.release()
        _collect()
        plan.count(self._meter.settle())

    def _tidy(self, is_pressing: bool) -> None:
        """Ends a period. If other work is waiting for memory, all that can go does."""
        self._outputs.trim(is_pressing)
        self._meter.settle()
        has_grown = self._meter.resident - self._resident_after_trim > _KEPT_HEAP_BYTES
        if is_pressing or has_grown or not self._has_run_in_period:
            self._trim_heap()
        self._has_run_in_period = False
        for plan in self._plans.values():
            if is_pressing and plan.tasks.drop_cache():
                plan.count(self._meter.settle())
            if (plan.has_ebbed() or is_pressing) and plan.has_surplus:
                self._subject = plan
                self._release(plan)
                if not is_pressing:
                    self._warm_up(plan, {})
                    self._settle()
                self._resident_after_trim = self._meter.resident
        self._subject = None

    def _trim_heap(self) -> None:
        """Nothing says whose memory the heap had kept, so the plans are credited in proportion to their surplus."""
        trim_heap()
        growth = self._meter.settle()
        self._resident_after_trim = self._meter.resident
        surpluses = {plan: plan.surplus for plan in self._plans.values()}
        total = sum(surpluses.values())
        for plan, surplus in surpluses.items():
            if surplus:
                plan.count(max(growth, -total) * surplus // total)

    def _holdings(self) -> messages.Holdings:
        return messages.Holdings({number: plan.holding() for number, plan in self._plans.items()})


def _collect() -> None:
    gc.collect()  # Drivers' callbacks form cycles, which hold their memory and the plan's mapping.
    trim_heap()


def run_worker(channel: Channel, memory: PrivateMemory | None = None) -> None:
    """The workers of one process share its `memory`."""
    _, (inputs, outputs, *siblings) = channel.receive()
    memory = memory or PrivateMemory(shares=1 + len(siblings))
    worker = _Worker(channel, memory, inputs, outputs)
    for descriptor in siblings:
        sibling = Channel(socket.socket(fileno=descriptor))
        threading.Thread(target=_run_sibling, args=[sibling, memory], daemon=True).start()
    channel.send(messages.Done())
    while True:
        request, descriptors = channel.receive()
        reply = worker.answer(request, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        channel.send(reply)
        worker.follow_up()


def _failure(request: messages.AnyMessage, error: Exception) -> messages.Failed:
    has_clients_input = isinstance(request, messages.Infer | messages.Advance | messages.Check)
    match error:
        case StoppedError():
            return messages.Failed("stopped", "")
        case TooLargeError():
            return messages.Failed("too large", str(error))
        case OperandError() | BadRequestError() if has_clients_input:
            return messages.Failed("request", str(error))
        case WrongResultError():
            return messages.Failed("wrong", error.cause)
        case InferdError():
            return messages.Failed("ours", str(error))
        case MemoryError():
            return messages.Failed("ours", "the worker ran out of memory")
    _logger.error("the worker failed on a request of the kind %s", type(request).__name__, exc_info=error)
    return messages.Failed("ours", f"internal error in the worker: {error!r}")


def _run_sibling(channel: Channel, memory: PrivateMemory) -> None:
    """When this thread ends, however that is, the front sees its socket close and ends the process."""
    with channel.socket, suppress(EOFError, ConnectionError):
        run_worker(channel, memory)
