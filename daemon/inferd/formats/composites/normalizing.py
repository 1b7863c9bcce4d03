"""Normalisations that are no operation of their own."""

from inferd.formats.composites.arranging import move_axis
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require


def widened(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Converts half precision to float32. Runtimes round a result once, and so must a lowering of several nodes."""
    return builder.convert(x, ElementType.FLOAT32) if x.dtype.is_half else x


def _per_channel(values: Expr, rank: int) -> Expr:
    return values.reshape([-1] + [1] * (rank - 2))


def batch_norm(
    builder: GraphBuilder, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Adds inference-mode batch norm over axis 1, as a product and a sum."""
    require(x.rank >= 2, "batch norm needs a channel axis")
    wide = widened(builder, x)
    gain, bias, centre, spread = (Expr(builder, term).to(wide.dtype) for term in (scale, shift, mean, variance))
    factor = gain / (spread + epsilon).apply(UnaryFunction.SQRT)
    result = Expr(builder, wide) * _per_channel(factor, x.rank) + _per_channel(bias - centre * factor, x.rank)
    return result.to(x.dtype).tensor


def group_norm(
    builder: GraphBuilder, x: Tensor, groups: Size, scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> Tensor:
    """Normalises over groups of the channels in axis 1, and all later axes. Scale and shift are per channel."""
    require(x.rank >= 2, "group norm needs a channel axis")
    wide = Expr(builder, widened(builder, x))
    sizes = builder.sizes(x)
    dtype = wide.tensor.real_type
    rows = wide.reshape([sizes[0], groups, (Expr(builder, sizes[1]) // groups * builder.product(sizes[2:])).size])
    result = rows.add(ops.LayerNorm(2, epsilon), scalar(1, dtype), scalar(0, dtype)).reshape(sizes)
    if scale:
        result *= _per_channel(Expr(builder, scale).to(dtype), x.rank)
    if shift:
        result += _per_channel(Expr(builder, shift).to(dtype), x.rank)
    return result.to(x.real_type).tensor


def local_response_norm(
    builder: GraphBuilder, x: Tensor, axis: int, reach: ops.Pair, bias: float, alpha: float, beta: float
) -> Tensor:
    """Adds `x / (bias + alpha * sum of squares) ** beta`, summed over `reach` channels before and after each."""
    last = Expr(builder, move_axis(builder, widened(builder, x), axis, -1))
    sizes = builder.sizes(last.tensor)
    length = sum(reach) + 1
    squares = last.apply(UnaryFunction.SQUARE).reshape([1, builder.product(sizes[:-1]), sizes[-1], 1])
    means = squares.add(ops.AveragePool((1, length), ops.Window(padding=((0, 0), reach)), count_padding=True))
    result = last * (means.reshape(sizes) * (alpha * length) + bias) ** -beta
    return builder.convert(move_axis(builder, result.tensor, -1, axis), x.real_type)
