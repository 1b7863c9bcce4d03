"""The enum tables. Each is read in both directions, and a miss is an error, never a default."""

import enum
import logging
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import ml_dtypes
import numpy as np

from inferd.graph.errors import UnsupportedError

_Member = TypeVar("_Member", bound=Hashable)
_Code = TypeVar("_Code", bound=Hashable)


class EnumTable(Generic[_Member, _Code]):
    """A one-to-one map between our names for something and another party's codes for it."""

    def __init__(self, subject: str, codes: Mapping[_Member, _Code]) -> None:
        self._subject = subject
        self._codes = dict(codes)
        self._members = {code: member for member, code in codes.items()}
        if len(self._members) != len(self._codes):
            raise ValueError(f"the {subject} table has a code twice")

    def __iter__(self) -> Iterator[_Member]:
        return iter(self._codes)

    def encode(self, member: _Member) -> _Code:
        try:
            return self._codes[member]
        except KeyError:
            raise UnsupportedError(f"{self._subject} {member}") from None

    def decode(self, code: _Code) -> _Member:
        try:
            return self._members[code]
        except KeyError:
            raise UnsupportedError(f"{self._subject} {code}") from None


class ElementType(enum.StrEnum):
    """The type of a tensor's stored elements."""

    UNDEFINED = "undefined"
    STRING = "string"
    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT4 = "uint4"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "ElementType":
        return ELEMENT_TYPES.decode(dtype)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return ELEMENT_TYPES.encode(self)

    @cached_property
    def size(self) -> int:
        """Returns the bytes of one element in memory, where 4 bits take a whole byte.

        Strings and undefined have no size.
        """
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return "float" in self

    @cached_property
    def is_half(self) -> bool:
        return self in (ElementType.FLOAT16, ElementType.BFLOAT16)

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self

    @property
    def limits(self) -> tuple[int, int]:
        """Returns the lowest and the highest value of an integer type."""
        info = ml_dtypes.iinfo(self.numpy)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)


class ValueType(enum.StrEnum):
    """The kinds of value that an ONNX graph can declare. Only tensors exist at run time."""

    TENSOR = "tensor"
    SEQUENCE = "sequence"
    MAP = "map"
    OPAQUE = "opaque"
    SPARSE_TENSOR = "sparse tensor"
    OPTIONAL = "optional"


class LogLevel(enum.StrEnum):
    """The severity of a log message, as the config names it."""

    VERBOSE = "verbose"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    FATAL = "fatal"


class OptimizationLevel(enum.StrEnum):
    """Selects the passes that run. Each level includes those before it."""

    NONE = "none"
    BASIC = "basic"
    EXTENDED = "extended"
    ALL = "all"


#: This maps element types to NumPy's types, some of which `ml_dtypes` registers.
ELEMENT_TYPES: EnumTable[ElementType, np.dtype[Any]] = EnumTable(
    "element type",
    {kind: np.dtype(kind.value) for kind in ElementType if kind not in (ElementType.UNDEFINED, ElementType.STRING)},
)
#: This maps value types to the fields of ONNX's `TypeProto`. No other format has values that are not tensors.
VALUE_TYPES = EnumTable("value type", {kind: f"{kind.name.lower()}_type" for kind in ValueType})
#: This maps log levels to those of `logging`.
LOG_LEVELS = EnumTable(
    "log level",
    {
        LogLevel.VERBOSE: logging.DEBUG,
        LogLevel.INFO: logging.INFO,
        LogLevel.WARNING: logging.WARNING,
        LogLevel.ERROR: logging.ERROR,
        LogLevel.FATAL: logging.CRITICAL,
    },
)
#: This maps optimisation levels to ranks. A level runs the passes of all lower ranks too.
OPTIMIZATION_LEVELS = EnumTable("optimisation level", {level: rank for rank, level in enumerate(OptimizationLevel)})
