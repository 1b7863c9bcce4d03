"""Lowers elementwise operations, and the normalisations and reductions that are made of them."""

from functools import partial

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd_xnnpack.lowering.subgraph import Subgraph
from inferd_xnnpack.lowering.table import always, emit, lowering, scale_of, stored_as

_CLAMP = 4
_KEEP_DIMS = 0x40
_UNARY = {
    UnaryFunction.ABS: 0,
    UnaryFunction.GELU_TANH: 1,
    UnaryFunction.ROUND: 2,
    UnaryFunction.CEIL: 3,
    UnaryFunction.ELU: 7,
    UnaryFunction.EXP: 8,
    UnaryFunction.FLOOR: 9,
    UnaryFunction.GELU: 10,
    UnaryFunction.HARD_SWISH: 11,
    UnaryFunction.LEAKY_RELU: 12,
    UnaryFunction.NEGATE: 14,
    UnaryFunction.RSQRT: 15,
    UnaryFunction.SIGMOID: 16,
    UnaryFunction.SQRT: 18,
    UnaryFunction.SQUARE: 19,
    UnaryFunction.TANH: 20,
}
# XNNPACK's sin(1.7e9) is -395, and its log(inf) is 88.
_INACCURATE = (UnaryFunction.SIN, UnaryFunction.COS, UnaryFunction.LOG)
# The default kernels refine an estimate, which gives NaN for rsqrt(0) and sqrt(inf).
_ROOTS = (UnaryFunction.SQRT, UnaryFunction.RSQRT)
_EXACT_KERNEL = 0x2000
_BINARY = {
    BinaryFunction.ADD: 0,
    BinaryFunction.SUBTRACT: 1,
    BinaryFunction.MULTIPLY: 2,
    BinaryFunction.DIVIDE: 3,
    BinaryFunction.MAXIMUM: 4,
    BinaryFunction.MINIMUM: 5,
    BinaryFunction.PRELU: 8,
}
_REDUCTIONS = {Reduction.SUM: 0, Reduction.MEAN: 2, Reduction.MAX: 4, Reduction.MIN: 5}


def _refuse_function(op: ops.Unary | ops.Binary | ops.Reduce, node: Node) -> str | None:
    if op.function in _INACCURATE:
        return f"its {op.label} is wrong for large arguments"
    return None if op.function in {*_UNARY, *_BINARY, *_REDUCTIONS} else f"it has no {op.label}"


def _one_quantized_type(op: ops.Operation, node: Node) -> bool:
    return all(tensor.quantization and tensor.dtype is node.output.dtype for tensor in node.tensors)


def _only_sign_differs(x: Tensor, output: Tensor) -> bool:
    return bool(x.quantization and output.quantization) and stored_as(x, output.dtype).encoding == output.encoding


@lowering(ops.Convert, takes_quantized=always)
def convert(op: ops.Convert, subgraph: Subgraph, node: Node) -> None:
    x = node.inputs[0]
    output = node.output
    if x.encoding != output.encoding and output.dtype is not ElementType.FLOAT32 and not _only_sign_differs(x, output):
        x = subgraph.converted(x, ElementType.FLOAT32)
    if x.encoding == output.encoding:
        subgraph.copy(x, output)
    else:
        subgraph.convert(x, output)


def _has_lookup_table(op: ops.Unary, node: Node) -> bool:
    """Whether XNNPACK uses a lookup table. Leaky ReLU's fixed-point kernel overflows if the scales are far apart."""
    return _one_quantized_type(op, node) and op.function is not UnaryFunction.LEAKY_RELU


# XNNPACK's half-precision kernels are rough: their GELU of -100 is -0.05.
@lowering(ops.Unary, refusal=_refuse_function, takes_quantized=_has_lookup_table, takes_half=False)
def unary(op: ops.Unary, subgraph: Subgraph, node: Node) -> None:
    flags = _EXACT_KERNEL if op.function in _ROOTS else 0
    subgraph.node("unary", _UNARY[op.function], [op.alpha, 0.0], *node.tensors, flags=flags)


@lowering(ops.Clamp, takes_quantized=_one_quantized_type)
def clamp(op: ops.Clamp, subgraph: Subgraph, node: Node) -> None:
    subgraph.node("unary", _CLAMP, op.bounds, *node.tensors)


def has_integer_kernel(op: ops.Binary, node: Node) -> bool:
    """The fixed-point kernels hold only a limited ratio of scales."""
    if not _one_quantized_type(op, node):
        return False
    left, right, output = map(scale_of, node.tensors)
    if op.function is BinaryFunction.MULTIPLY:
        return 2**-16 <= left * right / output < 2**8
    is_sum = op.function in (BinaryFunction.ADD, BinaryFunction.SUBTRACT)
    return is_sum and all(2**-10 <= scale / output < 2**8 for scale in (left, right))


@lowering(ops.Binary, refusal=_refuse_function, takes_quantized=has_integer_kernel)
def binary(op: ops.Binary, subgraph: Subgraph, node: Node) -> None:
    bounds = None if op.activation == ops.UNBOUNDED else op.activation
    subgraph.node("binary", _BINARY[op.function], bounds, *node.tensors)


def _is_quantized_mean(op: ops.Reduce, node: Node) -> bool:
    return op.function is Reduction.MEAN and _one_quantized_type(op, node)


@lowering(ops.Reduce, refusal=_refuse_function, takes_quantized=_is_quantized_mean)
def reduce(op: ops.Reduce, subgraph: Subgraph, node: Node) -> None:
    if not op.axes:
        emit(subgraph, ops.Convert(), *node.inputs, into=node.output)
        return
    flags = _KEEP_DIMS if op.keep_dims else 0
    subgraph.node("static_reduce", _REDUCTIONS[op.function], len(op.axes), sorted(op.axes), *node.tensors, flags=flags)


@lowering(ops.LayerNorm, takes_half=False)  # Squares would overflow.
def layer_norm(op: ops.LayerNorm, subgraph: Subgraph, node: Node) -> None:
    apply = partial(emit, subgraph)
    add = ops.Binary(BinaryFunction.ADD)
    multiply = ops.Binary(BinaryFunction.MULTIPLY)
    x, scale, shift = node.inputs
    mean = ops.Reduce(Reduction.MEAN, tuple(range(op.axis, x.rank)), keep_dims=True)
    centred = apply(ops.Binary(BinaryFunction.SUBTRACT), x, apply(mean, x))
    variance = apply(mean, apply(ops.Unary(UnaryFunction.SQUARE), centred))
    padded_variance = apply(add, variance, Tensor.constant(np.float32(op.epsilon)))
    inverse_deviation = apply(ops.Unary(UnaryFunction.RSQRT), padded_variance)
    normalized = apply(multiply, centred, inverse_deviation)
    apply(add, apply(multiply, normalized, scale), shift, into=node.output)
