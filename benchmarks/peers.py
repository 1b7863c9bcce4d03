"""The makers' runtimes, each as a function from inputs to outputs."""

import os
from collections.abc import Callable, Sequence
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


def _onnx_runtime(path: Path, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


#: By the suffix of the files that each is made for.
PEERS: dict[str, tuple[str, Callable[[Path, int], Run]]] = {
    ".pte": ("ExecuTorch", _executorch),
    ".tflite": ("LiteRT", _litert),
    ".onnx": ("ONNX Runtime", _onnx_runtime),
}
