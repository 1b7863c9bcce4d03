"""What the operators of `ai.onnx.ml` share: their rows of features, their attributes as arrays, and their products."""

import numpy as np
from numpy.typing import ArrayLike

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.graph import Array, ElementType, Tensor, ops
from inferd.graph.shapes import require

DOMAIN = "ai.onnx.ml"


def feature_rows(node: OnnxNode) -> Expr:
    """Returns the first input as [rows, features]. A vector is one row."""
    x = node.expr(0)
    require(x.tensor.rank in (1, 2), f"the input is {x.tensor}, and must have rank 1 or 2")
    return x.unsqueeze(0) if x.tensor.rank == 1 else x


def working_type(x: Expr) -> ElementType:
    """Integers are computed in float32, and only doubles in float64."""
    return ElementType.FLOAT64 if x.tensor.dtype is ElementType.FLOAT64 else ElementType.FLOAT32


def integer_array(node: OnnxNode, name: str) -> Array:
    """Reads an attribute of integers, which is empty if it is left out."""
    return np.array(node.integers(name, ()), np.int64)


def real_array(node: OnnxNode, name: str) -> Array:
    """Reads an attribute of floats, which is empty if it is left out."""
    return np.array(node.reals(name, ()), np.float32)


def matrix(values: Array, rows: int, name: str) -> Array:
    require(rows > 0 and values.size and not values.size % rows, f"{values.size} {name} do not make {rows} rows")
    return values.reshape(rows, -1)


def constant_like(x: Expr, values: ArrayLike) -> Tensor:
    return Tensor.constant(np.asarray(values).astype(x.tensor.dtype.numpy, order="C"))


def dot_rows(x: Expr, rows: Array) -> Expr:
    """Returns the product of each row of `x` with each of `rows`."""
    return x.add(ops.Matmul(), constant_like(x, rows.T))


def pick(x: Expr, axis: int, indices: ArrayLike) -> Expr:
    return x.take(axis, Tensor.constant(np.asarray(indices, np.int64)))


def look_up(table: Array, indices: Expr) -> Expr:
    return Expr(indices.builder, Tensor.constant(table)).take(0, indices)
