"""Tensors on the wire: their datatypes, and their elements as bytes."""

import math
from collections.abc import Sequence

import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import ElementType
from inferd.graph.enums import ELEMENT_TYPES, EnumTable
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.pacing import Bytes

DATATYPES = EnumTable(
    "datatype", {kind: kind.name.replace("BFLOAT", "BF").replace("FLOAT", "FP") for kind in ELEMENT_TYPES}
)


def from_bytes(name: str, buffers: Sequence[Bytes], dtype: ElementType, shape: tuple[int, ...]) -> ChunkedTensor:
    tensor = ChunkedTensor(dtype, shape, buffers)
    if tensor.nbytes != (size := math.prod(shape) * dtype.size):
        raise BadRequestError(
            f"input '{name}': {DATATYPES.encode(dtype)}{list(shape)} has {size} bytes, got {tensor.nbytes}"
        )
    for buffer in buffers if dtype is ElementType.BOOL else ():
        if (largest := np.frombuffer(buffer, np.uint8).max(initial=0)) > 1:
            raise BadRequestError(f"input '{name}': a BOOL byte must be 0 or 1, got {largest}")
    return tensor
