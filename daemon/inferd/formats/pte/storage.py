"""Where the weights of an ExecuTorch program lie in its `.pte` and its `.ptd`."""

import math
from collections import defaultdict
from collections.abc import Iterator

from inferd.files import ModelFiles
from inferd.formats.pte.container import Container
from inferd.formats.pte.program import DeclaredTensor, Program
from inferd.formats.pte.xnn_graph import stored_constants
from inferd.formats.pte.xnn_values import Constants
from inferd.formats.storage import MAX_NON_WEIGHT_BYTES, Span, StoredTensor
from inferd.graph import ElementType


def weight_spans(files: ModelFiles) -> dict[str, list[Span]]:
    container = Container(files)
    spans = defaultdict[str, list[Span]](list)
    for tensor in _tensors(container):
        if len(tensor.data) > MAX_NON_WEIGHT_BYTES:
            name = files.path.name if tensor.data.obj is files.model() else container.ptd_name
            spans[name].append(tensor.span)
    return spans


def _tensors(container: Container) -> Iterator[StoredTensor]:
    constants = Constants(container.named)
    for program in map(Program, container.methods):
        for value in program.values:
            if isinstance(value, DeclaredTensor) and value.has_data:
                size = math.prod(value.stored_shape) * value.dtype.size
                yield StoredTensor(container.data(value)[:size], value.stored_shape, value.dtype is ElementType.FLOAT32)
        for delegate in program.delegates:
            yield from stored_constants(container.delegate_payload(delegate), constants)
