"""A request's tensor, left in the buffers that it arrived in until it is copied to a worker."""

from collections.abc import Sequence

import msgspec
import numpy as np

from inferd.graph import Array, ElementType
from inferd.graph.tensor import to_bytes
from inferd.pacing import Bytes


class ChunkedTensor(msgspec.Struct, frozen=True):
    """A tensor whose bytes lie in several buffers."""

    dtype: ElementType
    shape: tuple[int, ...]
    #: The elements are in row-major order. A buffer may end within an element.
    buffers: Sequence[Bytes]

    @classmethod
    def of(cls, array: Array) -> "ChunkedTensor":
        return cls(ElementType.of(array.dtype), array.shape, [to_bytes(array)])

    @classmethod
    def stacked(cls, parts: Sequence["ChunkedTensor"]) -> "ChunkedTensor":
        """Joins them along the first axis, with no copy."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return cls(parts[0].dtype, shape, [buffer for part in parts for buffer in part.buffers])

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.buffers))

    def joined(self) -> Array:
        return np.frombuffer(b"".join(self.buffers), self.dtype.numpy).reshape(self.shape)
