"""Random numbers. They have LiteRT's distributions, but not its sequence."""

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.table import operator
from inferd.graph import ElementType, ops
from inferd.graph.builder import Size
from inferd.graph.ops import Reduction, UnaryFunction
from inferd.graph.shapes import require


def _random(node: TfliteNode, distribution: ops.Distribution, sizes: list[Size]) -> Expr:
    seed = (node.options["seed"] * 0x9E3779B97F4A7C15 + node.options["seed2"]) % 2**64
    return Expr(node.builder, node.builder.pack(sizes)).add(ops.Random(distribution, seed or None))


@operator("RANDOM_UNIFORM")
def _random_uniform(node: TfliteNode) -> Expr:
    return _random(node, ops.Distribution.UNIFORM, node.sizes(0))


@operator("RANDOM_STANDARD_NORMAL")
def _random_standard_normal(node: TfliteNode) -> Expr:
    return _random(node, ops.Distribution.NORMAL, node.sizes(0))


@operator("MULTINOMIAL")
def _multinomial(node: TfliteNode) -> Expr:
    """Each sample is the number of classes whose running total is at or below a uniform draw."""
    logits = node.expr(0)
    require(logits.tensor.rank == 2, "the logits must have rank 2")
    odds = (logits - logits.reduce(Reduction.MAX, [1], keep_dims=True)).apply(UnaryFunction.EXP)
    totals = odds.to(ElementType.FLOAT64).add(ops.Cumulative(Reduction.SUM, 1)).unsqueeze(1)
    draws = _random(node, ops.Distribution.UNIFORM, [node.builder.size(logits.tensor, 0), node.size(1), 1])
    is_passed = totals <= draws.to(ElementType.FLOAT64) * totals.take(2, -1).unsqueeze(2)
    return is_passed.to(node.encoding.dtype).reduce(Reduction.SUM, [2])
