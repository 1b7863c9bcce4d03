"""Where the weights of a TFLite model lie in its file."""

from inferd.files import ModelFiles
from inferd.formats.storage import MAX_NON_WEIGHT_BYTES, Span, StoredTensor
from inferd.formats.tflite.program import Program

# These are the slots of a model's, a subgraph's, a tensor's and a quantisation's fields.
_SUBGRAPHS = 2
_TENSORS = 0
_SHAPE = 0
_TYPE = 1
_BUFFER = 2
_QUANTIZATION = 4
_SCALES = 2
_ZERO_POINTS = 3

_FLOAT32 = 0


def weight_spans(files: ModelFiles) -> dict[str, list[Span]]:
    """The scales and zero points of quantised weights count too, since they are stored far from them."""
    program = Program(files.model())
    spans = []
    for subgraph in program.root.tables(_SUBGRAPHS):
        for tensor in subgraph.tables(_TENSORS):
            data = program.buffer(tensor.integer(_BUFFER))
            if len(data) <= MAX_NON_WEIGHT_BYTES:
                continue
            is_float32 = tensor.integer(_TYPE, "b") == _FLOAT32
            spans.append(StoredTensor(data, tensor.integers(_SHAPE), is_float32).span)
            quantization = tensor.table(_QUANTIZATION)
            if quantization and (scales := quantization.data(_SCALES, item_size=4)):
                spans.append(StoredTensor(scales, (), is_float32=True).span)
            if quantization and len(zero_points := quantization.data(_ZERO_POINTS, item_size=8)) > MAX_NON_WEIGHT_BYTES:
                spans.append(StoredTensor(zero_points, (), is_float32=False).span)
    return {files.path.name: spans}
