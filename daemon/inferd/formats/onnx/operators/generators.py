"""Operators that make tensors from attributes, sizes and positions."""

import numpy as np

from inferd.formats.composites.arranging import elements, full, iota, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.lists import of_fixed_length
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def chosen_type(node: OnnxNode, default: ElementType) -> ElementType:
    return element_type(node.integer("dtype")) if node.has("dtype") else default


@operator("Constant")
def _constant(node: OnnxNode) -> Tensor:
    for name, read, dtype in (
        ("value_int", node.integer, np.int64),
        ("value_ints", node.integers, np.int64),
        ("value_float", node.real, np.float32),
        ("value_floats", node.reals, np.float32),
    ):
        if node.has(name):
            return Tensor.constant(np.array(read(name), dtype))
    if node.has("sparse_value"):
        return node.tensor("sparse_value", is_sparse=True)
    if not node.has("value"):
        node.refuse_unread()
    return node.tensor("value")


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> Tensor:
    builder = node.builder
    value = node.tensor("value") if node.has("value") else scalar(0, ElementType.FLOAT32)
    shape = builder.reshape(of_fixed_length(node.input(0), "sizes"), [-1])
    return builder.add(ops.Broadcast(), builder.reshape(value, []), shape)


@operator("Range")
def _range(node: OnnxNode) -> Expr:
    start, stop, step = (node.expr(position).reshape([]) for position in range(3))
    dtype = start.tensor.real_type
    stash = element_type(node.integer("stash_type", 1))
    if dtype.is_half and stash is not ElementType.FLOAT32:
        raise UnsupportedError(f"stash_type {stash}")
    return start.add(ops.Range(), stop, step)


def _diagonals(builder: GraphBuilder, x: Tensor) -> Expr:
    """Returns how far each element of the last two axes lies above the main diagonal."""
    require(x.rank >= 2, "the input must have rank 2 or more")
    return iota(builder, builder.size(x, -1)) - iota(builder, builder.size(x, -2), 0, 2)


@operator("EyeLike")
def _eye_like(node: OnnxNode) -> Expr:
    x = node.input(0)
    require(x.rank == 2, "the input must be a matrix")
    return _diagonals(node.builder, x).equal(node.integer("k", 0)).to(chosen_type(node, x.real_type))


@operator("Trilu")
def _trilu(node: OnnxNode) -> Expr:
    diagonals = _diagonals(node.builder, node.input(0))
    first = node.integer_input(1) if node.optional(1) else 0
    return node.expr(0).where(diagonals >= first if node.flag("upper", True) else diagonals <= first, 0)


@operator("AffineGrid")
def _affine_grid(node: OnnxNode) -> Expr:
    builder = node.builder
    align_corners = node.flag("align_corners")
    theta = widened(builder, node.input(0))
    shape = elements(builder, of_fixed_length(node.input(1), "sizes"))
    require(len(shape) in (4, 5), "the size must be that of a batch of images or volumes")
    batch, _, *sizes = shape
    dtype = theta.real_type

    def coordinates(axis: int, size: Size) -> Tensor:
        index = iota(builder, size, axis, len(sizes)).to(dtype)
        count = Expr(builder, size).to(dtype)
        fraction = index / (count - 1).maximum(1) if align_corners else (index + 0.5) / count
        return builder.broadcast((fraction * 2 - 1).tensor, sizes)

    columns = [*reversed([*map(coordinates, range(len(sizes)), sizes)]), full(builder, sizes, 1, dtype)]
    points = Expr(builder, stack(builder, columns, -1)).reshape([1, builder.product(sizes), len(columns)])
    matrices = Expr(builder, theta).reshape([batch, len(sizes), len(columns)]).transpose([0, 2, 1])
    return points.add(ops.Matmul(), matrices).reshape([batch, *sizes, len(sizes)]).to(node.input(0).real_type)
