"""Arithmetic, logic, comparisons and casts."""

import math
from functools import partial, reduce

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.call import Call
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.lists import elementwise
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import element_type
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd.graph.shapes import require

_OF_THE_SAME_NAME = (
    *("Abs", "Sign", "Ceil", "Floor", "Round", "Not", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Softplus"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_ONE_OPERATION: dict[str, ops.Operation] = {
    **{name: ops.Unary(UnaryFunction(name.lower())) for name in _OF_THE_SAME_NAME},
    "Neg": ops.Unary(UnaryFunction.NEGATE),
    "BitwiseNot": ops.Unary(UnaryFunction.NOT),
    "HardSwish": ops.Unary(UnaryFunction.HARD_SWISH),
    "Add": ops.Binary(BinaryFunction.ADD),
    "Sub": ops.Binary(BinaryFunction.SUBTRACT),
    "Mul": ops.Binary(BinaryFunction.MULTIPLY),
    "Div": ops.Binary(BinaryFunction.DIVIDE),
    "PRelu": ops.Binary(BinaryFunction.PRELU),
    **dict.fromkeys(("And", "BitwiseAnd"), ops.Binary(BinaryFunction.AND)),
    **dict.fromkeys(("Or", "BitwiseOr"), ops.Binary(BinaryFunction.OR)),
    **dict.fromkeys(("Xor", "BitwiseXor"), ops.Binary(BinaryFunction.XOR)),
    "Equal": ops.Compare(Comparison.EQUAL),
    "Less": ops.Compare(Comparison.LESS),
    "LessOrEqual": ops.Compare(Comparison.LESS_EQUAL),
    "Greater": ops.Compare(Comparison.GREATER),
    "GreaterOrEqual": ops.Compare(Comparison.GREATER_EQUAL),
    "Where": ops.Where(),
    "Det": ops.Determinant(),
}


def _apply(op: ops.Operation, call: Call) -> Tensor:
    return elementwise(call.builder, op, *call.inputs())


def _fold(function: BinaryFunction, call: Call) -> Tensor:
    return reduce(partial(elementwise, call.builder, ops.Binary(function)), call.inputs())


for _name, _op in _ONE_OPERATION.items():
    operator(_name)(partial(_apply, _op))
operator("Max")(partial(_fold, BinaryFunction.MAXIMUM))
operator("Min")(partial(_fold, BinaryFunction.MINIMUM))
operator("Sum")(partial(_fold, BinaryFunction.ADD))


@operator("Mean")
def _mean(call: Call) -> Expr:
    terms = [Expr(call.builder, widened(call.builder, x)) for x in call.inputs()]
    return (sum(terms[1:], terms[0]) / len(terms)).to(call.input(0).real_type)


@operator("Reciprocal")
def _reciprocal(call: Call) -> Expr:
    return 1 / call.expr(0)


@operator("Erf")
def _erf(call: Call) -> Expr:
    x = call.expr(0)
    dtype = call.input(0).real_type
    return (x if dtype.is_float else x.to(ElementType.FLOAT64)).apply(UnaryFunction.ERF).to(dtype)


@operator("Pow")
def _pow(call: Call) -> Expr:
    """The exponent may be of any type; the result has that of the base."""
    base = call.input(0)
    exponent = call.input(1)
    x = call.expr(0)
    dtype = base.real_type
    if exponent.is_constant and exponent.value.size == 1 and exponent.rank <= base.rank:
        if exponent.real_value().item() == 2:
            return x.apply(UnaryFunction.SQUARE)
        if exponent.real_value().item() == 3 and not dtype.is_half:
            return x.apply(UnaryFunction.SQUARE) * x
    if exponent.real_type is dtype:
        return x**exponent
    is_float32_enough = dtype.is_float and ElementType.FLOAT64 not in (dtype, exponent.real_type)
    real = ElementType.FLOAT32 if is_float32_enough else ElementType.FLOAT64
    wide = real if dtype.is_float or exponent.real_type.is_float else ElementType.INT64
    return (x.to(wide) ** call.expr(1).to(wide)).to(dtype)


@operator("Mod")
def _mod(call: Call) -> Tensor:
    return _apply(ops.Binary(BinaryFunction.REMAINDER if call.flag("fmod") else BinaryFunction.MODULO), call)


@operator("BitShift")
def _bit_shift(call: Call) -> Tensor:
    functions = {"LEFT": BinaryFunction.SHIFT_LEFT, "RIGHT": BinaryFunction.SHIFT_RIGHT}
    return _apply(ops.Binary(call.one_of("direction", "", functions)), call)


@operator("IsNaN")
def _is_nan(call: Call) -> Expr:
    return call.expr(0).not_equal(call.input(0))


@operator("IsInf")
def _is_inf(call: Call) -> Expr:
    """Models ask this to find out whether float16 has overflowed, so it reads the rounded value."""
    x = Expr(call.builder, Float16Builder.of(call.builder).rounded(call.input(0)))
    negative = call.flag("detect_negative", True)
    positive = call.flag("detect_positive", True)
    if negative and positive:
        return abs(x).equal(math.inf)
    if negative or positive:
        return x.equal(-math.inf if negative else math.inf)
    return x > math.inf  # this is false everywhere


def _cast_to(dtype: ElementType, call: Call) -> Tensor:
    # These concern only 8-bit floats, which are refused as types.
    call.flag("saturate", True)
    call.text("round_mode", "up")
    if dtype in (ElementType.INT4, ElementType.UINT4) and call.input(0).real_type.is_float:
        raise UnsupportedError(f"real numbers to {dtype}")  # runtimes disagree on how it rounds
    return Float16Builder.of(call.builder).cast(call.input(0), dtype)


@operator("Cast")
def _cast(call: Call) -> Tensor:
    return _cast_to(element_type(call.integer("to")), call)


@operator("CastLike")
def _cast_like(call: Call) -> Tensor:
    return _cast_to(call.input(1).real_type, call)


@operator("BitCast")
def _bit_cast(call: Call) -> Expr:
    source = call.input(0).real_type
    target = element_type(call.integer("to"))
    require(source.size == target.size, f"{source} and {target} differ in width")
    return call.expr(0).to(source).add(ops.Bitcast(target))
