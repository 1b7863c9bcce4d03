"""A compiled model as one file that workers map: a header, an index in MessagePack, then aligned arrays.

Only the code that wrote a file ever reads it, since the cache's keys cover our own source; so it has no versions.
"""

import hashlib
import math
import mmap
import struct
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, Union

import msgspec
import numpy as np

from inferd.graph import Array, ElementType, Graph, Node, Quantization, Tensor, ops
from inferd.graph.shapes import Shape
from inferd.graph.tensor import to_bytes
from inferd.planning.plan import CompiledModel, Description, Placement, Plan, Step

# The magic, the SHA-256 of all that follows the header, and the length of the index.
_HEADER = struct.Struct("<8s32sQ")
_MAGIC = b"INFERDPL"
_ALIGNMENT = 64

if TYPE_CHECKING:
    _AnyOperation = ops.Operation
else:
    _AnyOperation = Union[ops.OPERATIONS]  # noqa: UP007 (of a tuple)

_Ids = tuple[int, ...]


class _Record(msgspec.Struct, array_like=True):
    pass


class _Array(_Record):
    dtype: ElementType
    shape: tuple[int, ...]
    offset: int


class _Tensor(_Record):
    dtype: ElementType
    shape: Shape
    #: Scales, zero points, axis and block size.
    quantization: tuple[_Array, _Array, int | None, int | None] | None
    data: _Array | None
    known: Shape | None


class _Graph(_Record):
    inputs: _Ids
    #: Without their bodies, which a step has as plans.
    nodes: list[tuple[_AnyOperation, _Ids, _Ids]]
    outputs: _Ids


class _Plan(_Record):
    inputs: _Ids
    steps: "list[tuple[str | None, _Graph, tuple[Placement, ...], list[_Plan]]]"
    outputs: _Ids


class Preface(_Record):
    """The start of the index, which can be read without the rest."""

    description: Description
    #: The SHA-256 of each file that was read, or None for one that was looked for and missing.
    sources: dict[str, str | None]


class _Index(Preface):
    tensors: list[_Tensor]
    plans: dict[str, _Plan]
    initial_state: dict[str, _Array]


def write_plan_file(file: BinaryIO, model: CompiledModel, sources: dict[str, str | None]) -> None:
    packer = _Packer()
    plans = {name: packer.plan(plan) for name, plan in model.plans.items()}
    state = {name: packer.array(array) for name, array in model.initial_state.items()}
    index = msgspec.msgpack.encode(_Index(model.description, sources, packer.tensors, plans, state))
    digest = hashlib.sha256()
    file.seek(_HEADER.size)
    for chunk in chain([index, bytes(-(_HEADER.size + len(index)) % _ALIGNMENT)], packer.chunks()):
        digest.update(chunk)
        file.write(chunk)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, digest.digest(), len(index)))
    file.flush()


def read_preface(file: BinaryIO) -> Preface | None:
    """Checks every byte of the file first. None if it is damaged."""
    file.seek(0)
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    magic, digest, length = _HEADER.unpack(header)
    actual = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
    if magic != _MAGIC or actual != digest or length > file.tell():
        return None
    file.seek(_HEADER.size)
    try:
        return msgspec.msgpack.decode(file.read(length), type=Preface)
    except msgspec.DecodeError:
        return None


def map_plan_file(descriptor: int) -> CompiledModel:
    """Arrays are views of a read-only mapping, which lives for as long as any of them."""
    mapping = memoryview(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))
    end = _HEADER.size + _HEADER.unpack_from(mapping)[2]
    index = msgspec.msgpack.decode(mapping[_HEADER.size : end], type=_Index)
    unpacker = _Unpacker(mapping[end + -end % _ALIGNMENT :], index.tensors)
    return CompiledModel(
        index.description,
        {name: unpacker.plan(plan) for name, plan in index.plans.items()},
        {name: unpacker.array(array) for name, array in index.initial_state.items()},
    )


class _Packer:
    def __init__(self) -> None:
        self.tensors: list[_Tensor] = []
        self._ids: dict[Tensor, int] = {}
        self._arrays: dict[Hashable, tuple[Array, _Array]] = {}
        self._size = 0

    def array(self, array: Array) -> _Array:
        """Equal views of the same memory are stored once, as the weights that methods share are."""
        key = (array.ctypes.data, array.dtype, array.shape, array.strides)
        if key not in self._arrays:
            self._arrays[key] = array, _Array(ElementType.of(array.dtype), array.shape, self._size)
            self._size += array.nbytes + -array.nbytes % _ALIGNMENT
        return self._arrays[key][1]

    def chunks(self) -> Iterator[bytes | memoryview]:
        for array, _ in self._arrays.values():
            yield to_bytes(array)
            yield bytes(-array.nbytes % _ALIGNMENT)

    def ids(self, tensors: Iterable[Tensor]) -> _Ids:
        return tuple(map(self._id, tensors))

    def plan(self, plan: Plan) -> _Plan:
        steps = [(s.driver, self._graph(s.graph), s.placements, [*map(self.plan, s.bodies)]) for s in plan.steps]
        return _Plan(self.ids(plan.inputs), steps, self.ids(plan.outputs))

    def _graph(self, graph: Graph) -> _Graph:
        nodes = [(node.op, self.ids(node.inputs), self.ids(node.outputs)) for node in graph.nodes]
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
            self.tensors.append(_Tensor(tensor.dtype, tensor.shape, quantization, data, tensor.known))
        return self._ids[tensor]


class _Unpacker:
    def __init__(self, arrays: memoryview, tensors: Iterable[_Tensor]) -> None:
        self._arrays = arrays
        self._tensors = [self._tensor(record) for record in tensors]

    def array(self, record: _Array) -> Array:
        flat = np.frombuffer(self._arrays, record.dtype.numpy, math.prod(record.shape), record.offset)
        return flat.reshape(record.shape)

    def plan(self, record: _Plan) -> Plan:
        steps = (
            Step(driver, self._graph(graph), placements, tuple(map(self.plan, bodies)))
            for driver, graph, placements, bodies in record.steps
        )
        return Plan(self._resolve(record.inputs), tuple(steps), self._resolve(record.outputs))

    def _graph(self, record: _Graph) -> Graph:
        nodes = (Node(op, self._resolve(inputs), self._resolve(outputs)) for op, inputs, outputs in record.nodes)
        return Graph(self._resolve(record.inputs), tuple(nodes), self._resolve(record.outputs))

    def _resolve(self, ids: _Ids) -> tuple[Tensor, ...]:
        return tuple(self._tensors[index] for index in ids)

    def _tensor(self, record: _Tensor) -> Tensor:
        quantization = None
        if record.quantization:
            scales, zero_points, axis, block_size = record.quantization
            spread = np.broadcast_to(self.array(zero_points), scales.shape)
            quantization = Quantization(self.array(scales), spread, axis, block_size)
        data = self.array(record.data) if record.data else None
        return Tensor(record.dtype, record.shape, quantization, data, record.known)
