"""Operators on complex numbers, as operators on their two parts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from inferd.formats.composites.arranging import full, stack
from inferd.formats.composites.expression import Expr
from inferd.formats.pte.aten.table import (
    OPERATORS,
    KernelContext,
    Lowering,
    Operand,
    Operator,
    Result,
    holds,
    qualified,
)
from inferd.formats.pte.memory import Argument, Complex, RuntimeScalar
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import OperandError, UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_Lowering = TypeVar("_Lowering", bound=Lowering)

#: These lowerings replace an operator's own where an argument or a result is complex.
COMPLEX_FORMS: dict[str, Callable[[KernelContext, Sequence[Argument]], list[Result]]] = {}


def lower(name: str, ctx: KernelContext, arguments: Sequence[Argument]) -> list[Result]:
    """Returns the results of any operator in the table."""
    if not (holds(list(arguments), Complex) or any(output.is_complex for output in ctx.outputs)):
        return OPERATORS[name](ctx, arguments)
    if name not in COMPLEX_FORMS:
        raise UnsupportedError("complex numbers")
    return COMPLEX_FORMS[name](ctx, arguments)


def complex_form(*names: str) -> Callable[[_Lowering], _Lowering]:
    def register(lowering: _Lowering) -> _Lowering:
        COMPLEX_FORMS.update({qualified(name): Operator(lowering) for name in names})
        return lowering

    return register


def complex_operator(name: str) -> Callable[[_Lowering], _Lowering]:
    """Registers an operator that has no form for real numbers."""

    def register(lowering: _Lowering) -> _Lowering:
        OPERATORS[qualified(name)] = COMPLEX_FORMS[qualified(name)] = Operator(lowering)
        return lowering

    return register


def _part(ctx: KernelContext, value: Argument, is_imaginary: bool) -> Argument:
    match value:
        case Complex(real, imaginary):
            return imaginary if is_imaginary else real
        case list():
            return [_part(ctx, member, is_imaginary) for member in value]
        case Tensor() if is_imaginary:
            return full(ctx.builder, ctx.builder.sizes(value), 0, value.dtype)
        case int() | float() | RuntimeScalar() if is_imaginary:
            return 0
    return value


def _part_by_part(
    name: str, positions: tuple[int, ...], ctx: KernelContext, arguments: Sequence[Argument]
) -> list[Result]:
    """Lowers an operator once for each part. It must be linear in the arguments at these positions."""
    if not ctx.out.is_complex:
        raise UnsupportedError("a real result of complex numbers")

    def of_part(is_imaginary: bool) -> list[Result]:
        parts = [_part(ctx, x, is_imaginary) if at in positions else x for at, x in enumerate(arguments)]
        return OPERATORS[name](ctx, parts)

    reals = of_part(is_imaginary=False)
    imaginaries = of_part(is_imaginary=True)
    pairs = zip(reals, imaginaries, strict=True)
    return [Complex(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a for a, b in pairs]


for _positions, _names in {
    (0,): (
        *("alias_copy.out", "detach_copy.out", "lift_fresh_copy.out", "clone.out", "_to_copy.out"),
        *("dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out", "scalar_tensor.out"),
        *("view_copy.out", "squeeze_copy.dim_out", "squeeze_copy.dims_out", "unsqueeze_copy.out", "permute_copy.out"),
        *("transpose_copy.int_out", "expand_copy.out", "repeat.out", "cat.out", "stack.out", "flip.out"),
        *("slice_copy.Tensor_out", "select_copy.int_out", "split_with_sizes_copy.out", "index_select.out"),
        *("index.Tensor_out", "gather.out", "neg.out", "sum.IntList_out", "mean.out", "cumsum.out"),
    ),
    (1,): ("full.out",),
    (0, 1): (
        *("add.out", "add.Scalar_out", "sub.out", "sub.Scalar_out"),
        *("copy.out", "full_like.out", "slice_scatter.out", "select_scatter.out"),
    ),
    (0, 2): ("constant_pad_nd.out",),
    (1, 2): ("where.self_out",),
}.items():
    COMPLEX_FORMS.update({name: partial(_part_by_part, name, _positions) for name in map(qualified, _names)})


def interleaved(ctx: KernelContext, x: Complex) -> Tensor:
    """Stacks the real and the imaginary part along a new last axis."""
    return stack(ctx.builder, [x.real, x.imaginary], -1)


def from_interleaved(ctx: KernelContext, x: Tensor) -> Complex:
    require(x.rank and x.shape[-1] in (2, None), "the last axis must hold two parts")
    return Complex(*(ctx.expr(x).take(-1, part).tensor for part in (0, 1)))


complex_operator("view_as_real_copy.out")(interleaved)
complex_operator("view_as_complex_copy.out")(from_interleaved)


@complex_form("_conj_physical.out")
def conjugate(ctx: KernelContext, x: Complex) -> Complex:
    return Complex(x.real, (-ctx.expr(x.imaginary)).tensor)


def _precise_parts(ctx: KernelContext, x: Complex | Operand) -> list[Expr]:
    """Returns the two parts in float64, where the squares of float32 neither overflow nor vanish."""
    parts = (x.real, x.imaginary) if isinstance(x, Complex) else (x, 0)
    return [ctx.expr(part).to(ElementType.FLOAT64) for part in parts]


@complex_form("abs.out")
def magnitude(ctx: KernelContext, x: Complex) -> Expr:
    """The parts are brought to about 1 first, so that their squares neither overflow nor vanish."""
    real = ctx.wide(x.real)
    imaginary = ctx.wide(x.imaginary)
    limits = np.finfo(real.tensor.dtype.numpy)
    # The bounds keep the reciprocal a normal number too, in case a driver multiplies by that.
    size = abs(real).maximum(abs(imaginary)).add(ops.Clamp((float(limits.tiny), float(1 / limits.tiny))))
    squares = [(part / size).apply(UnaryFunction.SQUARE) for part in (real, imaginary)]
    return (squares[0] + squares[1]).apply(UnaryFunction.SQRT) * size


@complex_form("mul.out", "mul.Scalar_out")
def multiply(ctx: KernelContext, left: Complex | Operand, right: Complex | Operand) -> Complex:
    match left, right:
        case Complex(), Complex():
            a, b, c, d = map(ctx.wide, (left.real, left.imaginary, right.real, right.imaginary))
            return Complex((a * c - b * d).tensor, (a * d + b * c).tensor)
        case (Complex() as x, factor) | (factor, Complex() as x) if not isinstance(factor, Complex):
            return x.map(lambda part: (ctx.wide(part) * ctx.widen(factor)).tensor)
    raise OperandError("real operands have no complex product")


@complex_form("div.out", "div.Scalar_out")
def divide(ctx: KernelContext, left: Complex | Operand, right: Complex | Operand) -> Complex:
    a, b = _precise_parts(ctx, left)
    c, d = _precise_parts(ctx, right)
    size = c * c + d * d
    return Complex(((a * c + b * d) / size).tensor, ((b * c - a * d) / size).tensor)
