"""A worker process: maps plans, keeps the state of sequences, and runs one request at a time.

The process that owns the devices has two workers. Each is a thread with a socket of its own.
"""

import gc
import logging
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from inferd.errors import BadRequestError, TooLargeError
from inferd.graph import Array, InferdError, OperandError
from inferd.ipc import messages
from inferd.ipc.channel import Channel
from inferd.ipc.shared_memory import TensorBuffer
from inferd.machine.cpus import confine_process
from inferd.machine.memory import keep_freed_blocks, trim_heap
from inferd.planning.plan_file import MappedPlan
from inferd.runtime.executor import Executor, State
from inferd.runtime.preparations import WrongResultError
from inferd.tasks.vision.boxes import Framing
from inferd.tasks.vision.task import PictureResult, PictureTask

_logger = logging.getLogger(__name__)


@dataclass
class _LoadedPlan:
    """A plan in this worker, with all that goes when it is unloaded."""

    mapping: MappedPlan
    executor: Executor
    sequences: dict[messages.SequenceId, State] = field(default_factory=dict)
    #: These are keyed by method.
    picture_tasks: dict[str, PictureTask] = field(default_factory=dict)
    #: The executor had made this many preparations when memory was last given back.
    tidied_at: int = 0

    def run(self, request: messages.Infer, inputs: Sequence[Array], deliver: Callable[[list[Array]], None]) -> None:
        """A sequence's state changes only if the run succeeds, and `deliver` too."""
        turn = request.turn
        if not turn:
            self.executor.run(request.method, inputs, None, deliver)
            return
        state = {} if turn.is_first else self.sequences[turn.sequence]
        self.executor.run(request.method, inputs, state, deliver)
        self.sequences[turn.sequence] = state
        if turn.is_last:
            del self.sequences[turn.sequence]


class _Worker:
    """Answers the front's messages. Only its own thread uses it."""

    def __init__(self, inputs: TensorBuffer, outputs: TensorBuffer) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._plans: dict[int, _LoadedPlan] = {}
        self._cpus: tuple[int, ...] = ()

    def handle(self, request: messages.AnyMessage, descriptors: list[int]) -> messages.AnyMessage:
        match request:
            case messages.Infer():
                return self._infer(self._plans[request.plan], request)
            case messages.Check():
                return self._check(self._plans[request.plan], request)
            case messages.Load():
                self._load(request, descriptors)
            case messages.SetUpPictures(plan, method, setup):
                signature = self._plans[plan].executor.description.methods[method]
                self._plans[plan].picture_tasks[method] = PictureTask(setup, signature)
                keep_freed_blocks()
            case messages.Explain(plan, method, shapes):
                return messages.Explained(self._plans[plan].executor.report(method, shapes))
            case messages.Forget(plan, sequence) if plan in self._plans:
                self._plans[plan].sequences.pop(sequence, None)
            case messages.Unload(plan):
                del self._plans[plan]
                gc.collect()  # Drivers' callbacks form cycles, which hold the plan's mapping.
                trim_heap()
        return messages.Done()

    def tidy(self, request: messages.AnyMessage) -> None:
        """Gives back what preparing for the request has left behind. This follows the reply."""
        if not isinstance(request, messages.Infer | messages.Check | messages.Load):
            return
        plan = self._plans.get(request.plan)
        if plan and plan.tidied_at != plan.executor.preparations:
            plan.tidied_at = plan.executor.preparations
            plan.mapping.release_constants()
            trim_heap()

    def _load(self, request: messages.Load, descriptors: list[int]) -> None:
        if not descriptors:  # The kernel drops those that the receiver has no room for.
            raise InferdError("the worker has too many open files")
        self._move_to(request.cpus)
        try:
            mapping = MappedPlan(descriptors[0])
        except (OSError, ValueError) as error:
            raise InferdError(f"the worker cannot map the plan: {error}") from None
        executor = Executor(mapping.model, request.settings, request.max_threads, request.cache.open())
        executor.host.threads = 1  # Other workers may be serving.
        executor.warm_up(request.likely_shapes)
        self._plans[request.plan] = _LoadedPlan(mapping, executor)

    def _infer(self, plan: _LoadedPlan, request: messages.Infer) -> messages.Inferred:
        self._move_to(request.cpus)
        plan.executor.host.threads = request.threads
        inputs = self._inputs.read(request.inputs)
        if request.pictures:
            return self._run_on_pictures(plan, request, inputs)
        if request.runs > 1:
            return self._run_bundle(plan.executor, request, inputs)
        slots: list[messages.Slot] = []
        plan.run(request, inputs, lambda outputs: slots.extend(self._outputs.write(outputs)))
        return messages.Inferred(slots, dict(plan.executor.seconds))

    def _run_bundle(self, executor: Executor, request: messages.Infer, inputs: list[Array]) -> messages.Inferred:
        outputs = list[Array]()
        seconds = defaultdict[str, float](float)
        each = len(inputs) // request.runs
        for run in range(request.runs):
            outputs += map(np.array, executor.run(request.method, inputs[run * each : (run + 1) * each]))
            for driver, spent in executor.seconds.items():
                seconds[driver] += spent
        return messages.Inferred(self._outputs.write(outputs), dict(seconds))

    def _run_on_pictures(self, plan: _LoadedPlan, request: messages.Infer, files: list[Array]) -> messages.Inferred:
        task = plan.picture_tasks[request.method]
        tensor, framings = self._decode(task, files)
        results: list[PictureResult] = []

        def interpret(outputs: list[Array]) -> None:
            with self._inputs.outside_model():
                results.extend(task.interpret(outputs, framings, request.pictures))

        plan.run(request, [tensor], interpret)
        return messages.Inferred([], dict(plan.executor.seconds), results)

    def _check(self, plan: _LoadedPlan, request: messages.Check) -> messages.Inferred:
        inputs = self._inputs.read(request.inputs)
        if request.are_pictures:
            tensor, _ = self._decode(plan.picture_tasks[request.method], inputs)
            inputs = [tensor]
        plan.executor.trial_run(request.method, inputs, is_checked=True)
        return messages.Inferred([], dict(plan.executor.seconds))

    def _decode(self, task: PictureTask, files: list[Array]) -> tuple[Array, list[Framing]]:
        with self._inputs.outside_model():
            return task.decode([file.tobytes() for file in files])

    def _move_to(self, cpus: tuple[int, ...]) -> None:
        if cpus and cpus != self._cpus:
            confine_process(cpus)
            self._cpus = cpus


def run_worker(channel: Channel) -> None:
    _, (inputs, outputs, *siblings) = channel.receive()
    worker = _Worker(TensorBuffer(inputs), TensorBuffer(outputs))
    for descriptor in siblings:
        threading.Thread(target=_run_sibling, args=[Channel(socket.socket(fileno=descriptor))], daemon=True).start()
    channel.send(messages.Done())
    while True:
        request, descriptors = channel.receive()
        reply: messages.AnyMessage
        try:
            reply = worker.handle(request, descriptors)
        except Exception as error:
            reply = _failure(request, error)
        for descriptor in descriptors:
            os.close(descriptor)
        channel.send(reply)
        worker.tidy(request)


def _failure(request: messages.AnyMessage, error: Exception) -> messages.Failed:
    has_clients_input = isinstance(request, messages.Infer | messages.Check)
    match error:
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


def _run_sibling(channel: Channel) -> None:
    """When this thread ends, however that is, the front sees its socket close and ends the process."""
    with channel.socket, suppress(EOFError, ConnectionError):
        run_worker(channel)
