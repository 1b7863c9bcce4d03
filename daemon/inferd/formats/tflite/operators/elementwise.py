"""Operators on each element by itself."""

import math
from functools import partial, reduce

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import CLAMPS, TfliteNode
from inferd.formats.tflite.operators.table import OPERATORS, operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import BinaryFunction, Comparison, UnaryFunction
from inferd.graph.shapes import require, same_dim

_UNARY = {
    **{
        name: ops.Unary(UnaryFunction[name])
        for name in ("ABS", "CEIL", "COS", "EXP", "FLOOR", "HARD_SWISH", "LOG", "ROUND", "RSQRT")
    },
    **{name: ops.Unary(UnaryFunction[name]) for name in ("SIGN", "SIN", "SQRT", "SQUARE", "TANH")},
    "ELU": ops.Unary(UnaryFunction.ELU, 1.0),
    "LOGICAL_NOT": ops.Unary(UnaryFunction.NOT),
    "LOGISTIC": ops.Unary(UnaryFunction.SIGMOID),
    "RELU": ops.Clamp(CLAMPS[1]),
    "RELU6": ops.Clamp(CLAMPS[3]),
    "RELU_0_TO_1": ops.Clamp((0.0, 1.0)),
    "RELU_N1_TO_1": ops.Clamp(CLAMPS[2]),
}
_BINARY = {
    "ADD": BinaryFunction.ADD,
    "ATAN2": BinaryFunction.ATAN2,
    "BITWISE_XOR": BinaryFunction.XOR,
    "DIV": BinaryFunction.DIVIDE,
    "LOGICAL_AND": BinaryFunction.AND,
    "LOGICAL_OR": BinaryFunction.OR,
    "MUL": BinaryFunction.MULTIPLY,
    "POW": BinaryFunction.POWER,
    "PRELU": BinaryFunction.PRELU,
    "SUB": BinaryFunction.SUBTRACT,
}


@operator(*_UNARY)
def _unary(node: TfliteNode) -> Tensor:
    return node.emit(_UNARY[node.operator.name], node.input(0))


@operator("NEG")
def _negate(node: TfliteNode) -> Tensor:
    """Its kernel takes no notice of quantisation."""
    return node.builder.unary(UnaryFunction.NEGATE, node.stored(0))


@operator("LEAKY_RELU")
def _leaky_relu(node: TfliteNode) -> Tensor:
    return node.emit(ops.Unary(UnaryFunction.LEAKY_RELU, node.options.real("alpha")), node.input(0))


@operator("GELU")
def _gelu(node: TfliteNode) -> Tensor:
    function = UnaryFunction.GELU_TANH if node.options["approximate"] else UnaryFunction.GELU
    return node.emit(ops.Unary(function), node.input(0))


@operator(*_BINARY)
def _binary(node: TfliteNode) -> Tensor:
    function = _BINARY[node.operator.name]
    if not node.input(0).real_type.is_float:
        return node.clamped(node.expr(0).combine(function, node.input(1)))
    return node.emit(ops.Binary(function, activation=node.activation), node.input(0), node.input(1))


def _on_stored(function: BinaryFunction, node: TfliteNode) -> Tensor:
    """These kernels take no notice of quantisation."""
    return node.builder.binary(function, node.stored(0), node.stored(1))


def _extreme(function: BinaryFunction, node: TfliteNode) -> Tensor:
    return node.emit(ops.Binary(function), node.copied(0), node.copied(1))


def _compare(function: Comparison, node: TfliteNode) -> Tensor:
    return node.emit(ops.Compare(function), node.input(0), node.input(1))


OPERATORS["FLOOR_DIV"] = partial(_on_stored, BinaryFunction.FLOOR_DIVIDE)
OPERATORS["FLOOR_MOD"] = partial(_on_stored, BinaryFunction.MODULO)
OPERATORS["MAXIMUM"] = partial(_extreme, BinaryFunction.MAXIMUM)
OPERATORS["MINIMUM"] = partial(_extreme, BinaryFunction.MINIMUM)
OPERATORS.update({function.name: partial(_compare, function) for function in Comparison})


@operator("SQUARED_DIFFERENCE")
def _squared_difference(node: TfliteNode) -> Tensor:
    return node.emit(ops.Unary(UnaryFunction.SQUARE), (node.expr(0) - node.input(1)).tensor)


@operator("ADD_N")
def _add_n(node: TfliteNode) -> Tensor:
    return reduce(partial(node.builder.binary, BinaryFunction.ADD), node.inputs)


@operator("RIGHT_SHIFT")
def _right_shift(node: TfliteNode) -> Expr:
    counts = node.expr(1).maximum(0).minimum(8 * node.input(0).dtype.size - 1)
    return node.expr(0).combine(BinaryFunction.SHIFT_RIGHT, counts)


@operator("SELECT", "SELECT_V2")
def _select(node: TfliteNode) -> Tensor:
    condition = node.input(0)
    if_true = node.copied(1)
    if_false = node.copied(2)
    if node.operator.name == "SELECT" and condition.rank == 1 < if_true.rank:  # it chooses whole rows
        same_dim(condition.shape[0], if_true.shape[0], "the lengths of condition and input")
        condition = node.builder.unsqueeze(condition, range(1, if_true.rank))
    return node.emit(ops.Where(), condition, if_true, if_false)


@operator("QUANTIZE", "DEQUANTIZE")
def _change_encoding(node: TfliteNode) -> Tensor:
    x = node.builder.reinterpret(node.input(0), node.declared(0).scaled)
    encoding = node.output().scaled
    require(x.real_type.is_float and (encoding.quantization or encoding.dtype.is_float), "a tensor lacks its scale")
    if x.is_constant and encoding.dtype is ElementType.FLOAT32:
        # At every optimisation level: these are weights, and lowerings and drivers need them constant.
        with np.errstate(all="ignore"):
            return Tensor.constant(x.real_value().astype(np.float32, copy=False))
    return node.builder.convert(x, encoding)


@operator("DENSIFY")
def _densify(node: TfliteNode) -> Tensor:
    return node.input(0)


@operator("CAST")
def cast(node: TfliteNode) -> Expr:
    """Casts the stored elements. Real numbers saturate in an integer type, and NaN becomes its highest value."""
    x = Expr(node.builder, node.stored(0))
    dtype = node.encoding.dtype
    if not (x.tensor.dtype.is_float and dtype.is_integer):
        return x.to(dtype)
    x = x.to(ElementType.FLOAT32) if x.tensor.dtype.is_half else x
    low, high = dtype.limits
    real = x.tensor.dtype.numpy.type
    # The highest integer may be no real number of this type, but the one after it is.
    below_top = float(np.nextafter(real(high + 1), real(0)))
    return x.add(ops.Clamp((float(low), below_top))).to(dtype).where(x < float(high + 1), high)


@operator("BITCAST")
def _bitcast(node: TfliteNode) -> Tensor:
    return node.builder.add(ops.Bitcast(node.encoding.dtype), node.stored(0))


@operator("FAKE_QUANT")
def _fake_quant(node: TfliteNode) -> Expr:
    if node.options["narrow_range"]:
        raise UnsupportedError("narrow_range")
    low = node.options.real("min")
    high = node.options.real("max")
    bits = node.options["num_bits"]
    require(0 < bits <= 16 and 1e-30 < high - low < 1e30, "it needs a range, and 1 to 16 bits")
    max_level = 2**bits - 1
    scale = (np.float32(high) - np.float32(low)) / np.float32(max_level)
    # The range is moved so that zero is exactly representable. Ties round up.
    zero_point = math.floor(min(max(float(-low / scale), 0), max_level) + 0.5)
    low = float(-zero_point * scale)
    high = float((max_level - zero_point) * scale)
    position = (node.expr(0).add(ops.Clamp((low, high))) - low) * float(1 / scale)
    return (position + 0.5).apply(UnaryFunction.FLOOR) * float(scale) + low
