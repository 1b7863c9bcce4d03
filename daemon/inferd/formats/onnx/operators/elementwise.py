"""Arithmetic, logic, comparisons and casts."""

import math
from functools import partial, reduce

from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.lists import elementwise
from inferd.formats.onnx.node import OnnxNode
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


def _apply(op: ops.Operation, node: OnnxNode) -> Tensor:
    return elementwise(node.builder, op, *node.inputs())


def _fold(function: BinaryFunction, node: OnnxNode) -> Tensor:
    return reduce(partial(elementwise, node.builder, ops.Binary(function)), node.inputs())


for _name, _op in _ONE_OPERATION.items():
    operator(_name)(partial(_apply, _op))
operator("Max")(partial(_fold, BinaryFunction.MAXIMUM))
operator("Min")(partial(_fold, BinaryFunction.MINIMUM))
operator("Sum")(partial(_fold, BinaryFunction.ADD))


@operator("Mean")
def _mean(node: OnnxNode) -> Expr:
    terms = [Expr(node.builder, widened(node.builder, x)) for x in node.inputs()]
    return (sum(terms[1:], terms[0]) / len(terms)).to(node.input(0).real_type)


@operator("Reciprocal")
def _reciprocal(node: OnnxNode) -> Expr:
    return 1 / node.expr(0)


@operator("Erf")
def _erf(node: OnnxNode) -> Expr:
    x = node.expr(0)
    dtype = node.input(0).real_type
    return (x if dtype.is_float else x.to(ElementType.FLOAT64)).apply(UnaryFunction.ERF).to(dtype)


@operator("Pow")
def _pow(node: OnnxNode) -> Expr:
    """The exponent may be of any type; the result has that of the base."""
    base = node.input(0)
    exponent = node.input(1)
    x = node.expr(0)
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
    return (x.to(wide) ** node.expr(1).to(wide)).to(dtype)


@operator("Mod")
def _mod(node: OnnxNode) -> Tensor:
    return _apply(ops.Binary(BinaryFunction.REMAINDER if node.flag("fmod") else BinaryFunction.MODULO), node)


@operator("BitShift")
def _bit_shift(node: OnnxNode) -> Tensor:
    functions = {"LEFT": BinaryFunction.SHIFT_LEFT, "RIGHT": BinaryFunction.SHIFT_RIGHT}
    return _apply(ops.Binary(node.one_of("direction", "", functions)), node)


@operator("IsNaN")
def _is_nan(node: OnnxNode) -> Expr:
    return node.expr(0).not_equal(node.input(0))


@operator("IsInf")
def _is_inf(node: OnnxNode) -> Expr:
    """Models ask this to find out whether float16 has overflowed, so it reads the rounded value."""
    x = Expr(node.builder, Float16Builder.of(node.builder).rounded(node.input(0)))
    negative = node.flag("detect_negative", True)
    positive = node.flag("detect_positive", True)
    if negative and positive:
        return abs(x).equal(math.inf)
    if negative or positive:
        return x.equal(-math.inf if negative else math.inf)
    return x > math.inf  # this is false everywhere


def _cast_to(dtype: ElementType, node: OnnxNode) -> Tensor:
    # These concern only 8-bit floats, which are refused as types.
    node.flag("saturate", True)
    node.text("round_mode", "up")
    if dtype in (ElementType.INT4, ElementType.UINT4) and node.input(0).real_type.is_float:
        raise UnsupportedError(f"real numbers to {dtype}")  # runtimes disagree on how it rounds
    return Float16Builder.of(node.builder).cast(node.input(0), dtype)


@operator("Cast")
def _cast(node: OnnxNode) -> Tensor:
    return _cast_to(element_type(node.integer("to")), node)


@operator("CastLike")
def _cast_like(node: OnnxNode) -> Tensor:
    return _cast_to(node.input(1).real_type, node)


@operator("BitCast")
def _bit_cast(node: OnnxNode) -> Expr:
    source = node.input(0).real_type
    target = element_type(node.integer("to"))
    require(source.size == target.size, f"{source} and {target} differ in width")
    return node.expr(0).to(source).add(ops.Bitcast(target))
