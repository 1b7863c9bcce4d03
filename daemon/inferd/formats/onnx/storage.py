"""Where the weights of an ONNX model lie in its files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import onnx

from inferd.files import ModelFiles
from inferd.formats.onnx.reader import parse
from inferd.formats.onnx.tensors import external_bytes
from inferd.formats.storage import MAX_NON_WEIGHT_BYTES, Span

_NOT_TRAINED = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
#: Protobuf's parser gives no offsets, so a tensor is found by so many of its first bytes.
_SOUGHT_BYTES = 256


class _Inline(NamedTuple):
    """A tensor that lies in the model's own file."""

    first_bytes: bytes
    size: int
    shape: tuple[int, ...]
    data_type: int


def weight_spans(files: ModelFiles) -> dict[str, list[Span]]:
    inline, spans = _list_tensors(files)
    content = files.model()
    position = 0
    for first_bytes, size, shape, data_type in inline:
        if size > MAX_NON_WEIGHT_BYTES and (start := content.find(first_bytes, position)) >= 0:
            position = start + size
            if data_type not in _NOT_TRAINED:
                spans[files.path.name].append(Span.of(start, size, shape, data_type == onnx.TensorProto.FLOAT))
    return spans


def _list_tensors(files: ModelFiles) -> tuple[list[_Inline], defaultdict[str, list[Span]]]:
    """Gives the tensors in the model's file, and the spans of the others. The file is not held beside its copies."""
    graph = parse(files.model()).graph
    files.release(files.path.name)
    inline = []
    spans = defaultdict[str, list[Span]](list)
    for tensor in _tensors(graph):
        is_float32 = tensor.data_type == onnx.TensorProto.FLOAT
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, offset, data = external_bytes(tensor, files)
            spans[str(PurePath(location))].append(Span.of(offset, len(data), tensor.dims, is_float32))
            continue
        listed = np.array(tensor.float_data, "<f4") if is_float32 else np.array(tensor.double_data, "<f8")
        stored = tensor.raw_data or listed.tobytes()
        inline.append(_Inline(stored[:_SOUGHT_BYTES], len(stored), tuple(tensor.dims), tensor.data_type))
    return inline, spans


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yields the graph's constants in the order in which protobuf writes them."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.FLOATS:
                yield _as_stored(attribute.floats)
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from _tensors(attribute.g)
    yield from graph.initializer


def _as_stored(floats: Sequence[float]) -> onnx.TensorProto:
    """Linear models and trees keep their weights in lists, which are stored with a tag before each number."""
    return onnx.TensorProto(raw_data=onnx.AttributeProto(floats=floats).SerializeToString())
