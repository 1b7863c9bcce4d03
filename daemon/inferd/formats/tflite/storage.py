"""Where the weights of a TFLite model lie in its file."""

import numpy as np

from inferd.files import ModelFiles
from inferd.formats.storage import MAX_SETTING_BYTES, Span
from inferd.formats.tflite.program import Program

# These are the slots of a model's, a subgraph's, a tensor's and a quantisation's fields.
_SUBGRAPHS = 2
_TENSORS = 0
_SHAPE, _TYPE, _BUFFER, _QUANTIZATION = 0, 1, 2, 4
_SCALES = 2

_FLOAT32 = 0


def weight_spans(files: ModelFiles) -> dict[str, list[Span]]:
    """The scales of quantised weights count too, since they are stored far from them."""
    program = Program(files.model())
    base = _address(program.content)
    spans = []
    for subgraph in program.root.tables(_SUBGRAPHS):
        for tensor in subgraph.tables(_TENSORS):
            data = program.buffer(tensor.integer(_BUFFER))
            if len(data) <= MAX_SETTING_BYTES:
                continue
            is_float32 = tensor.integer(_TYPE, "b") == _FLOAT32
            spans.append(Span.of(_address(data) - base, len(data), tensor.integers(_SHAPE), is_float32))
            quantization = tensor.table(_QUANTIZATION)
            if quantization and (scales := quantization.array(_SCALES, "f")).size:
                spans.append(Span.of(_address(scales.data) - base, scales.nbytes, scales.shape, is_float32=True))
    return {files.path.name: spans}


def _address(data: bytes | memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
