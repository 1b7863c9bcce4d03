"""Weights in a driver's own layout: made once by the compiler, cached with the plan, and mapped by every worker."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping

import msgspec

from inferd.graph import Array, Encoding, Quantization, Tensor, ops
from inferd.graph.tensor import to_bytes


def view_key(array: Array) -> Hashable:
    """Gives a key that is equal for equal views of the same memory. It is valid only while the array lives."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


class PackedWeights:
    """A model's cache of packed weights, in which no entry is ever certain to be.

    A driver looks here before it packs, and offers what it had to pack.
    """

    def __init__(self, arrays: Mapping[str, Array] | None = None) -> None:
        self._arrays = dict(arrays or {})
        #: Each digest is kept with its array, so that the address in its key is not used again.
        self._digests: dict[Hashable, tuple[Array, bytes]] = {}

    def key(self, *parts: str | int | Tensor | Encoding | ops.Operation) -> str:
        """Gives a key that is the same in every process.

        The parts must hold all that the packed bytes depend on. Tensors among them must be constants.
        """
        return hashlib.sha256(msgspec.msgpack.encode([[*self._key_values(part)] for part in parts])).hexdigest()

    def get(self, key: str) -> Array | None:
        """Returns read-only bytes, aligned to 64 and followed by at least 64 more that can be read, or None."""
        return self._arrays.get(key)

    def offer(self, key: str, packed: Array) -> None:
        """`packed` is bytes, which no longer change and hold no pointers. Only the compiler keeps them."""

    def _digest(self, array: Array) -> bytes:
        known = self._digests.get(view_key(array))
        return known[1] if known else hashlib.sha256(to_bytes(array)).digest()

    def _key_values(self, part: object) -> Iterator[object]:
        match part:
            case Tensor():
                yield from (part.shape, self._digest(part.value), *self._key_values(part.encoding))
            case Encoding():
                yield from (part.dtype, *self._key_values(part.quantization))
            case Quantization():
                yield from (part.axis, part.block_size, self._digest(part.scale), self._digest(part.zero_point))
            case ops.Operation():  # Its attributes count as a plan file gives them back, where 6 may be 6.0.
                yield msgspec.msgpack.decode(msgspec.msgpack.encode(part), type=type(part))
            case _:
                yield part


class StoredWeights(PackedWeights):
    """A plan file's packed weights, with the digests of its constants, so that a worker never has to read those."""

    @property
    def arrays(self) -> Mapping[str, Array]:
        return self._arrays

    def known_digest(self, array: Array) -> bytes | None:
        """Returns None for an array that is part of no key."""
        known = self._digests.get(view_key(array))
        return known[1] if known else None

    def know(self, array: Array, digest: bytes) -> None:
        self._digests[view_key(array)] = array, digest


class RecordedWeights(StoredWeights):
    """The packed weights of a compiler, which keeps all that drivers offer during the trial run."""

    def offer(self, key: str, packed: Array) -> None:
        self._arrays[key] = packed

    def _digest(self, array: Array) -> bytes:
        digest = super()._digest(array)
        self.know(array, digest)
        return digest
