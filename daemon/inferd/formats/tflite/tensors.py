"""The tensors that a subgraph declares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from inferd.formats.common import array_from, checked_sizes
from inferd.formats.flatbuffer import Table, item
from inferd.formats.tflite.sparsity import stored_positions
from inferd.graph import Array, ElementType, Encoding, Quantization, Tensor
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.limits import MAX_NAME_LENGTH

# The types are in the order of their codes.
_TYPE_NAMES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant uint32
uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
_TYPES = dict(enumerate(_TYPE_NAMES.split()))
#: A complex number is a last axis of two real ones. A resource has no elements at all.
_STORED_AS = {"complex64": "float32", "complex128": "float64", "int2": "int4", "resource": "int32"}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_BLOCK_WISE = 2
#: This stands in for the scale of a channel or a tensor that is all zeros, which converters may give as 0.
_MIN_SCALE = np.float32(1e-20)


@dataclass(frozen=True)
class DeclaredTensor:
    """A tensor as a subgraph declares it.

    The shape of a computed one may be missing or stale, and is inferred instead.
    """

    name: str
    #: This is never quantised if it has 32 bits or more, since kernels take those integers as they are.
    tensor: Tensor
    #: This has the quantisation that the file gives, for the few operators that heed it in such a tensor.
    scaled: Encoding
    #: This is its shape, with a size for each free dimension.
    sizes: tuple[int, ...]
    type_name: str
    #: This is false where an empty shape may mean that the converter did not know the rank.
    has_rank: bool

    @property
    def is_complex(self) -> bool:
        return self.type_name.startswith("complex")

    @property
    def cleared(self) -> Tensor:
        """Returns a variable as LiteRT resets it: zero bytes, but for int8, which starts at its zero point."""
        dtype, quantization = self.tensor.encoding
        start = quantization.zero_point.flat[0] if quantization and dtype is ElementType.INT8 else 0
        return Tensor.constant(np.broadcast_to(np.array(start, dtype.numpy), self.sizes), quantization)


class Declarations:
    """The tensors of one subgraph, by index.

    Each is read when it is first used, so that a tensor that nothing reads cannot refuse a model.
    """

    def __init__(self, tables: list[Table], buffer: Callable[[int], memoryview]) -> None:
        self._tables = tables
        self._buffer = buffer
        self._read: dict[int, DeclaredTensor] = {}

    def __getitem__(self, index: int) -> DeclaredTensor:
        if index not in self._read:
            self._read[index] = self._declared(item(self._tables, index, "tensor"))
        return self._read[index]

    def name(self, index: int) -> str:
        """Returns a tensor's name without reading the rest, which might be refused."""
        return item(self._tables, index, "tensor").string(3)

    def is_variable(self, index: int) -> bool:
        return bool(item(self._tables, index, "tensor").integer(5, "B"))

    def _declared(self, table: Table) -> DeclaredTensor:
        name = _type_name(table)
        tensor = self._plain(table)
        sizes = tensor.fixed_shape
        quantization = self._quantization(table.table(4), sizes) if tensor.dtype.is_integer else None
        if name == "int16" and not quantization and len(_scales(table)) and self._is_16x8:
            quantization = Quantization.of(_MIN_SCALE)
        if not tensor.is_constant and (signature := table.integers(7)):
            shape = tuple(None if size == -1 else size for size in signature) + (2,) * name.startswith("complex")
            tensor = tensor.with_shape(shape)
        if tensor.dtype.size < 4:
            tensor = replace(tensor, quantization=quantization)
        if tensor.is_constant:
            tensor = replace(tensor, name=table.string(3)[:MAX_NAME_LENGTH])
        tensor.check()
        has_rank = bool(table.integers(0) or table.integer(8, "B"))
        return DeclaredTensor(table.string(3), tensor, Encoding(tensor.dtype, quantization), sizes, name, has_rank)

    @cached_property
    def _is_16x8(self) -> bool:
        """Returns whether activations have 16 bits.

        A scale of 0 then marks a tensor of zeros, and otherwise plain integers.
        """
        return any(_TYPES.get(x.integer(1, "b")) == "int16" and _is_any_set(_scales(x)) for x in self._tables)

    def _plain(self, table: Table) -> Tensor:
        if table.integer(10):
            raise UnsupportedError("a tensor in an external buffer")
        name = _type_name(table)
        dtype = ElementType(_STORED_AS.get(name, name))
        sizes = checked_sizes(table.integers(0) + (2,) * name.startswith("complex"))
        data = self._buffer(table.integer(2))
        if sparsity := table.table(6):
            positions = stored_positions(sparsity, sizes)
            dense = np.zeros(sizes, dtype.numpy)
            dense.reshape(-1)[positions] = _elements(data, name, dtype, len(positions))
            return Tensor.constant(dense)
        if data or 0 in sizes:
            return Tensor.constant(_elements(data, name, dtype, math.prod(sizes)).reshape(sizes))
        if name == "int2":
            raise UnsupportedError("a computed tensor of type int2")
        return Tensor(dtype, sizes)

    def _quantization(self, table: Table | None, sizes: tuple[int, ...]) -> Quantization | None:
        if table and (kind := table.integer(4, "B")):
            if kind != _BLOCK_WISE:
                raise UnsupportedError("custom or multi-axis quantisation")
            return self._block_wise(table.required(5, "a block-wise quantisation"), sizes)
        if not table:
            return None
        scales = table.array(2, "f")
        if not _is_any_set(scales):
            return None
        zero_points = table.array(3, "q")
        zero_point = zero_points if len(zero_points) > 1 else zero_points.sum()
        if len(scales) == 1:
            return Quantization.of(scales[0], zero_point)
        # Old converters give the bias of a depthwise convolution the axis of its weights.
        return Quantization.of(_usable(scales), zero_point, axis=table.integer(6, "i") if len(sizes) > 1 else 0)

    def _block_wise(self, table: Table, sizes: tuple[int, ...]) -> Quantization:
        """Blocks lie along the last axis, whichever the file names."""
        block = table.integer(2, "i")
        if not sizes or table.integers(3) not in ((), (1,) * (len(sizes) - 1) + (block,)):
            raise UnsupportedError("quantisation blocks of more than one axis")
        if block <= 0 or sizes[-1] % block:
            raise ModelError(f"corrupt file: {sizes[-1]} elements make no quantisation blocks of {block}")

        def per_block(index: int) -> Array:
            values = self._plain(item(self._tables, index, "tensor")).data
            if values is None or values.size * block != math.prod(sizes):
                raise ModelError("corrupt file: a tensor lacks the scales or zero points of its blocks")
            return values.reshape(*sizes[:-1], sizes[-1] // block)

        scales = per_block(table.integer(0, "i"))
        zero_points = table.integer(1, "i")
        zero_point = 0 if zero_points == -1 else per_block(zero_points)
        with np.errstate(all="ignore"):
            return Quantization.of(_usable(scales.astype(np.float32)), zero_point, len(sizes) - 1, block)


def _type_name(table: Table) -> str:
    code = table.integer(1, "b")
    name = _TYPES.get(code, str(code))
    if code not in _TYPES or name in ("string", "variant") or name.startswith("float8"):
        raise UnsupportedError(f"a tensor of type {name}")
    return name


def _scales(table: Table) -> Array:
    quantization = table.table(4)
    return quantization.array(2, "f") if quantization else np.empty(0, np.float32)


def _is_any_set(scales: Array) -> bool:
    return bool(scales.view("u4").any())  # as floats, a NaN may signal


def _usable(scales: Array) -> Array:
    return np.where((scales >= 0) & (scales < _MIN_SCALE), _MIN_SCALE, scales)


def _elements(data: memoryview, type_name: str, dtype: ElementType, count: int) -> Array:
    if dtype is ElementType.BOOL:
        return np.asarray(array_from(data, ElementType.UINT8, [count]) != 0)
    if not (bits := _PACKED_BITS.get(type_name)):
        return array_from(data, dtype, [count])
    # The first element is in the lowest bits. Each is shifted to the top and back, which extends its sign.
    per_byte = 8 // bits
    packed = array_from(data, ElementType.UINT8 if type_name == "uint4" else ElementType.INT8, [-(-count // per_byte)])
    elements = np.stack([packed << shift >> 8 - bits for shift in range(8 - bits, -1, -bits)], -1)
    return elements.reshape(-1)[:count].astype(dtype.numpy)
