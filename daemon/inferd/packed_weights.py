"""Weights in a driver's own layout: made once by the compiler, cached with the plan, and mapped by every worker."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping

import msgspec

from inferd.graph import Array, Encoding, Quantization, Tensor, ops
from inferd.graph.tensor import to_bytes


def view_key(array: Array) -> Hashable:
    """Equal for equal views of the same memory. It holds only while the array lives."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


class PackedWeights:
    """A driver looks here before it packs, and offers what it had to pack. Nothing is ever certain to be here."""

    def __init__(self, arrays: Mapping[str, Array] | None = None) -> None:
        self._arrays = dict(arrays or {})
        #: Each with its array, to keep the key true.
        self._digests: dict[Hashable, tuple[Array, bytes]] = {}

    def key(self, *parts: str | int | Tensor | Encoding | ops.Operation) -> str:
        """The same in every process. The parts must hold all that the packed bytes depend on; tensors are constants."""
        return hashlib.sha256(msgspec.msgpack.encode([[*self._spelled(part)] for part in parts])).hexdigest()

    def get(self, key: str) -> Array | None:
        """Read-only bytes, aligned to 64 and followed by at least 64 more that can be read."""
        return self._arrays.get(key)

    def offer(self, key: str, packed: Array) -> None:
        """`packed` is bytes, which no longer change and hold no pointers. Only the compiler keeps them."""

    def _digest(self, array: Array) -> bytes:
        known = self._digests.get(view_key(array))
        return known[1] if known else hashlib.sha256(to_bytes(array)).digest()

    def _spelled(self, part: object) -> Iterator[object]:
        match part:
            case Tensor():
                yield from (part.shape, self._digest(part.value), *self._spelled(part.encoding))
            case Encoding():
                yield from (part.dtype, *self._spelled(part.quantization))
            case Quantization():
                yield from (part.axis, part.block_size, self._digest(part.scale), self._digest(part.zero_point))
            case ops.Operation():  # with its attributes as a plan file gives them back: a bound of 6 is then 6.0
                yield msgspec.msgpack.decode(msgspec.msgpack.encode(part), type=type(part))
            case _:
                yield part


class StoredWeights(PackedWeights):
    """The plan file's side. It holds the digests of the constants, so that a worker never has to read those."""

    @property
    def arrays(self) -> Mapping[str, Array]:
        return self._arrays

    def known_digest(self, array: Array) -> bytes | None:
        """None for an array that is part of no key."""
        known = self._digests.get(view_key(array))
        return known[1] if known else None

    def know(self, array: Array, digest: bytes) -> None:
        self._digests[view_key(array)] = array, digest


class RecordedWeights(StoredWeights):
    """The compiler's, which keeps all that drivers offer during the trial run."""

    def offer(self, key: str, packed: Array) -> None:
        self._arrays[key] = packed

    def _digest(self, array: Array) -> bytes:
        self.know(array, digest := super()._digest(array))
        return digest
