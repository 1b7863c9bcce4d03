"""What the attention operators of `com.microsoft` share. Heads are [batch, heads, tokens, width]."""

from collections.abc import Sequence
from functools import reduce

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.graph import ElementType, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import UnaryFunction
from inferd.graph.shapes import require

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def refuse_if_set(node: OnnxNode, *names: str) -> None:
    for name in names:
        if node.integer(name, 0):
            raise UnsupportedError(f"attribute {name}")


def head_count(node: OnnxNode, name: str) -> int:
    require(node.integer(name) > 0, f"{name} must be positive")
    return node.integer(name)


def size_of(x: Expr, axis: int) -> Size:
    return x.builder.size(x.tensor, axis)


def as_heads(x: Expr, heads: Size) -> Expr:
    require(x.tensor.rank == 3, f"{x.tensor} is not [batch, tokens, features]")
    batch, tokens, features = x.builder.sizes(x.tensor)
    head_width = (Expr(x.builder, features) // heads).size
    return x.reshape([batch, tokens, heads, head_width]).transpose(_SWAP_HEADS_AND_TOKENS)


def as_features(x: Expr) -> Expr:
    batch, heads, tokens, width = x.builder.sizes(x.tensor)
    return x.transpose(_SWAP_HEADS_AND_TOKENS).reshape([batch, tokens, x.builder.product([heads, width])])


def additive_mask(is_allowed: Expr, amount: float, like: Expr) -> Expr:
    return Expr(like.builder, scalar(0, like.tensor.dtype)).where(is_allowed, amount)


def scaled_scores(node: OnnxNode, query: Expr, key: Expr) -> Expr:
    scores = query.add(ops.Matmul(), key.transpose((0, 1, 3, 2)))
    width = Expr(node.builder, size_of(query, 3)).to(ElementType.FLOAT32)
    return scores * (node.real("scale", 0.0) or width.apply(UnaryFunction.RSQRT).to(scores.tensor.dtype))


def masked(scores: Expr, terms: Sequence[Expr]) -> Expr:
    """Adds masks and biases to the scores. They are summed first, since they are smaller than the scores."""
    return (scores + reduce(Expr.__add__, terms)).reshape(scores.builder.sizes(scores.tensor)) if terms else scores


def weighted_values(scores: Expr, value: Expr) -> Expr:
    return as_features(scores.add(ops.Softmax(3)).add(ops.Matmul(), value))
