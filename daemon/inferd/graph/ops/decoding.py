"""The operations of language models: RMS norm, rotary embedding, and attention over a cache."""

from typing import TYPE_CHECKING, ClassVar

from inferd.graph.ops.base import Operation, require_float, require_indices, require_rank, require_same_type, sizes_in
from inferd.graph.ops.movement import Movement
from inferd.graph.shapes import broadcast_shapes, compatible, min_element_count, require, same_dim
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Node


class RmsNorm(Operation, frozen=True):
    """`x / sqrt(mean(x * x) + epsilon) * scale` over the last axis. The scale broadcasts to the input."""

    feature_level: ClassVar[int] = 6
    element_cost = 4

    epsilon: float

    def infer(self, x: Tensor, scale: Tensor) -> Tensor:
        require_float(x, scale)
        require(x.rank > 0, "the input must not be a scalar")
        shape = broadcast_shapes(x.shape, scale.shape)
        require(compatible(shape, x.shape), "the scale must fit the input")
        return Tensor(x.real_type, shape)


class Rotary(Operation, frozen=True):
    """Rotates each pair (a, b) of the last axis into `(a * cos - b * sin, b * cos + a * sin)`.

    The last axis of the tables has an entry for each pair, or else one for each element. The other axes broadcast.
    """

    feature_level: ClassVar[int] = 6
    element_cost = 3

    #: If this is set, a pair is two neighbours. Otherwise it has one element from each half.
    is_interleaved: bool = False

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        require_float(x)
        require_same_type(x, cos, sin)
        require(min(x.rank, cos.rank, sin.rank) > 0, "it takes no scalars")
        width = x.shape[-1] or 0
        require(width and width % 2 == 0, "the last axis must have a fixed, even size")
        require(cos.shape[-1] == sin.shape[-1] in (width // 2, width), "the tables do not fit the last axis")
        return Tensor(x.real_type, (*broadcast_shapes(x.shape[:-1], cos.shape[:-1], sin.shape[:-1]), width))


class SpanAttention(Operation, frozen=True):
    """Attention in which each query sees one span of the keys. What lies outside is not read, so it may hold anything.

    Queries, keys and values are [batch, heads, tokens, width]. Neighbouring heads of the queries share one of the keys
    and values. `stops` and `starts` are integers that broadcast to [batch, queries], and are clamped to the keys.
    Without `starts`, spans begin at 0. A query whose span is empty gives zeros.
    """

    feature_level: ClassVar[int] = 6

    scale: float = 1.0

    def infer(
        self, queries: Tensor, keys: Tensor, values: Tensor, stops: Tensor, starts: Tensor | None = None
    ) -> Tensor:
        require_float(queries)
        require_same_type(queries, keys, values)
        require(queries.rank == keys.rank == values.rank == 4, "queries, keys and values must have rank 4")
        batch, heads, tokens, width = queries.shape
        require(heads and keys.shape[1] and heads % keys.shape[1] == 0, "the heads must be fixed, and make groups")
        require(compatible(keys.shape[:3], values.shape[:3]), "keys and values do not fit each other")
        batch = same_dim(batch, keys.shape[0], "the batches")
        same_dim(width, keys.shape[3], "the widths of queries and keys")
        for bound in filter(None, (stops, starts)):
            require_indices(bound)
            require(compatible(broadcast_shapes((batch, tokens), bound.shape), (batch, tokens)), "a span does not fit")
        return Tensor(queries.real_type, (batch, heads, tokens, values.shape[3]))

    def multiply_adds(self, node: "Node") -> int:
        queries, keys = node.inputs[:2]
        return (min_element_count(queries.shape) + min_element_count(node.output.shape)) * (keys.shape[2] or 1)


class UpdateCache(Movement, frozen=True):
    """Gives a cache of `length` tokens: for each batch entry, its past up to its start, the new tokens, and zeros.

    Past and new tokens are [batch, heads, tokens, width], `starts` is [batch], and `length` is a list of one size.
    A start outside the past is an error. Tokens beyond the length are dropped.
    """

    feature_level: ClassVar[int] = 6
    shape_operands = (3,)

    def infer(self, past: Tensor, new: Tensor, starts: Tensor, length: Tensor) -> Tensor:
        require(past.encoding == new.encoding and not past.quantization, "past and new tokens must have one plain type")
        require(past.rank == new.rank == 4, "past and new tokens must have rank 4")
        require_indices(starts)
        require_rank(starts, 1, "list of starts")
        batch, heads, width = (
            same_dim(past.shape[axis], new.shape[axis], f"sizes of axis {axis}") for axis in (0, 1, 3)
        )
        batch = same_dim(batch, starts.shape[0], "the batch and the number of starts")
        return past.with_shape((batch, heads, *sizes_in(length, "length", 1), width))
