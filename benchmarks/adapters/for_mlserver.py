"""ONNX Runtime in MLServer. It is copied into a model's folder as runtime.py."""

import os
from pathlib import Path
from typing import Any

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Runtime(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["THREADS"])
        self._session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)
        self._names = [output.name for output in self._session.get_outputs()]
        return True

    async def predict(self, payload: Any) -> Any:
        outputs = self._session.run(None, {x.name: NumpyCodec.decode_input(x) for x in payload.inputs})
        return InferenceResponse(model_name=self.name, outputs=[*map(NumpyCodec.encode_output, self._names, outputs)])
