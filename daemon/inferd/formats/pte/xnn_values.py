"""The values of an XNNPACK payload: their types, their quantisation and their constant data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from inferd.formats.common import array_from, checked_sizes
from inferd.formats.flatbuffer import Table, item, region
from inferd.formats.storage import StoredTensor
from inferd.graph import Array, ElementType, Encoding, Quantization, Tensor
from inferd.graph.errors import ModelError, UnsupportedError

# The numbers are the payload's own, not XNNPACK's.
_DATATYPES = {
    1: ElementType.FLOAT32,
    2: ElementType.FLOAT16,
    3: ElementType.INT8,
    4: ElementType.UINT8,
    5: ElementType.INT32,
    6: ElementType.INT8,
    7: ElementType.INT32,
    8: ElementType.UINT4,
    9: ElementType.INT8,
    10: ElementType.UINT4,
    12: ElementType.INT32,
    14: ElementType.BFLOAT16,
}
_PLAIN = 1
_QUANTIZED = 2
_PER_CHANNEL = 1
_PER_TENSOR = 2
_DYNAMIC = 3
_PER_GROUP = 4
_INPUT = 1
_OUTPUT = 2
_NIBBLE_ZERO = 8
#: The runtime rounds old float32 group scales to bfloat16 by this factor and a truncation.
_BFLOAT16_ROUNDING = np.float32(1.00389105)


class Constants:
    """A program's named data. Each `ValueReader` adds what it decodes to `arrays`, so shared weights are read once."""

    def __init__(self, named: Callable[[str], memoryview]) -> None:
        self.named = named
        self.arrays: dict[tuple[str, ElementType, tuple[int, ...]], Array] = {}


@dataclass(frozen=True)
class XnnValue:
    """A tensor as an XNNPACK payload declares it."""

    id: int
    encoding: Encoding
    constant: Tensor | None
    #: This is its position among the arguments of the delegate's instruction.
    external_id: int
    is_input: bool
    is_output: bool
    #: If it is quantised anew on each run, this many trailing axes share a scale.
    dynamic_axes: int | None


class ValueReader:
    """Decodes the values of one XNNPACK payload."""

    def __init__(self, graph: Table, payload_constants: memoryview | None, shared: Constants) -> None:
        """`payload_constants` is None for a payload with no header, whose constants are inside the graph."""
        self._region = payload_constants
        self._shared = shared
        self._entries = graph.tables(6 if payload_constants is None else 8)

    def read(self, entry: Table) -> XnnValue:
        kind, table = entry.union(0, "an XNNPACK value")
        if kind not in (_PLAIN, _QUANTIZED):
            raise UnsupportedError(f"XNNPACK value kind {kind}")
        scheme, parameters = table.union(1, "quantisation") if kind == _QUANTIZED else (0, table)
        tensor = _tensor_of(kind, table)
        if (dtype := _DATATYPES.get(tensor.integer(0, "h"))) is None:
            raise UnsupportedError(f"XNNPACK datatype {tensor.integer(0, 'h')}")
        dims = checked_sizes(tensor.integers(2, "I"))
        flags = tensor.integer(5)
        data_index = tensor.integer(3)
        if flags & ~(_INPUT | _OUTPUT):
            raise UnsupportedError(f"XNNPACK value flags {flags:#x}")
        quantization = self._quantization(scheme, parameters, dtype, dims)
        constant = Tensor.constant(self._array(data_index, dtype, dims), quantization) if data_index else None
        if constant:
            constant.check()
        if scheme == _DYNAMIC:
            dynamic_axes: int | None = parameters.integer(0, "i")
        else:
            # The oldest files mark a float input for dynamic quantisation, instead of converting it in a node.
            dynamic_axes = 1 if tensor.integer(7, "h") else None
        return XnnValue(
            id=tensor.integer(6),
            encoding=Encoding(dtype, quantization),
            constant=constant,
            external_id=tensor.integer(4),
            is_input=bool(flags & _INPUT),
            is_output=bool(flags & _OUTPUT),
            dynamic_axes=dynamic_axes,
        )

    def stored(self, entries: list[Table]) -> Iterator[StoredTensor]:
        """Yields all constants, with none decoded. Those that belong to no value are scales, and count as vectors."""
        values = (_tensor_of(*entry.union(0, "an XNNPACK value")) for entry in entries)
        tensors = {tensor.integer(3): tensor for tensor in values}
        # The first entry stands for no data.
        for index, entry in enumerate(self._entries[1:], 1):
            if tensor := tensors.get(index):
                is_float32 = _DATATYPES.get(tensor.integer(0, "h")) is ElementType.FLOAT32
                yield StoredTensor(self._data(entry), tensor.integers(2, "I"), is_float32)
            else:
                yield StoredTensor(self._data(entry), (), is_float32=False)

    def _quantization(
        self, scheme: int, table: Table, dtype: ElementType, dims: tuple[int, ...]
    ) -> Quantization | None:
        zero_point = _NIBBLE_ZERO if dtype is ElementType.UINT4 else 0
        if scheme in (0, _DYNAMIC):
            return None
        if scheme == _PER_TENSOR:
            return Quantization.of(table.real(0), table.integer(1, "i"))
        if scheme == _PER_CHANNEL:
            axis = table.integer(1, "i")
            index = table.integer(2)
            scales = self._array(index, ElementType.FLOAT32, (table.integer(3),)) if index else table.array(0, "f")
            return Quantization.of(scales, zero_point, axis)
        if scheme != _PER_GROUP:
            raise UnsupportedError(f"XNNPACK quantisation kind {scheme}")
        group = table.integer(2, "i")
        index = table.integer(4)
        if len(dims) != 2 or group <= 0 or dims[1] % group:
            raise ModelError(f"corrupt file: weights of {list(dims)} have groups of {group}")
        shape = (dims[0], dims[1] // group)
        if index:
            return Quantization.of(self._array(index, ElementType.BFLOAT16, shape), zero_point, 1, group)
        with np.errstate(all="ignore"):
            rounded = array_from(table.array(0, "f").tobytes(), ElementType.FLOAT32, shape) * _BFLOAT16_ROUNDING
        return Quantization.of((rounded.view(np.uint32) & 0xFFFF0000).view(np.float32), zero_point, 1, group)

    def _array(self, index: int, dtype: ElementType, dims: tuple[int, ...]) -> Array:
        entry = item(self._entries, index, "XNNPACK constant")
        if self._region is None or not entry.string(2):
            return _decode(self._data(entry), dtype, dims)
        if (key := (entry.string(2), dtype, dims)) not in self._shared.arrays:
            self._shared.arrays[key] = _decode(self._data(entry), dtype, dims)
        return self._shared.arrays[key]

    def _data(self, entry: Table) -> memoryview:
        if self._region is None:
            return entry.data(0)
        if name := entry.string(2):
            return self._shared.named(name)
        return region(self._region, entry.integer(0, "Q"), entry.integer(1, "Q"), "a constant")


def _tensor_of(kind: int, table: Table) -> Table:
    return table.required(0, "an XNNPACK tensor") if kind == _QUANTIZED else table


def _decode(data: memoryview, dtype: ElementType, dims: tuple[int, ...]) -> Array:
    if dtype is not ElementType.UINT4:
        return array_from(data, dtype, dims)
    # Two values share a byte, with the even index in the low half. Each row is padded to whole bytes.
    rows = math.prod(dims[:-1])
    columns = dims[-1] if dims else 1
    pairs = array_from(data, ElementType.UINT8, (rows, (columns + 1) // 2))
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(rows, 2 * pairs.shape[1])[:, :columns]
    return nibbles.reshape(dims).astype(dtype.numpy)
