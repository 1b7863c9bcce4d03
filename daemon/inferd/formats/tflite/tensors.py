"""The tensors that a subgraph declares."""

from inferd.formats.common import array_from, checked_sizes
from inferd.formats.flatbuffer import Table, item, region
from inferd.graph import ElementType, Quantization, Tensor
from inferd.graph.enums import EnumTable
from inferd.graph.errors import UnsupportedError

_TENSOR_TYPES = EnumTable(
    "TFLite tensor type",
    {
        ElementType.FLOAT32: 0,
        ElementType.FLOAT16: 1,
        ElementType.INT32: 2,
        ElementType.UINT8: 3,
        ElementType.INT64: 4,
        ElementType.BOOL: 6,
        ElementType.INT16: 7,
        ElementType.INT8: 9,
        ElementType.FLOAT64: 10,
        ElementType.UINT64: 12,
        ElementType.UINT32: 15,
        ElementType.UINT16: 16,
        ElementType.BFLOAT16: 18,
    },
)


def read_tensor(table: Table, buffers: list[Table], file: memoryview) -> Tensor:
    """As declared. The shape of one that is computed may be missing or stale, and is inferred instead."""
    for feature, is_used in (
        ("variable tensor", table.integer(5, "B")),
        ("sparse tensor", table.has(6)),
        ("tensor in an external buffer", table.integer(10)),
    ):
        if is_used:
            raise UnsupportedError(f"TFLite {feature}")
    dtype, sizes = _TENSOR_TYPES.decode(table.integer(1, "b")), checked_sizes(table.integers(0))
    quantization = _quantization(table.table(4), len(sizes)) if dtype.is_integer else None
    buffer = item(buffers, table.integer(2), "buffer")
    offset = buffer.integer(1, "Q")
    data = region(file, offset, buffer.integer(2, "Q"), "a buffer") if offset > 1 else buffer.data(0)
    if data:
        tensor = Tensor.constant(array_from(data, dtype, sizes), quantization)
    else:
        tensor = Tensor(dtype, tuple(None if size == -1 else size for size in table.integers(7) or sizes), quantization)
    tensor.check()
    return tensor


def _quantization(table: Table | None, rank: int) -> Quantization | None:
    if table and table.integer(4, "B"):
        raise UnsupportedError("TFLite custom or block-wise quantisation")
    if not table or not len(scales := table.array(2, "f")):
        return None
    if not scales.all():
        raise UnsupportedError("TFLite quantisation scale of 0")
    zero_points = table.array(3, "q")
    zero_point = zero_points if len(zero_points) > 1 else zero_points.sum()
    if len(scales) == 1:
        return Quantization.of(scales[0], zero_point)
    # Old converters give the bias of a depthwise convolution the axis of its weights.
    return Quantization.of(scales, zero_point, axis=table.integer(6, "i") if rank > 1 else 0)
