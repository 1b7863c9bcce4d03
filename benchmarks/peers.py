"""inferd and the runtimes that a user might pick instead, each as a function from inputs to outputs."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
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


def ncnn_network(path: Path, threads: int, in_half: bool) -> Run:
    """By default ncnn computes in half precision wherever the processor can."""
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = threads
    network.opt.use_vulkan_compute = False
    network.opt.use_bf16_storage = False
    network.opt.use_fp16_packed = network.opt.use_fp16_storage = network.opt.use_fp16_arithmetic = in_half
    if network.load_param(str(path)) or network.load_model(str(path.with_suffix(".bin"))):
        raise RuntimeError("it lacks a layer")

    def run(inputs: Arrays) -> Arrays:
        with network.create_extractor() as extractor:
            for name, value in zip(network.input_names(), inputs, strict=True):
                extractor.input(name, ncnn.Mat(value[0]))
            return [np.array(extractor.extract(name)[1])[None] for name in network.output_names()]

    return run


def _compiler(path: Path, threads: int) -> Any:
    from inferd.compiler.compiler import Compiler
    from inferd.config import ModelSettings
    from inferd.files import ModelFiles

    return Compiler(ModelFiles(path), ModelSettings(options={"xnnpack": {"threads": threads}}))


def _inferd(path: Path, threads: int, is_tuned: bool) -> Run:
    """Runs the executor that a worker has: at first, or once the model has been tuned."""
    from inferd.machine.cpus import read_topology

    compiler = _compiler(path, threads)
    method = compiler.plan(list(compiler.drivers)).description.method(None)

    @cache
    def executor(*shapes: tuple[int, ...]) -> Any:
        return compiler.compile(read_topology(Path("/sys")), {method: [*shapes]} if is_tuned else None).executor

    return lambda inputs: executor(*(x.shape for x in inputs)).run(method, inputs)


def multiply_adds(path: Path, inputs: Arrays) -> int:
    """Counts those of the plain way to compute each layer."""
    executor = _compiler(path, 1).compile().executor
    return sum(step.macs for step in executor.report(executor.description.method(None), [x.shape for x in inputs]))


INFERD = "inferd"
UNTUNED = "inferd untuned"
RUNTIMES: dict[str, Callable[[Path, int], Run]] = {
    INFERD: partial(_inferd, is_tuned=True),
    UNTUNED: partial(_inferd, is_tuned=False),
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    "ncnn": partial(ncnn_network, in_half=False),
    "LiteRT": _litert,
    "ExecuTorch": _executorch,
}
#: These peers are made for the files with each suffix.
PEERS = {".onnx": ["ONNX Runtime", "OpenVINO"], ".param": ["ncnn"], ".tflite": ["LiteRT"], ".pte": ["ExecuTorch"]}
