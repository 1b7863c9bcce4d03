"""Plain recurrent layers, and SVDF."""

from collections.abc import Sequence

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.node import TfliteNode
from inferd.formats.tflite.operators.sequences import (
    Direction,
    activated,
    bidirectional,
    in_file_layout,
    scan_over_time,
    state_of,
    time_first,
)
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import accumulator_bias, dense, signed_weights
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END
from inferd.graph.shapes import require


def _run_rnn(node: TfliteNode, direction: Direction) -> Tensor:
    """Inputs 1 to 4, or 5 to 8 backwards, are the weights, the recurrent weights, the bias and the state."""
    builder = node.builder
    first = 5 if direction.is_backward else 1
    rows = Expr(builder, dense(builder, direction.x, node.input(first), node.input(first + 2)))
    if direction.auxiliary:
        rows += dense(builder, direction.auxiliary, node.input(11 if direction.is_backward else 10))

    def iteration(body: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        hidden, row = values
        return [activated(node, Expr(body, dense(body, hidden, node.input(first + 1))) + row).tensor] * 2

    start = state_of(node, first + 3, *builder.sizes(rows.tensor)[1:])
    last, outputs = scan_over_time(builder, [start], rows.tensor, iteration, direction.is_backward)
    node.update(first + 3, last)
    return outputs


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(node: TfliteNode) -> Tensor:
    return in_file_layout(node, _run_rnn(node, Direction(False, time_first(node, 0), None)))


@operator("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(node: TfliteNode) -> list[Tensor]:
    return bidirectional(node, 9, 10, lambda direction: _run_rnn(node, direction))


@operator("SVDF")
def _svdf(node: TfliteNode) -> Expr:
    """Each filter keeps its latest responses to the input, and weighs them over time. A unit sums `rank` filters."""
    builder = node.builder
    x = node.input(0)
    over_time = node.input(2)
    rank = node.options["rank"]
    require(x.rank == over_time.rank == 2 and over_time.is_fixed and rank > 0, "it needs matrices, and a rank")
    filters, length = over_time.fixed_shape
    batch = builder.size(x, 0)
    memory = builder.reshape(node.input(4), [batch, filters, length])
    newest = builder.unsqueeze(builder.convert(dense(builder, x, node.input(1)), memory.encoding), [2])
    memory = builder.add(ops.Concat(2), builder.slice(memory, 2, 1, TO_THE_END), newest)
    node.update(4, memory)
    products = Expr(builder, memory) * (over_time if x.quantization else signed_weights(over_time))
    sums = products.reshape([batch, filters // rank, rank * length]).reduce(ops.Reduction.SUM, [2])
    if bias := node.optional(3):
        sums += accumulator_bias(builder, bias, memory.encoding, over_time)
    # The integer kernel insists on RELU in the options, and applies none.
    return sums if x.quantization else activated(node, sums)
