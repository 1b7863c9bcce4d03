"""Activations that have attributes or need several nodes, and the softmax family."""

import math
from collections.abc import Callable
from functools import partial

import ml_dtypes

from inferd.formats.composites.arranging import iota
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.float16 import Float16Builder
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import scalar
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import positive_axis, require

_Formula = Callable[[OnnxNode, Expr], Expr]


def _rounded_once(name: str) -> Callable[[_Formula], None]:
    """Registers a formula of the first input, which it sees in single precision at least."""

    def register(formula: _Formula) -> None:
        @operator(name)
        def lower(node: OnnxNode) -> Expr:
            x = node.input(0)
            return formula(node, Expr(node.builder, widened(node.builder, x))).to(x.real_type)

    return register


@operator("Relu")
def _relu(node: OnnxNode) -> Expr:
    x = node.expr(0)
    return x.add(ops.Clamp((0.0, math.inf))) if x.tensor.real_type.is_float else x.maximum(0)


@operator("LeakyRelu")
def _leaky_relu(node: OnnxNode) -> Expr:
    return node.expr(0).add(ops.Unary(UnaryFunction.LEAKY_RELU, node.real("alpha", 0.01)))


@operator("Elu")
def _elu(node: OnnxNode) -> Expr:
    return node.expr(0).add(ops.Unary(UnaryFunction.ELU, node.real("alpha", 1.0)))


@operator("Gelu")
def _gelu(node: OnnxNode) -> Expr:
    functions = {"none": UnaryFunction.GELU, "tanh": UnaryFunction.GELU_TANH}
    return node.expr(0).apply(node.one_of("approximate", "none", functions))


def _finite_range(dtype: ElementType) -> tuple[float, float]:
    if not dtype.is_float:
        require(dtype.is_integer, "it takes numbers")
        return dtype.limits
    largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
    return -largest, largest


@operator("Clip")
def _clip(node: OnnxNode) -> Expr:
    """A bound that is left out is the type's last finite number. Where the bounds cross, the upper one wins."""
    result = _clipped(node, node.expr(0))
    if node.input(0).dtype is ElementType.FLOAT16:
        # Between two float16 operations, that is the last number of float32.
        unrounded = _clipped(node, node.expr(0).to(ElementType.FLOAT32))
        Float16Builder.of(node.builder).set_unrounded(result.tensor, unrounded.tensor)
    return result


def _clipped(node: OnnxNode, x: Expr) -> Expr:
    builder = node.builder
    dtype = x.tensor.real_type
    limits = _finite_range(dtype)
    if node.opset < 11:
        low, high = (scalar(node.real(name, limit), dtype) for name, limit in zip(("min", "max"), limits, strict=True))
    else:
        low, high = (builder.reshape(node.optional(at + 1) or scalar(limits[at], dtype), []) for at in (0, 1))
        if dtype is not node.input(0).real_type:
            low = builder.convert(low, dtype)
            high = builder.convert(high, dtype)
    if dtype.is_float and low.is_constant and high.is_constant:
        bounds = float(low.real_value()), float(high.real_value())
        if bounds[0] <= bounds[1]:
            return x.add(ops.Clamp(bounds))
    return x.maximum(low).minimum(high)


@_rounded_once("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Expr) -> Expr:
    return (x * node.real("alpha", 0.2) + node.real("beta", 0.5)).add(ops.Clamp((0.0, 1.0)))


@_rounded_once("Selu")
def _selu(node: OnnxNode, x: Expr) -> Expr:
    elu = ops.Unary(UnaryFunction.ELU, node.real("alpha", 1.67326319217681884765625))
    return x.add(elu) * node.real("gamma", 1.05070102214813232421875)


@_rounded_once("Celu")
def _celu(node: OnnxNode, x: Expr) -> Expr:
    alpha = node.real("alpha", 1.0)
    if alpha > 0:
        return (x / alpha).add(ops.Unary(UnaryFunction.ELU, 1.0)) * alpha
    return ((x / alpha).apply(UnaryFunction.EXPM1) * alpha).where(x < 0, x)


@_rounded_once("Softsign")
def _softsign(node: OnnxNode, x: Expr) -> Expr:
    return x / (abs(x) + 1)


@_rounded_once("Mish")
def _mish(node: OnnxNode, x: Expr) -> Expr:
    return x * x.apply(UnaryFunction.SOFTPLUS).apply(UnaryFunction.TANH)


@_rounded_once("Swish")
def _swish(node: OnnxNode, x: Expr) -> Expr:
    alpha = node.real("alpha", 1.0)
    return x * (x if alpha == 1 else x * alpha).apply(UnaryFunction.SIGMOID)


@_rounded_once("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: Expr) -> Expr:
    return x.where(x > node.real("alpha", 1.0), 0)


@_rounded_once("Shrink")
def _shrink(node: OnnxNode, x: Expr) -> Expr:
    bias = node.real("bias", 0.0)
    threshold = node.real("lambd", 0.5)
    x = x if x.tensor.real_type.is_float else x.to(ElementType.FLOAT64)
    return (x + bias).where(x < -threshold, (x - bias).where(x > threshold, 0))


def _softmax(builder: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return builder.add(ops.Softmax(axis), x)


def _log_softmax(builder: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return builder.add(ops.LogSoftmax(axis), x)


def _hardmax(builder: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    first = builder.add(ops.ArgReduce(ops.Reduction.MAX, axis, keep_dims=True), x)
    return iota(builder, builder.size(x, axis), axis, x.rank).equal(first).to(x.real_type).tensor


def _along_axis(function: Callable[[GraphBuilder, Tensor, int], Tensor], node: OnnxNode) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    builder = node.builder
    x = node.input(0)
    axis = positive_axis(node.integer("axis", -1 if node.opset >= 13 else 1), x.rank)
    if node.opset >= 13 or axis == x.rank - 1:
        return function(builder, x, axis)
    sizes = builder.sizes(x)
    rows = builder.reshape(x, [builder.product(sizes[:axis]), builder.product(sizes[axis:])])
    return builder.reshape(function(builder, rows, 1), sizes)


operator("Softmax")(partial(_along_axis, _softmax))
operator("LogSoftmax")(partial(_along_axis, _log_softmax))
operator("Hardmax")(partial(_along_axis, _hardmax))
