"""Complex tensors, which are real ones with a last axis of two: the real part, then the imaginary."""

from functools import partial

from inferd.formats.composites.arranging import pad, pad_axis, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.elementwise import cast
from inferd.formats.tflite.operators.table import COMPLEX_OPERATORS, OPERATORS, Result, operator, results
from inferd.graph import ElementType, OperandError, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require

complex_operator = partial(operator, table=COMPLEX_OPERATORS)


@operator("COMPLEX_ABS", "IMAG", "REAL", "RFFT2D")
def _without_complex_numbers(node: TfliteNode) -> Tensor:
    raise OperandError("it needs a complex tensor")


def _parts(node: TfliteNode, position: int) -> tuple[Expr, Expr]:
    require(node.declared(position).is_complex, f"input {position} must be complex")
    return node.expr(position).take(-1, 0), node.expr(position).take(-1, 1)


def real_transform(x: Expr) -> Expr:
    """Returns the frequencies of the last axis that are not mirror images of others."""
    length = Expr(x.builder, x.builder.size(x.tensor, -1))
    spectrum = x.builder.add(ops.Fourier(), pad_axis(x.builder, x.unsqueeze(-1).tensor, -1, 0, 1))
    return Expr(x.builder, x.builder.slice(spectrum, -2, 0, (length // 2 + 1).size))


@complex_operator("RFFT2D")
def _rfft_2d(node: TfliteNode) -> Expr:
    builder = node.builder
    x = node.input(0)
    lengths = node.sizes(1)
    require(x.rank >= 2 and len(lengths) == 2 and not node.declared(0).is_complex, "it needs two real axes")
    sizes = builder.sizes(x)
    after = [(Expr(builder, length) - size).size for length, size in zip(lengths, sizes[-2:], strict=True)]
    fitted = Expr(builder, pad(builder, x, [0] * x.rank, [*[0] * (x.rank - 2), *after]))
    rows = real_transform(fitted.reshape([*sizes[:-2], *lengths]))
    if lengths[0] == 1:
        return rows
    swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank]
    return rows.transpose(swap).add(ops.Fourier()).transpose(swap)


@complex_operator("REAL", "IMAG")
def _part(node: TfliteNode) -> Expr:
    return _parts(node, 0)[node.operator.name == "IMAG"]


@complex_operator("COMPLEX_ABS")
def _complex_abs(node: TfliteNode) -> Expr:
    """Computes in double precision, where the squares neither overflow nor vanish."""
    require(node.declared(0).is_complex, "the input must be complex")
    squares = node.expr(0).to(ElementType.FLOAT64).apply(UnaryFunction.SQUARE)
    return squares.reduce(Reduction.SUM, [-1]).apply(UnaryFunction.SQRT).to(node.input(0).dtype)


@complex_operator("MUL")
def _multiply(node: TfliteNode) -> Tensor:
    if node.activation != ops.UNBOUNDED:
        raise UnsupportedError("a fused activation on complex numbers")
    a, b = _parts(node, 0)
    c, d = _parts(node, 1)
    return stack(node.builder, [(a * c - b * d).tensor, (a * d + b * c).tensor], -1)


@complex_operator("CAST")
def _cast(node: TfliteNode) -> Tensor | Expr:
    if not node.output().is_complex:
        return cast(node.with_first(_parts(node, 0)[0].tensor))
    result = cast(node)
    return result if node.declared(0).is_complex else pad_axis(node.builder, result.unsqueeze(-1).tensor, -1, 0, 1)


def _on_part(node: TfliteNode, part: Expr) -> Tensor:
    (result,) = results(OPERATORS[node.operator.name], node.with_first(part.tensor))
    assert isinstance(result, Tensor)
    return result


@complex_operator("RANK", "SHAPE")
def _of_either_part(node: TfliteNode) -> Result:
    return _on_part(node, _parts(node, 0)[0])


@complex_operator("BROADCAST_TO", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")
def _on_each_part(node: TfliteNode) -> Tensor:
    return stack(node.builder, [_on_part(node, part) for part in _parts(node, 0)], -1)
