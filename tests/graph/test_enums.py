import logging

import numpy as np
import pytest

from inferd.formats.pte.program import SCALAR_TYPES
from inferd.graph import ElementType
from inferd.graph.enums import (
    ELEMENT_TYPES,
    LOG_LEVELS,
    OPTIMIZATION_LEVELS,
    VALUE_TYPES,
    EnumTable,
    LogLevel,
    OptimizationLevel,
    ValueType,
)
from inferd.graph.errors import UnsupportedError
from inferd.server.validation import DATATYPES


@pytest.mark.parametrize(
    ("table", "member", "code"),
    [
        (ELEMENT_TYPES, ElementType.FLOAT16, np.dtype(np.float16)),
        (VALUE_TYPES, ValueType.SPARSE_TENSOR, "sparse_tensor_type"),
        (LOG_LEVELS, LogLevel.VERBOSE, logging.DEBUG),
        (OPTIMIZATION_LEVELS, OptimizationLevel.EXTENDED, 2),
        (DATATYPES, ElementType.BFLOAT16, "BF16"),
        (SCALAR_TYPES, ElementType.BOOL, 11),
    ],
)
def test_tables_read_both_ways(table, member, code):
    assert (table.encode(member), table.decode(code)) == (code, member)
    assert [table.decode(table.encode(each)) for each in table] == list(table)


@pytest.mark.parametrize(
    ("table", "subject", "member", "code"),
    [
        (ELEMENT_TYPES, "element type", ElementType.STRING, np.dtype(np.complex64)),
        (VALUE_TYPES, "value type", "table", "table_type"),
        (LOG_LEVELS, "log level", "debug", 25),
        (OPTIMIZATION_LEVELS, "optimisation level", "most", 4),
        (DATATYPES, "datatype", ElementType.UNDEFINED, "FP8"),
        (SCALAR_TYPES, "ExecuTorch scalar type", ElementType.INT4, 8),
    ],
)
def test_a_miss_is_an_error_in_either_direction(table, subject, member, code):
    with pytest.raises(UnsupportedError, match=f"^unsupported {subject} {member}$"):
        table.encode(member)
    with pytest.raises(UnsupportedError, match=f"^unsupported {subject} {code}$"):
        table.decode(code)


@pytest.mark.parametrize("kind", [ElementType.STRING, ElementType.UNDEFINED])
def test_strings_and_undefined_have_no_size(kind):
    with pytest.raises(UnsupportedError, match=f"unsupported element type {kind}"):
        _ = kind.size


def test_sizes_and_limits():
    assert [ElementType(name).size for name in ("bool", "bfloat16", "uint32", "float64")] == [1, 2, 4, 8]
    assert (ElementType.INT4.limits, ElementType.UINT8.limits) == ((-8, 7), (0, 255))


def test_a_table_must_be_one_to_one():
    with pytest.raises(ValueError, match="a code twice"):
        EnumTable("thing", {"a": 1, "b": 1})
