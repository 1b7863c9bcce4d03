"""Each runtime, loaded for some work, as a function from a request to the model's first output."""

import importlib
import json
import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peers import INFERD, RUNTIMES, onnx_session
from sizes.work import EXECUTORCH, GENAI, ONNX_RUNTIME, Request, Work

Answer = NDArray[Any]
#: The longest sequence of any work. onnxruntime-genai would otherwise allocate its caches for 8,192 tokens.
MAX_TOKENS = 256


class Session:
    """One runtime with one model loaded. It holds the caches of the current sequence."""

    def run(self, request: Request) -> Answer:
        """The result is valid until the next call."""
        raise NotImplementedError

    def tidy(self) -> None:
        """What the runtime does between requests, while no client waits."""


def _settings(work: Work) -> Any:
    from inferd.config import ModelSettings

    return ModelSettings(state=dict(work.state))


def write_plan(work: Work, path: Path) -> None:
    """The tuned plan that a daemon's compiler would put into the cache."""
    from inferd.compiler.compiler import Compiler
    from inferd.files import ModelFiles
    from inferd.planning.plan_file import PlanWriter

    compiler = Compiler(ModelFiles(work.file), _settings(work))
    plan = compiler.plan(list(compiler.drivers))
    tuned = compiler.trial_run(plan, tune_at={plan.description.method(None): [x.shape for x in work.typical]})
    with path.open("wb") as file:
        PlanWriter(tuned.model, "", compiler.files.sources).write(file)


class _Inferd(Session):
    """inferd's executor, which holds the model as a worker does. The work's file is the plan."""

    def __init__(self, work: Work, threads: int) -> None:
        from inferd.planning.plan_file import MappedPlan
        from inferd.runtime.executor import Executor, State

        with work.file.open("rb") as file:
            self._plan = MappedPlan(file.fileno())
        self._executor = Executor(self._plan.model, _settings(work), threads)
        self._executor.warm_up()
        self._method = self._executor.description.method(None)
        self._state: State = {}
        self._tidied_at = 0

    def run(self, request: Request) -> Answer:
        if request.is_first:
            self._state = {}
        return self._executor.run(self._method, request.inputs, self._state)[0]

    def tidy(self) -> None:
        from inferd.machine.memory import trim_heap

        if self._tidied_at != self._executor.preparations:
            self._tidied_at = self._executor.preparations
            self._plan.release_constants()
            trim_heap()


class _OnnxRuntime(Session):
    """ONNX Runtime. The caches go from outputs to inputs as arrays, which it does not copy."""

    def __init__(self, work: Work, threads: int) -> None:
        self._session = onnx_session(work.file, threads)
        ports = self._session.get_inputs()
        caches = [port for port in ports if any(fnmatch(port.name, pattern) for pattern in work.state)]
        self._inputs = [port.name for port in ports if port not in caches]
        self._empty = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in caches}
        self._caches = self._empty
        presents = (name.replace("past_key_values", "present") for name in self._empty)
        self._outputs = [self._session.get_outputs()[0].name, *presents]

    def run(self, request: Request) -> Answer:
        given = dict(zip(self._inputs, request.inputs, strict=True))
        results = self._session.run(self._outputs, given | (self._empty if request.is_first else self._caches))
        self._caches = dict(zip(self._empty, results[1:], strict=True))
        answer: Answer = results[0]
        return answer


class _Genai(Session):
    """onnxruntime-genai, which makes its own mask and writes its caches in place."""

    def __init__(self, work: Work, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        config = genai.Config(str(work.file.parent))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)
        options = genai.GeneratorParams(self._model)
        options.set_search_options(max_length=MAX_TOKENS)
        self._generator = genai.Generator(self._model, options)

    def run(self, request: Request) -> Answer:
        if request.is_first:
            self._generator.rewind_to(0)
        self._generator.append_tokens(request.inputs[0][0].astype(np.int32))
        answer: Answer = self._generator.get_logits()
        return answer


class _ExecuTorch(Session):
    """ExecuTorch. A Llama's cache is inside the program, and a request says where to write it."""

    def __init__(self, work: Work, threads: int) -> None:
        if work.is_decoder:  # This registers the kernels for attention and for the cache.
            importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
        self._run = RUNTIMES[EXECUTORCH](work.file, threads)

    def run(self, request: Request) -> Answer:
        return self._run(request.inputs)[0]


SESSIONS: dict[str, Callable[[Work, int], Session]] = {
    INFERD: _Inferd,
    ONNX_RUNTIME: _OnnxRuntime,
    GENAI: _Genai,
    EXECUTORCH: _ExecuTorch,
}
