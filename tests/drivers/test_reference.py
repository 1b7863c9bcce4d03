"""Corners of the reference driver that no exported fixture reaches."""

import math

import numpy as np
import pytest

from inferd.graph import GraphBuilder, OperandError, Tensor, ops
from inferd.registry import evaluate


def compute(op, *operands):
    return GraphBuilder(evaluate, fold_limit=2**20).add(op, *map(Tensor.constant, operands)).value


@pytest.mark.parametrize(
    ("function", "want"),
    [
        ("divide", [3, -3, -3, 3]),
        ("floor_divide", [3, -4, -4, 3]),
        ("modulo", [1, 1, -1, -1]),
        ("remainder", [1, -1, 1, -1]),
        ("power", [49, 49, 0, 0]),
    ],
)
def test_signs_of_integer_arithmetic(function, want):
    assert compute(ops.Binary(ops.BinaryFunction(function)), [7, -7, 7, -7], [2, 2, -2, -2]).tolist() == want


def test_the_lowest_exponent_of_a_type():
    assert compute(ops.Binary(ops.BinaryFunction.POWER), np.int8([1, -1, 2]), np.int8(-128)).tolist() == [1, 1, 0]


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(OperandError, match="divided by zero"):
        compute(ops.Binary(ops.BinaryFunction.MODULO), [1], [0])


def test_erf_is_accurate_also_near_zero():
    x = np.float32([*np.linspace(-5, 5, 2001), 1e-20, -1e-6, np.inf])
    np.testing.assert_allclose(compute(ops.Unary(ops.UnaryFunction.ERF), x), list(map(math.erf, x)), rtol=1e-6)
