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

_MIN_SCALE = 1e-37


def is_dynamic_range(x: Tensor, weights: Tensor) -> bool:
    """Returns whether the input is real and the weights are quantised. LiteRT then quantises the input on each run."""
    return x.dtype.is_float and weights.quantization is not None


def fake_quantize_rows(x: Expr, axes: Sequence[int]) -> Expr:
    """Does what `quantize_input` does in a layer: each row is rounded to 256 levels that span it, one of them zero."""
    low = x.reduce(Reduction.MIN, axes, keep_dims=True).minimum(0)
    high = x.reduce(Reduction.MAX, axes, keep_dims=True).maximum(0)
    scale = ((high - low) / 255).maximum(_MIN_SCALE)
    last = (low / scale).apply(UnaryFunction.ROUND) + 255
    return (x / scale).apply(UnaryFunction.ROUND).minimum(last) * scale


def signed_weights(weights: Tensor) -> Tensor:
    """Returns the weights as a layer with real input reads them.

    The first converters stored such weights as int8, and declared them as uint8.
    """
    if not (quantization := weights.quantization):
        return weights
    if weights.dtype is ElementType.UINT8 and weights.is_constant:
        signed = replace(quantization, zero_point=np.zeros_like(quantization.zero_point))
        return Tensor.constant(weights.value.view(np.int8), signed)
    if weights.dtype is ElementType.UINT8 or quantization.zero_point.any():
        raise UnsupportedError("real input on weights that have a zero point")
    return weights


def accumulator_bias(builder: GraphBuilder, bias: Tensor, x: Encoding, weights: Tensor) -> Tensor:
    """Returns a bias of any shape as the vector that is added to the accumulator."""
    return with_accumulator_scale(builder, builder.reshape(bias, [-1]) if bias.rank != 1 else bias, x, weights)


def layer(
    builder: GraphBuilder,
    op: ops.Weighted,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    into: Encoding | None = None,
) -> Tensor:
    """Adds a convolution or a fully connected layer, in the arithmetic that its operands' types choose."""
    if is_dynamic_range(x, weights):
        op = structs.replace(op, quantize_input=True)
        weights = signed_weights(weights)
    biases = [accumulator_bias(builder, bias, x.encoding, weights)] if bias and 0 not in bias.shape else []
    return builder.add(op, x, weights, *biases, encoding=into)


def dense(builder: GraphBuilder, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Adds a fully connected layer whose result is not quantised."""
    return layer(builder, ops.FullyConnected(), x, weights, bias)
