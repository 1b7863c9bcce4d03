"""Where the weights of a TFLite model lie in its file."""

import numpy as np

from inferd.files import ModelFiles
from inferd.formats.storage import MAX_SETTING_BYTES, Span
from inferd.formats.tflite.program import Program

# These are slots of the schema's tables.
_SUBGRAPHS, _TENSORS, _SHAPE, _BUFFER, _QUANTIZATION, _SCALES = 2, 0, 0, 2, 4, 2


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
            spans.append(Span.of(_address(data) - base, len(data), tensor.integers(_SHAPE)))
            quantization = tensor.table(_QUANTIZATION)
            if quantization and (scales := quantization.array(_SCALES, "f")).size:
                spans.append(Span.of(_address(scales.data) - base, scales.nbytes, scales.shape))
    return {files.path.name: spans}


def _address(data: bytes | memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
