"""ONNX Runtime in Triton's Python backend. It is copied into a version's folder as model.py."""

import os
from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["THREADS"])
        self._session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)
        self._names = [output.name for output in self._session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        results = (self._session.run(None, {x.name(): x.as_numpy() for x in request.inputs()}) for request in requests)
        return [backend.InferenceResponse([*map(backend.Tensor, self._names, outputs)]) for outputs in results]
