"""inferd and the runtimes that a user might pick instead, each as a function from inputs to outputs."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]
Run = Callable[[Arrays], Arrays]


def _executorch(path: Path, threads: int) -> Run:
    import torch
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    module = portable_lib._load_for_executorch(str(path))
    return lambda inputs: [y.numpy() for y in module.forward([*map(torch.from_numpy, inputs)], clone_outputs=False)]


def _litert(path: Path, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    taken = [tensor["index"] for tensor in interpreter.get_input_details()]
    given = [tensor["index"] for tensor in interpreter.get_output_details()]

    def run(inputs: Arrays) -> Arrays:
        for index, value in zip(taken, inputs, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in given]

    return run


def onnx_session(path: Path, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _onnx_runtime(path: Path, threads: int) -> Run:
    session = onnx_session(path, threads)
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


def _openvino(path: Path, threads: int) -> Run:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    core = openvino.Core()

    @cache
    def request_for(*shapes: tuple[int, ...]) -> Any:
        """Compiles the model for these shapes, since OpenVINO is faster with fixed ones."""
        model = core.read_model(path)
        model.reshape(dict(enumerate(map(list, shapes))))
        return core.compile_model(model, "CPU", settings).create_infer_request()

    return lambda inputs: [
        *request_for(*(x.shape for x in inputs)).infer([*inputs], share_inputs=True, share_outputs=True).values()
    ]


def _inferd(path: Path, threads: int) -> Run:
    """Runs the executor that a worker has once the model's lowerings have been measured."""
    from inferd.compiler.compiler import Compiler
    from inferd.config import ModelSettings
    from inferd.files import ModelFiles
    from inferd.machine.cpus import read_topology

    compiler = Compiler(ModelFiles(path), ModelSettings(options={"xnnpack": {"threads": threads}}))
    method = compiler.plan(list(compiler.drivers)).description.method(None)

    @cache
    def tuned(*shapes: tuple[int, ...]) -> Any:
        return compiler.compile(read_topology(Path("/sys")), {method: [*shapes]}).executor

    return lambda inputs: tuned(*(x.shape for x in inputs)).run(method, inputs)


INFERD = "inferd"
RUNTIMES: dict[str, Callable[[Path, int], Run]] = {
    INFERD: _inferd,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    "LiteRT": _litert,
    "ExecuTorch": _executorch,
}


def peers_for(path: Path, is_float: bool) -> list[str]:
    """Gives the peers that are made for the file's format. OpenVINO takes part in float32."""
    onnx = ["ONNX Runtime", *["OpenVINO"] * is_float]
    return {".onnx": onnx, ".tflite": ["LiteRT"], ".pte": ["ExecuTorch"]}[path.suffix]
