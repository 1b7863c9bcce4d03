"""A worker process: maps plans, keeps the state of sequences, and runs one request at a time.

The process that owns the devices has further lanes: threads that are each such a worker, with a socket of their own.
"""

import gc
import logging
import os
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from inferd.graph import Array, InferdError, OperandError
from inferd.ipc import messages
from inferd.ipc.channel import Channel
from inferd.ipc.shared_memory import TensorBuffer
from inferd.machine.cpus import confine_process
from inferd.machine.memory import trim_heap
from inferd.planning.plan_file import MappedPlan
from inferd.runtime.executor import Executor, State
from inferd.runtime.preparations import WrongResultError

_logger = logging.getLogger(__name__)


@dataclass
class _Model:
    plan: MappedPlan
    executor: Executor
    sequences: dict[messages.SequenceId, State] = field(default_factory=dict)
    #: How many preparations it had made when memory was last given back.
    tidied_at: int = 0


class _Worker:
    def __init__(self, inputs: TensorBuffer, outputs: TensorBuffer) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._models: dict[int, _Model] = {}
        self._cpus: tuple[int, ...] = ()

    def handle(self, request: messages.AnyMessage, descriptors: list[int]) -> messages.AnyMessage:
        match request:
            case messages.Infer():
                return self._infer(request)
            case messages.Check(model, method, inputs):
                (executor := self._models[model].executor).try_out(method, self._inputs.read(inputs), is_checked=True)
                return messages.Inferred([], dict(executor.seconds))
            case messages.Load():
                self._load(request, descriptors)
            case messages.Explain(model, method, shapes):
                return messages.Explained(self._models[model].executor.report(method, shapes))
            case messages.Forget(model, sequence) if model in self._models:
                self._models[model].sequences.pop(sequence, None)
            case messages.Unload(model):
                del self._models[model]
                gc.collect()  # drivers' callbacks form cycles, which hold the plan's mapping
                trim_heap()
        return messages.Done()

    def tidy(self, request: messages.AnyMessage) -> None:
        """After the reply: gives back what preparing for the request has left behind."""
        if not isinstance(request, messages.Infer | messages.Check | messages.Load):
            return
        model = self._models.get(request.model)
        if model and model.tidied_at != model.executor.preparations:
            model.tidied_at = model.executor.preparations
            model.plan.release_constants()
            trim_heap()

    def _load(self, request: messages.Load, descriptors: list[int]) -> None:
        if not descriptors:  # the kernel drops those that the receiver has no room for
            raise InferdError("the worker has too many open files")
        self._move_to(request.cpus)
        try:
            plan = MappedPlan(descriptors[0])
        except (OSError, ValueError) as error:
            raise InferdError(f"the worker cannot map the plan: {error}") from None
        executor = Executor(plan.model, request.settings, request.max_threads, request.cache.open())
        executor.host.threads = 1  # other workers may be serving
        executor.warm_up(request.likely_shapes)
        self._models[request.model] = _Model(plan, executor)

    def _infer(self, request: messages.Infer) -> messages.Inferred:
        model = self._models[request.model]
        turn = request.turn
        state = None
        self._move_to(request.cpus)
        model.executor.host.threads = request.threads
        if request.runs > 1:
            return self._infer_each(model.executor, request)
        if turn:
            state = {} if turn.is_first else model.sequences[turn.sequence]
        reply = messages.Inferred([], {})
        inputs = self._inputs.read(request.inputs)
        model.executor.run(
            request.method, inputs, state, lambda outputs: reply.outputs.extend(self._outputs.write(outputs))
        )
        if turn and state is not None:
            model.sequences[turn.sequence] = state
            if turn.is_last:
                del model.sequences[turn.sequence]
        reply.seconds.update(model.executor.seconds)
        return reply

    def _infer_each(self, executor: Executor, request: messages.Infer) -> messages.Inferred:
        inputs = self._inputs.read(request.inputs)
        outputs = list[Array]()
        seconds = defaultdict[str, float](float)
        each = len(inputs) // request.runs
        for run in range(request.runs):
            outputs += map(np.array, executor.run(request.method, inputs[run * each : (run + 1) * each]))
            for driver, spent in executor.seconds.items():
                seconds[driver] += spent
        return messages.Inferred(self._outputs.write(outputs), dict(seconds))

    def _move_to(self, cpus: tuple[int, ...]) -> None:
        if cpus and cpus != self._cpus:
            confine_process(cpus)
            self._cpus = cpus


def run_worker(channel: Channel) -> None:
    _, (inputs, outputs, *lanes) = channel.receive()
    worker = _Worker(TensorBuffer(inputs), TensorBuffer(outputs))
    for lane in lanes:
        threading.Thread(target=_run_lane, args=[Channel(socket.socket(fileno=lane))], daemon=True).start()
    channel.send(messages.Done())
    while True:
        request, descriptors = channel.receive()
        reply: messages.AnyMessage
        try:
            reply = worker.handle(request, descriptors)
        except OperandError as error:
            is_clients = isinstance(request, messages.Infer | messages.Check)
            reply = messages.Failed("request" if is_clients else "ours", str(error))
        except WrongResultError as error:
            reply = messages.Failed("wrong", error.cause)
        except InferdError as error:
            reply = messages.Failed("ours", str(error))
        except MemoryError:
            reply = messages.Failed("ours", "the worker ran out of memory")
        except Exception as error:
            _logger.exception("the worker failed on %s", request)
            reply = messages.Failed("ours", f"internal error in the worker: {error!r}")
        for descriptor in descriptors:
            os.close(descriptor)
        channel.send(reply)
        worker.tidy(request)


def _run_lane(channel: Channel) -> None:
    """When it ends, however that is, the front sees its socket close and ends the process."""
    with channel.socket, suppress(EOFError, ConnectionError):
        run_worker(channel)
