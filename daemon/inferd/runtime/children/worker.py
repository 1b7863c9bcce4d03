"""A worker process: maps plans, keeps the state of sequences, and runs one request at a time."""

import logging
import os
from dataclasses import dataclass, field

from inferd.graph import InferdError, OperandError
from inferd.planning.plan_file import map_plan_file
from inferd.runtime import messages
from inferd.runtime.channel import Channel
from inferd.runtime.executor import Executor, State
from inferd.runtime.shared_memory import TensorBuffer

_logger = logging.getLogger(__name__)


@dataclass
class _Model:
    executor: Executor
    sequences: dict[messages.SequenceId, State] = field(default_factory=dict)


class _Worker:
    def __init__(self, inputs: TensorBuffer, outputs: TensorBuffer) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._models: dict[int, _Model] = {}

    def handle(self, request: messages.AnyMessage, descriptors: list[int]) -> messages.AnyMessage:
        match request:
            case messages.Infer():
                return self._infer(request)
            case messages.Explain(model, method, shapes):
                return messages.Explained(self._models[model].executor.report(method, shapes))
            case messages.Load(model, settings):
                executor = Executor(map_plan_file(descriptors[0]), settings)
                executor.warm_up()
                self._models[model] = _Model(executor)
            case messages.Unload(model):
                del self._models[model]
        return messages.Done()

    def _infer(self, request: messages.Infer) -> messages.Inferred:
        model, turn, state = self._models[request.model], request.turn, None
        if turn:
            for expired in turn.expired:
                model.sequences.pop(expired, None)
            state = {} if turn.is_first else dict(model.sequences[turn.sequence])
        outputs = self._outputs.write(model.executor.run(request.method, self._inputs.read(request.inputs), state))
        if turn and state is not None:
            model.sequences[turn.sequence] = state
            if turn.is_last:
                del model.sequences[turn.sequence]
        return messages.Inferred(outputs, dict(model.executor.seconds))


def run_worker(channel: Channel) -> None:
    _, buffers = channel.receive()
    worker = _Worker(*map(TensorBuffer, buffers))
    reply: messages.AnyMessage = messages.Done()
    while True:
        channel.send(reply)
        request, descriptors = channel.receive()
        try:
            reply = worker.handle(request, descriptors)
        except OperandError as error:
            reply = messages.Failed("request", str(error))
        except InferdError as error:
            reply = messages.Failed("ours", str(error))
        except MemoryError:
            reply = messages.Failed("ours", "the worker ran out of memory")
        except Exception as error:
            _logger.exception("the worker failed on %s", request)
            reply = messages.Failed("ours", f"internal error in the worker: {error!r}")
        for descriptor in descriptors:
            os.close(descriptor)
