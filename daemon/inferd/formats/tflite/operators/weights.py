"""Weights and biases, as the kernels of layers understand them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from inferd.formats.composites.accumulating import with_accumulator_scale
from inferd.formats.composites.expression import Expr
from inferd.graph import ElementType, Encoding, GraphBuilder, Tensor, ops
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction, UnaryFunction

_MIN_STEP = 1e-37


def is_dynamic_range(x: Tensor, weights: Tensor) -> bool:
    """Real input on quantised weights: LiteRT quantises the input on each call."""
    return x.dtype.is_float and weights.quantization is not None


def on_own_grid(x: Expr, axes: Sequence[int]) -> Expr:
    """What `quantize_input` does in a layer: each row is rounded to 256 steps that span it, one of them zero."""
    low = x.reduce(Reduction.MIN, axes, keep_dims=True).minimum(0)
    step = ((x.reduce(Reduction.MAX, axes, keep_dims=True).maximum(0) - low) / 255).maximum(_MIN_STEP)
    last = (low / step).apply(UnaryFunction.ROUND) + 255
    return (x / step).apply(UnaryFunction.ROUND).minimum(last) * step


def signed_weights(weights: Tensor) -> Tensor:
    """For real input. The first converters stored such weights as int8, and declared them as uint8."""
    if not (quantization := weights.quantization):
        return weights
    if weights.dtype is ElementType.UINT8 and weights.is_constant:
        signed = replace(quantization, zero_point=np.zeros_like(quantization.zero_point))
        return Tensor.constant(weights.value.view(np.int8), signed)
    if weights.dtype is ElementType.UINT8 or quantization.zero_point.any():
        raise UnsupportedError("real input on weights that have a zero point")
    return weights


def accumulated(builder: GraphBuilder, bias: Tensor, x: Encoding, weights: Tensor) -> Tensor:
    """A bias of any shape, as the vector that joins the sum of products."""
    return with_accumulator_scale(builder, builder.reshape(bias, [-1]) if bias.rank != 1 else bias, x, weights)


def layer(
    builder: GraphBuilder,
    op: ops.Weighted,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    into: Encoding | None = None,
) -> Tensor:
    """A convolution or a fully connected layer in the arithmetic that its operands' types choose."""
    if is_dynamic_range(x, weights):
        op = structs.replace(op, quantize_input=True)
        weights = signed_weights(weights)
    biases = [accumulated(builder, bias, x.encoding, weights)] if bias and 0 not in bias.shape else []
    return builder.add(op, x, weights, *biases, encoding=into)


def dense(builder: GraphBuilder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Gives real numbers."""
    return layer(builder, ops.FullyConnected(), x, weights, bias)
