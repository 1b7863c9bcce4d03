"""An operator's options: a table of the schema for a builtin, and mostly a FlexBuffers map for a custom one."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from flatbuffers import flexbuffers

from inferd.formats.flatbuffer import Table
from inferd.graph.errors import ModelError

_Value = TypeVar("_Value")

#: This is added to the type of options that are in the operator's second union.
_SECOND = 1000
_WINDOW = "padding:b stride_w stride_h"
_POOL = (5, f"{_WINDOW} filter_w filter_h activation:b")
_REDUCER = (27, "keep_dims:b")
_CONV_3D = (106, "padding:b stride_d stride_w stride_h activation:b dilation_d=1 dilation_w=1 dilation_h=1")
_RANDOM = (114, "seed:q seed2:q")
_CLIPS = "activation:b cell_clip proj_clip"
_INDEXED_WINDOWS = "window_axes dropped_axes indexed_axes vector_axis:q"

#: Each operator has its type of options, and its fields up to the last that we read, as `name[:code][=default]`.
_TABLES = {
    "ADD": (11, "activation:b"),
    "ARG_MAX": (40, "type:b"),
    "ARG_MIN": (57, "type:b"),
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": (101, "adj_x:b adj_y:b"),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (69, f"{_CLIPS} merge_outputs:b time_major:b=1"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (70, "time_major:b activation:b merge_outputs:b"),
    "BUCKETIZE": (115, "boundaries"),
    "CALL_ONCE": (103, "init"),
    "CONCATENATION": (10, "axis activation:b"),
    "CONV_2D": (1, f"{_WINDOW} activation:b dilation_w=1 dilation_h=1"),
    "CONV_3D": _CONV_3D,
    "CONV_3D_TRANSPOSE": _CONV_3D,
    "CUMSUM": (102, "exclusive:b reverse:b"),
    "DEPTH_TO_SPACE": (94, "block_size"),
    "DEPTHWISE_CONV_2D": (2, f"{_WINDOW} depth_multiplier activation:b dilation_w=1 dilation_h=1"),
    "DIV": (29, "activation:b"),
    "EMBEDDING_LOOKUP_SPARSE": (20, "combiner:b"),
    "FAKE_QUANT": (58, "min max num_bits narrow_range:b"),
    "FULLY_CONNECTED": (8, "activation:b weights_format:b keep_num_dims:b asymmetric:b bias_type:b quant_spec"),
    "GATHER": (23, "axis batch_dims"),
    "GELU": (116, "approximate:b"),
    "IF": (92, "then else"),
    "L2_NORMALIZATION": (12, "activation:b"),
    "L2_POOL_2D": _POOL,
    "LEAKY_RELU": (75, "alpha"),
    "LOCAL_RESPONSE_NORMALIZATION": (13, "radius bias alpha beta"),
    "LSH_PROJECTION": (4, "type:b"),
    "LSTM": (14, f"{_CLIPS} kernel_type:b"),
    "MAX_POOL_2D": _POOL,
    "MEAN": _REDUCER,
    "MIRROR_PAD": (77, "mode:b"),
    "MUL": (21, "activation:b"),
    "MULTINOMIAL": _RANDOM,
    "ONE_HOT": (61, "axis"),
    "PACK": (59, "count axis"),
    "RANDOM_STANDARD_NORMAL": _RANDOM,
    "RANDOM_UNIFORM": _RANDOM,
    "REDUCE_ALL": _REDUCER,
    "REDUCE_ANY": _REDUCER,
    "REDUCE_MAX": _REDUCER,
    "REDUCE_MIN": _REDUCER,
    "REDUCE_PROD": _REDUCER,
    "REDUCE_WINDOW": (_SECOND + 20, "function"),
    "RESHAPE": (17, "new_shape"),
    "RESIZE_BILINEAR": (15, "new_height new_width align_corners:b half_pixel_centers:b"),
    "RESIZE_NEAREST_NEIGHBOR": (74, "align_corners:b half_pixel_centers:b"),
    "REVERSE_SEQUENCE": (87, "seq_dim batch_dim"),
    "RNN": (7, "activation:b"),
    "SOFTMAX": (9, "beta"),
    "SPACE_TO_DEPTH": (19, "block_size"),
    "SPLIT": (35, "count"),
    "SPLIT_V": (79, "count"),
    "SQUEEZE": (30, "squeeze_dims"),
    "STABLEHLO_CASE": (_SECOND + 23, "branches"),
    "STABLEHLO_COMPOSITE": (_SECOND + 21, "name decomposition"),
    "STABLEHLO_GATHER": (_SECOND + 16, f"{_INDEXED_WINDOWS} lengths"),
    "STABLEHLO_PAD": (_SECOND + 10, "low high interior"),
    "STABLEHLO_REDUCE_WINDOW": (_SECOND + 13, "window strides spread dilations padding body"),
    "STABLEHLO_SCATTER": (_SECOND + 7, f"sorted:b {_INDEXED_WINDOWS} unique:b body"),
    "STRIDED_SLICE": (32, "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:b"),
    "SUB": (28, "activation:b"),
    "SUM": _REDUCER,
    "SVDF": (6, "rank activation:b"),
    "TRANSPOSE_CONV": (49, f"{_WINDOW} activation:b"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (71, f"{_CLIPS} time_major:b"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (31, "time_major:b activation:b"),
    "UNPACK": (64, "count axis"),
    "VAR_HANDLE": (111, "container shared_name"),
    "WHILE": (93, "cond body"),
}


class _Field(NamedTuple):
    """Where an option lies in its table, with its `struct` code and its default."""

    slot: int
    code: str
    default: int


@cache
def _fields(layout: str) -> dict[str, _Field]:
    fields = {}
    for slot, entry in enumerate(layout.split()):
        typed, _, default = entry.partition("=")
        name, _, code = typed.partition(":")
        fields[name] = _Field(slot, code or "i", int(default or 0))
    return fields


#: This is a table with no fields, behind its vtable.
_EMPTY = Table(memoryview(struct.pack("<HHi", 4, 4, 4)), 4)


class Options:
    """The options of a builtin operator, by name.

    Indexing gives an integer, an enum or a flag. As in LiteRT, a table of another type counts as none.
    """

    def __init__(self, name: str, operator: Table) -> None:
        kind, layout = _TABLES.get(name, (None, ""))
        offset, slot = (_SECOND, 11) if kind and kind > _SECOND else (0, 3)
        self._fields = _fields(layout)
        is_right_type = operator.integer(slot, "B") + offset == kind
        table = operator.table(slot + 1) if is_right_type else None
        self._table = table or _EMPTY

    def __getitem__(self, name: str) -> int:
        return self._table.integer(*self._fields[name])

    def get(self, name: str, default: int) -> int:
        """Returns a field that only some of the operators with one lowering have, or else the default."""
        return self[name] if name in self._fields else default

    def real(self, name: str) -> float:
        return self._table.real(self._fields[name].slot)

    def string(self, name: str) -> str:
        return self._table.string(self._fields[name].slot)

    def integers(self, name: str) -> tuple[int, ...]:
        return self._table.integers(self._fields[name].slot)

    def longs(self, name: str) -> tuple[int, ...]:
        return self._table.integers(self._fields[name].slot, "q")

    def reals(self, name: str) -> list[float]:
        return [*map(float, self._table.array(self._fields[name].slot, "f"))]


class CustomOptions:
    """The options of a custom operator, by key.

    As in C++, a key that is absent reads as 0, and a number converts to the type that is asked for.
    """

    def __init__(self, data: memoryview) -> None:
        self._data = bytes(data)

    def fields(self, count: int) -> tuple[int, ...]:
        """Reads options that are no map, but the bytes of a C struct of integers."""
        if len(self._data) < 4 * count:
            raise ModelError("corrupt file: the options of a custom operator are too short")
        return struct.unpack_from(f"<{count}i", self._data)

    def integer(self, key: str, default: int = 0) -> int:
        return self._read(key, lambda value: int(_number(value)), default)

    def real(self, key: str) -> float:
        return self._read(key, lambda value: float(_number(value)), 0.0)

    def integers(self, key: str) -> list[int]:
        return self._read(key, lambda value: [element.AsInt for element in _vector(value)], [])

    def _read(self, key: str, convert: Callable[[Any], _Value], default: _Value) -> _Value:
        try:
            entries = flexbuffers.GetRoot(self._data).AsMap
            try:
                value = entries[key]
            except KeyError:
                return default
            return default if value.IsNull else convert(value)
        except Exception:  # the library checks nothing, and fails in whatever way the bytes lead to
            raise ModelError(f"corrupt file: the option {key} of a custom operator cannot be read") from None


def _number(value: Any) -> Any:
    return value.AsFloat if value.IsFloat else value.AsInt


def _vector(value: Any) -> Any:
    if value.IsFixedTypedVector:
        return value.AsFixedTypedVector
    return value.AsTypedVector if value.IsTypedVector else value.AsVector
