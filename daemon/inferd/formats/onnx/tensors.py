"""ONNX's types and constants."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from inferd.files import ModelFiles
from inferd.formats.common import array_from, checked_sizes
from inferd.formats.flatbuffer import region
from inferd.graph import Array, ElementType, Tensor
from inferd.graph.enums import VALUE_TYPES, EnumTable, ValueType
from inferd.graph.errors import ModelError, UnsupportedError

_RENAMED = {ElementType.FLOAT32: "FLOAT", ElementType.FLOAT64: "DOUBLE"}
_WITHOUT_OPERATIONS = (ElementType.UNDEFINED, ElementType.STRING)
_DATA_TYPES = EnumTable(
    "ONNX data type", {kind: _RENAMED.get(kind, kind.name) for kind in ElementType if kind not in _WITHOUT_OPERATIONS}
)


def element_type(code: int) -> ElementType:
    known = onnx.TensorProto.DataType
    return _DATA_TYPES.decode(known.Name(code) if code in known.values() else str(code))


def type_code(dtype: ElementType) -> int:
    return int(onnx.TensorProto.DataType.Value(_DATA_TYPES.encode(dtype)))


def declared_rank(value: onnx.ValueInfoProto) -> int | None:
    declared = value.type.tensor_type
    return len(declared.shape.dim) if declared.HasField("shape") else None


def dim_names(value: onnx.ValueInfoProto) -> tuple[str, ...]:
    # Paddle's exporter and others write a question mark for a free dimension that has no name.
    return tuple("" if dim.dim_param == "?" else str(dim.dim_param) for dim in value.type.tensor_type.shape.dim)


def read_input(value: onnx.ValueInfoProto) -> Tensor:
    if (kind := VALUE_TYPES.decode(value.type.WhichOneof("value") or "none")) is not ValueType.TENSOR:
        raise UnsupportedError(f"{kind} as the input '{value.name}'")
    if declared_rank(value) is None:
        raise UnsupportedError(f"input '{value.name}' of unknown rank")
    declared = value.type.tensor_type
    if declared.elem_type == onnx.TensorProto.STRING:
        raise UnsupportedError(f"strings as the input '{value.name}'")
    # Some exporters write a free dimension as -1.
    sizes = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in declared.shape.dim]
    checked_sizes(size or 0 for size in sizes)
    return Tensor(element_type(declared.elem_type), tuple(sizes), name=str(value.name))


def read_constant(proto: onnx.TensorProto, files: ModelFiles) -> Tensor:
    return Tensor.constant(_elements(proto, files), name=str(proto.name))


def _elements(proto: onnx.TensorProto, files: ModelFiles) -> Array:
    dtype = element_type(proto.data_type)
    shape = checked_sizes(proto.dims)
    if proto.HasField("segment"):
        raise UnsupportedError(f"tensor '{proto.name}' in segments")
    try:
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            *_, data = external_bytes(proto, files)
            return _from_bytes(data, dtype, shape)
        if proto.HasField("raw_data"):
            return _from_bytes(memoryview(proto.raw_data), dtype, shape)
        if dtype in (ElementType.INT4, ElementType.UINT4):
            return _from_bytes(np.array(proto.int32_data).astype(np.uint8).data, dtype, shape)
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise ModelError(f"truncated or corrupt file: tensor '{proto.name}': {error}") from None


def read_sparse(proto: onnx.SparseTensorProto, files: ModelFiles) -> Tensor:
    """Reads a sparse tensor as a dense one. An index is a position in the flattened tensor, or a row of coordinates."""
    shape = checked_sizes(proto.dims)
    values = read_constant(proto.values, files).value
    dense = np.zeros(math.prod(shape), values.dtype)
    if values.size:
        indices = read_constant(proto.indices, files).value
        bounds = shape if indices.ndim == 2 else (dense.size,)
        fits = indices.dtype.kind == "i" and indices.shape in ((values.size,), (values.size, len(shape) or -1))
        if not (fits and values.ndim == 1 and ((indices >= 0) & (indices < bounds)).all()):
            raise ModelError(f"corrupt file: the indices of the sparse tensor '{proto.values.name}' do not fit it")
        dense[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
    return Tensor.constant(dense.reshape(shape), name=str(proto.values.name))


def external_bytes(proto: onnx.TensorProto, files: ModelFiles) -> tuple[str, int, memoryview]:
    """Returns the file that has the tensor, its offset there, and its bytes."""
    fields = {entry.key: entry.value for entry in proto.external_data}
    location = str(fields.get("location", ""))
    offset = int(fields.get("offset", 0))
    if (content := files.beside(location)) is None:
        raise ModelError(f"tensor '{proto.name}' is in {location}, which does not exist")
    length = int(fields.get("length", max(len(content) - offset, 0)))
    data = region(memoryview(content), offset, length, location)
    if "length" not in fields:  # Other tensors may follow this one in the file.
        data = data[: _stored_size(element_type(proto.data_type), tuple(proto.dims))]
    return location, offset, data


def _stored_size(dtype: ElementType, shape: tuple[int, ...]) -> int:
    count = math.prod(shape)
    return (count + 1) // 2 if dtype in (ElementType.INT4, ElementType.UINT4) else count * dtype.size


def _from_bytes(data: memoryview, dtype: ElementType, shape: tuple[int, ...]) -> Array:
    if len(data) != _stored_size(dtype, shape):
        raise ValueError(f"{dtype}{list(shape)} needs {_stored_size(dtype, shape)} bytes and has {len(data)}")
    if dtype is ElementType.BOOL:
        return np.asarray(array_from(data, ElementType.UINT8, shape) != 0)
    if dtype not in (ElementType.INT4, ElementType.UINT4):
        return array_from(data, dtype, shape)
    pairs = np.frombuffer(data, np.uint8)
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1)
    return nibbles[: math.prod(shape)].view(dtype.numpy).reshape(shape)
