"""Operators that make tensors from attributes, sizes and positions."""

import numpy as np

from inferd.formats.composites.arranging import elements, full, iota, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.lists import counted
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def chosen_type(call: Call, default: ElementType) -> ElementType:
    return element_type(call.integer("dtype")) if call.has("dtype") else default


@operator("Constant")
def _constant(call: Call) -> Tensor:
    for name, read, dtype in (
        ("value_int", call.integer, np.int64),
        ("value_ints", call.integers, np.int64),
        ("value_float", call.real, np.float32),
        ("value_floats", call.reals, np.float32),
    ):
        if call.has(name):
            return Tensor.constant(np.array(read(name), dtype))
    if call.has("sparse_value"):
        return call.tensor("sparse_value", is_sparse=True)
    if not call.has("value"):
        call.refuse_the_unread()
    return call.tensor("value")


@operator("ConstantOfShape")
def _constant_of_shape(call: Call) -> Tensor:
    builder = call.builder
    value = call.tensor("value") if call.has("value") else scalar(0, ElementType.FLOAT32)
    shape = builder.reshape(counted(call.input(0), "sizes"), [-1])
    return builder.add(ops.Broadcast(), builder.reshape(value, []), shape)


@operator("Range")
def _range(call: Call) -> Expr:
    start, stop, step = (call.expr(position).reshape([]) for position in range(3))
    dtype = start.tensor.real_type
    stash = element_type(call.integer("stash_type", 1))
    if dtype.is_half and stash is not ElementType.FLOAT32:
        raise UnsupportedError(f"stash_type {stash}")
    return start.add(ops.Range(), stop, step)


def _diagonals(builder: GraphBuilder, x: Tensor) -> Expr:
    """Returns how far each element of the last two axes lies above the main diagonal."""
    require(x.rank >= 2, "the input must have rank 2 or more")
    return iota(builder, builder.size(x, -1)) - iota(builder, builder.size(x, -2), 0, 2)


@operator("EyeLike")
def _eye_like(call: Call) -> Expr:
    x = call.input(0)
    require(x.rank == 2, "the input must be a matrix")
    return _diagonals(call.builder, x).equal(call.integer("k", 0)).to(chosen_type(call, x.real_type))


@operator("Trilu")
def _trilu(call: Call) -> Expr:
    diagonals = _diagonals(call.builder, call.input(0))
    first = call.number(1) if call.optional(1) else 0
    return call.expr(0).where(diagonals >= first if call.flag("upper", True) else diagonals <= first, 0)


@operator("AffineGrid")
def _affine_grid(call: Call) -> Expr:
    builder = call.builder
    align_corners = call.flag("align_corners")
    theta = widened(builder, call.input(0))
    shape = elements(builder, counted(call.input(1), "sizes"))
    require(len(shape) in (4, 5), "the size must be that of a batch of images or volumes")
    batch, _, *sizes = shape
    dtype = theta.real_type

    def coordinates(axis: int, size: Size) -> Tensor:
        index = iota(builder, size, axis, len(sizes)).to(dtype)
        count = Expr(builder, size).to(dtype)
        share = index / (count - 1).maximum(1) if align_corners else (index + 0.5) / count
        return builder.broadcast((share * 2 - 1).tensor, sizes)

    columns = [*reversed([*map(coordinates, range(len(sizes)), sizes)]), full(builder, sizes, 1, dtype)]
    points = Expr(builder, stack(builder, columns, -1)).reshape([1, builder.product(sizes), len(columns)])
    matrices = Expr(builder, theta).reshape([batch, len(sizes), len(columns)]).transpose([0, 2, 1])
    return points.add(ops.Matmul(), matrices).reshape([batch, *sizes, len(sizes)]).to(call.input(0).real_type)
