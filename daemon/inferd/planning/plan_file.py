"""A compiled model as one file that workers map: a header, an index in MessagePack, constants, packed weights.

Only the code that wrote a file ever reads it, since the cache's keys cover our own source; so it has no versions.
"""

import hashlib
import math
import mmap
import os
import struct
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, Union

import msgspec
import numpy as np

from inferd.files import Sources
from inferd.graph import Array, ElementType, Graph, InferdError, Node, Quantization, Tensor, ops
from inferd.graph.shapes import Shape
from inferd.graph.tensor import to_bytes
from inferd.packed_weights import StoredWeights, view_key
from inferd.planning.plan import CompiledModel, Description, Placement, Plan, Step

#: The header has the magic, the SHA-256 of all that follows the header, and the length of the index.
_HEADER = struct.Struct("<8s32sQ")
_MAGIC = b"INFERDPL"
_ALIGNMENT = 64
_CHUNK_BYTES = 2**22

if TYPE_CHECKING:
    _AnyOperation = ops.Operation
else:
    _AnyOperation = Union[ops.OPERATIONS]  # noqa: UP007 (of a tuple)

_Ids = tuple[int, ...]


class _Record(msgspec.Struct, array_like=True):
    """A part of the index. Its fields are stored by position."""


class _Array(_Record):
    dtype: ElementType
    shape: tuple[int, ...]
    offset: int
    #: An array has a digest if it is part of the key of some packed weights.
    digest: bytes | None


class _Tensor(_Record):
    dtype: ElementType
    shape: Shape
    #: Scales, zero points, axis and block size.
    quantization: tuple[_Array, _Array, int | None, int | None] | None
    data: _Array | None
    known: Shape | None
    is_state: bool
    name: str


class _Graph(_Record):
    inputs: _Ids
    #: Each node is its operation, inputs, outputs and name. Its bodies are the plans of its step.
    nodes: list[tuple[_AnyOperation, _Ids, _Ids, str]]
    outputs: _Ids


class _Plan(_Record):
    inputs: _Ids
    steps: "list[tuple[str | None, _Graph, tuple[Placement, ...], list[_Plan]]]"
    outputs: _Ids


class Preface(_Record):
    """The start of the index, which can be read without the rest."""

    #: The cache's key for it, which a file that has been renamed cannot claim.
    key: str
    description: Description
    sources: Sources


class _Index(Preface):
    """All of a plan file but the arrays' bytes. Plans refer to tensors by their positions in `tensors`."""

    tensors: list[_Tensor]
    plans: dict[str, _Plan]
    initial_state: dict[str, _Array]
    assets: dict[str, _Array]
    packed: dict[str, _Array]


# Made on import, the decoders are shared by all workers.
_decode_preface = msgspec.msgpack.Decoder(Preface).decode
_decode_index = msgspec.msgpack.Decoder(_Index).decode


class PlanWriter:
    """Writes a compiled model as a plan file. It knows the file's `size` beforehand, so that room can be made."""

    def __init__(self, model: CompiledModel, key: str, sources: Sources) -> None:
        packer = _Packer(model.weights)
        self._packer = packer
        plans = {name: packer.plan(plan) for name, plan in model.plans.items()}
        state = {name: packer.array(array) for name, array in model.initial_state.items()}
        assets = {name: packer.array(array) for name, array in model.assets.items()}
        packed = {name: packer.array(array) for name, array in model.weights.arrays.items()}
        self.preface = Preface(key, model.description, sources)
        self._index = msgspec.msgpack.encode(
            _Index(key, model.description, sources, packer.tensors, plans, state, assets, packed)
        )
        self._gap = bytes(-(_HEADER.size + len(self._index)) % _ALIGNMENT)
        self.size = _HEADER.size + len(self._index) + len(self._gap) + packer.size + _ALIGNMENT

    def write(self, file: BinaryIO) -> None:
        digest = hashlib.sha256()
        file.seek(_HEADER.size)
        # Kernels may read a little past the last array.
        for chunk in chain([self._index, self._gap], self._packer.chunks(), [bytes(_ALIGNMENT)]):
            digest.update(chunk)
            file.write(chunk)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, digest.digest(), len(self._index)))
        file.flush()


def read_preface(file: BinaryIO) -> Preface | None:
    """Returns None if the preface cannot be read. Do not trust it until `is_intact` has checked the file."""
    try:
        file.seek(0)
        magic, _, length = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or length > os.fstat(file.fileno()).st_size:
            return None
        return _decode_preface(file.read(length))
    except (OSError, ValueError, RecursionError, struct.error, msgspec.DecodeError, InferdError):
        return None


def is_intact(file: BinaryIO) -> bool:
    """Checks every byte against the digest in the header."""
    try:
        file.seek(0)
        _, digest, _ = _HEADER.unpack(file.read(_HEADER.size))
        return bool(hashlib.file_digest(file, "sha256").digest() == digest)  # type: ignore[call-overload]
    except (OSError, struct.error):
        return False


class MappedPlan:
    """A mapped plan file. Its model's arrays are views of a read-only mapping, which lives as long as any of them."""

    def __init__(self, descriptor: int) -> None:
        self._mapping = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        view = memoryview(self._mapping)
        end = _HEADER.size + _HEADER.unpack_from(view)[2]
        index = _decode_index(view[_HEADER.size : end])
        start = end + -end % _ALIGNMENT
        self._packed_from = start + min((record.offset for record in index.packed.values()), default=0)
        unpacker = _Unpacker(view[start:], index)
        self.model = CompiledModel(
            index.description,
            {name: unpacker.plan(plan) for name, plan in index.plans.items()},
            {name: unpacker.array(array) for name, array in index.initial_state.items()},
            unpacker.weights,
            {name: unpacker.array(array) for name, array in index.assets.items()},
        )

    def read_ahead(self) -> None:
        """Has the kernel begin to read the packed weights, which a first run would otherwise fetch page by page."""
        self._mapping.madvise(mmap.MADV_WILLNEED, self._packed_from - self._packed_from % mmap.PAGESIZE)

    def release_constants(self) -> None:
        """Drops the constants' pages. Preparing touches some that no run needs, and the others come back on use."""
        self._mapping.madvise(mmap.MADV_DONTNEED, 0, self._packed_from)


class _Packer:
    """Turns plans into records, and gives each array its offset in the file."""

    def __init__(self, weights: StoredWeights) -> None:
        self._weights = weights
        self.tensors: list[_Tensor] = []
        self._ids: dict[Tensor, int] = {}
        self._arrays: dict[Hashable, tuple[Array, _Array]] = {}
        self.size = 0

    def array(self, array: Array) -> _Array:
        """Equal views of the same memory are stored once, and so are weights that several graphs have copies of."""
        digest = self._weights.known_digest(array)
        key = (digest, array.dtype, array.shape) if digest else view_key(array)
        if key not in self._arrays:
            self._arrays[key] = array, _Array(ElementType.of(array.dtype), array.shape, self.size, digest)
            self.size += array.nbytes + -array.nbytes % _ALIGNMENT
        return self._arrays[key][1]

    def chunks(self) -> Iterator[bytes | memoryview]:
        for array, _ in self._arrays.values():
            # An array that is not row-major is copied, so a large one goes in parts.
            count = min(array.nbytes // _CHUNK_BYTES, len(array)) if array.ndim else 0
            yield from map(to_bytes, np.array_split(array, count) if count > 1 else [array])
            yield bytes(-array.nbytes % _ALIGNMENT)

    def ids(self, tensors: Iterable[Tensor]) -> _Ids:
        return tuple(map(self._id, tensors))

    def plan(self, plan: Plan) -> _Plan:
        steps = [
            (step.driver, self._graph(step.graph), step.placements, [*map(self.plan, step.bodies)])
            for step in plan.steps
        ]
        return _Plan(self.ids(plan.inputs), steps, self.ids(plan.outputs))

    def _graph(self, graph: Graph) -> _Graph:
        nodes = [(node.op, self.ids(node.inputs), self.ids(node.outputs), node.name) for node in graph.nodes]
        return _Graph(self.ids(graph.inputs), nodes, self.ids(graph.outputs))

    def _id(self, tensor: Tensor) -> int:
        if tensor not in self._ids:
            self._ids[tensor] = len(self.tensors)
            quantization = None
            if own := tensor.quantization:
                # Zero points are nearly always all the same, and block-wise ones would be as large as the scales.
                are_same = own.zero_point.size and not np.ptp(own.zero_point)
                zero_points = own.zero_point.flat[:1].reshape(()) if are_same else own.zero_point
                quantization = self.array(own.scale), self.array(zero_points), own.axis, own.block_size
            data = self.array(tensor.value) if tensor.is_constant else None
            self.tensors.append(
                _Tensor(tensor.dtype, tensor.shape, quantization, data, tensor.known, tensor.is_state, tensor.name)
            )
        return self._ids[tensor]


class _Unpacker:
    """Turns records back into plans, whose arrays are views of the mapped file."""

    def __init__(self, arrays: memoryview, index: _Index) -> None:
        self._arrays = arrays
        self.weights = StoredWeights({key: self._view(record) for key, record in index.packed.items()})
        self._tensors = [self._tensor(record) for record in index.tensors]

    def array(self, record: _Array) -> Array:
        array = self._view(record)
        if record.digest:
            self.weights.know(array, record.digest)
        return array

    def _view(self, record: _Array) -> Array:
        flat = np.frombuffer(self._arrays, record.dtype.numpy, math.prod(record.shape), record.offset)
        return flat.reshape(record.shape)

    def plan(self, record: _Plan) -> Plan:
        steps = (
            Step(driver, self._graph(graph), placements, tuple(map(self.plan, bodies)))
            for driver, graph, placements, bodies in record.steps
        )
        return Plan(self._resolve(record.inputs), tuple(steps), self._resolve(record.outputs))

    def _graph(self, record: _Graph) -> Graph:
        nodes = (
            Node(op, self._resolve(inputs), self._resolve(outputs), name=name)
            for op, inputs, outputs, name in record.nodes
        )
        return Graph(self._resolve(record.inputs), tuple(nodes), self._resolve(record.outputs))

    def _resolve(self, ids: _Ids) -> tuple[Tensor, ...]:
        return tuple(self._tensors[index] for index in ids)

    def _tensor(self, record: _Tensor) -> Tensor:
        quantization = None
        if record.quantization:
            scales, zero_points, axis, block_size = record.quantization
            spread = np.broadcast_to(self._view(zero_points), scales.shape)
            quantization = Quantization(self.array(scales), spread, axis, block_size)
        data = self.array(record.data) if record.data else None
        return Tensor(record.dtype, record.shape, quantization, data, record.known, record.is_state, record.name)
