"""Matrix products."""

from inferd.formats.composites.arranging import move_axis
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require


def matrix_product(builder: GraphBuilder, left: Tensor, right: Tensor) -> Tensor:
    """Multiplies as NumPy does: a vector is a row on the left and a column on the right, and that axis is dropped."""
    rows = [0] * (left.rank == 1)
    columns = [1] * (right.rank == 1)
    product = builder.add(ops.Matmul(), builder.unsqueeze(left, rows), builder.unsqueeze(right, columns))
    return builder.squeeze(product, [-2] * len(rows) + [-1] * len(columns))


def swapped(builder: GraphBuilder, x: Tensor, swap: int) -> Tensor:
    """Transposes each matrix, if `swap` is set. A vector stays as it is."""
    return move_axis(builder, x, -1, -2) if swap and x.rank > 1 else x


def scaled(x: Expr, factor: float) -> Expr:
    if not (x.tensor.real_type.is_float or factor.is_integer()):
        raise UnsupportedError("a fractional factor on integers")
    return x if factor == 1 else x * factor


@operator("MatMul")
def matmul(node: OnnxNode) -> Tensor:
    return matrix_product(node.builder, node.input(0), node.input(1))


@operator("Gemm")
def gemm(node: OnnxNode) -> Expr:
    builder = node.builder
    left = node.input(0)
    right = node.input(1)
    term = node.optional(2)
    require(left.rank > 0 and right.rank == 2, f"{left} and {right} are no rows and their matrix")
    left = swapped(builder, left, node.integer("transA", 0))
    right = swapped(builder, right, node.integer("transB", 0))
    product = matrix_product(builder, widened(builder, left), widened(builder, right))
    result = scaled(Expr(builder, product), node.real("alpha", 1.0))
    beta = node.real("beta", 1.0)
    if term and beta:
        result += scaled(Expr(builder, widened(builder, term)), beta)
        if term.rank > 1 or product.shape[-1] in (1, None):  # it must not widen the product
            result = result.reshape(builder.sizes(product))
    return result.to(left.dtype)
