"""ONNX's types and constants."""

import onnx
from onnx import numpy_helper

from inferd.files import ModelFiles
from inferd.formats.common import array_from, checked_sizes
from inferd.formats.flatbuffer import region
from inferd.graph import ElementType, Tensor
from inferd.graph.enums import VALUE_TYPES, EnumTable, ValueType
from inferd.graph.errors import ModelError, UnsupportedError

_RENAMED = {ElementType.FLOAT32: "FLOAT", ElementType.FLOAT64: "DOUBLE"}
_WITHOUT_OPERATIONS = (ElementType.UNDEFINED, ElementType.STRING, ElementType.INT4, ElementType.UINT4)
_DATA_TYPES = EnumTable(
    "ONNX data type", {kind: _RENAMED.get(kind, kind.name) for kind in ElementType if kind not in _WITHOUT_OPERATIONS}
)


def element_type(code: int) -> ElementType:
    known = onnx.TensorProto.DataType
    return _DATA_TYPES.decode(known.Name(code) if code in known.values() else str(code))


def read_input(value: onnx.ValueInfoProto) -> Tensor:
    if (kind := VALUE_TYPES.decode(value.type.WhichOneof("value") or "none")) is not ValueType.TENSOR:
        raise UnsupportedError(f"{kind} as the input '{value.name}'")
    declared = value.type.tensor_type
    if not declared.HasField("shape"):
        raise UnsupportedError(f"input '{value.name}' of unknown rank")
    # Some exporters write a free dimension as -1.
    sizes = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in declared.shape.dim]
    checked_sizes(size or 0 for size in sizes)
    return Tensor(element_type(declared.elem_type), tuple(sizes))


def read_constant(proto: onnx.TensorProto, files: ModelFiles) -> Tensor:
    dtype, shape = element_type(proto.data_type), checked_sizes(proto.dims)
    try:
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            return Tensor.constant(numpy_helper.to_array(proto))
        fields = {entry.key: entry.value for entry in proto.external_data}
        location, offset = str(fields.get("location", "")), int(fields.get("offset", 0))
        if (content := files.beside(location)) is None:
            raise ModelError(f"tensor '{proto.name}' is in {location}, which does not exist")
        length = int(fields.get("length", max(len(content) - offset, 0)))
    except ValueError as error:
        raise ModelError(f"corrupt file: tensor '{proto.name}': {error}") from None
    return Tensor.constant(array_from(region(memoryview(content), offset, length, location), dtype, shape))
