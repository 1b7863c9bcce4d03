"""Operators that draw random numbers. A seed repeats our own stream, which is not that of any other runtime."""

import struct
from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.arranging import full
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.normalizing import widened
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.generators import chosen_type
from inferd.formats.onnx.table import operator
from inferd.graph import ElementType, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import Distribution, UnaryFunction
from inferd.graph.shapes import require


def _seed(node: OnnxNode) -> int | None:
    return int.from_bytes(struct.pack("<f", node.real("seed")), "little") if node.has("seed") else None


def _draw(node: OnnxNode, sizes: Sequence[Size], seed: int | None, kind: Distribution = Distribution.UNIFORM) -> Expr:
    return Expr(node.builder, node.builder.pack(sizes)).add(ops.Random(kind, seed))


def _random(kind: Distribution, is_like: bool, node: OnnxNode) -> Expr:
    sizes = node.builder.sizes(node.input(0)) if is_like else node.integers("shape")
    dtype = chosen_type(node, node.input(0).real_type if is_like else ElementType.FLOAT32)
    require(dtype.is_float, f"it gives real numbers, not {dtype}")
    numbers = _draw(node, sizes, _seed(node), kind).to(ElementType.FLOAT32 if dtype.is_half else dtype)
    if kind is Distribution.NORMAL:
        return (numbers * node.real("scale", 1.0) + node.real("mean", 0.0)).to(dtype)
    low = node.real("low", 0.0)
    return (numbers * (node.real("high", 1.0) - low) + low).to(dtype)


operator("RandomUniform")(partial(_random, Distribution.UNIFORM, False))
operator("RandomUniformLike")(partial(_random, Distribution.UNIFORM, True))
operator("RandomNormal")(partial(_random, Distribution.NORMAL, False))
operator("RandomNormalLike")(partial(_random, Distribution.NORMAL, True))


@operator("Bernoulli")
def _bernoulli(node: OnnxNode) -> Expr:
    probabilities = node.input(0)
    numbers = _draw(node, node.builder.sizes(probabilities), _seed(node))
    return (numbers < node.expr(0).to(ElementType.FLOAT32)).to(chosen_type(node, probabilities.real_type))


@operator("Multinomial")
def _multinomial(node: OnnxNode) -> Expr:
    """With Gumbel noise added, each class has the largest logit as often as its softmax says."""
    logits = node.input(0)
    require(logits.rank == 2, "the input must be a matrix")
    batch, classes = node.builder.sizes(logits)
    numbers = _draw(node, [batch, node.integer("sample_size", 1), classes], _seed(node)).maximum(2**-25)
    noise = (-numbers.to(ElementType.FLOAT64).apply(UnaryFunction.LOG)).apply(UnaryFunction.LOG)
    scores = node.expr(0).to(ElementType.FLOAT64).unsqueeze(1) - noise
    return scores.add(ops.ArgReduce(ops.Reduction.MAX, 2)).to(chosen_type(node, ElementType.INT32))


@operator("Dropout")
def _dropout(node: OnnxNode) -> list[Tensor | Expr]:
    builder = node.builder
    x = node.input(0)
    training = node.optional(2)
    given = node.optional(1) or scalar(node.real("ratio", 0.5), ElementType.FLOAT32)
    seed = node.integer("seed") % 2**64 if node.has("seed") else None
    if not training or (training.is_constant and not training.value.any()):
        mask_type = ElementType.BOOL if node.opset >= 10 else x.real_type
        return [x, full(builder, builder.sizes(x), 1, mask_type)] if node.is_output_used(1) else [x]
    ratio = Expr(builder, given).reshape([]).to(ElementType.FLOAT32).where(builder.reshape(training, []), 0)
    ratio = ratio.checked((ratio >= 0) & (ratio < 1), "the ratio must be from 0 up to, and without, 1")
    mask = _draw(node, builder.sizes(x), seed) >= ratio
    wide = Expr(builder, widened(builder, x))
    return [(wide / (1 - ratio).to(wide.tensor.real_type)).where(mask, 0).to(x.real_type), mask]
