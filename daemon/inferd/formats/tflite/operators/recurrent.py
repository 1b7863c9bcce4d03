"""Plain recurrent layers, and SVDF."""

from collections.abc import Sequence

from inferd.formats.composites.expression import Expr
from inferd.formats.tflite.call import Call
from inferd.formats.tflite.operators.sequences import (
    Direction,
    activated,
    as_given,
    both_ways,
    recur,
    state_of,
    time_first,
)
from inferd.formats.tflite.operators.table import operator
from inferd.formats.tflite.operators.weights import accumulated, dense, signed_weights
from inferd.graph import GraphBuilder, Tensor, ops
from inferd.graph.builder import TO_THE_END
from inferd.graph.shapes import require


def _run_rnn(call: Call, direction: Direction) -> Tensor:
    """Inputs 1 to 4, or 5 to 8 backwards, are the weights, the recurrent weights, the bias and the state."""
    builder = call.builder
    first = 5 if direction.is_backward else 1
    rows = Expr(builder, dense(builder, direction.x, call.input(first), call.input(first + 2)))
    if direction.auxiliary:
        rows += dense(builder, direction.auxiliary, call.input(11 if direction.is_backward else 10))

    def turn(body: GraphBuilder, values: Sequence[Tensor]) -> list[Tensor]:
        hidden, row = values
        return [activated(call, Expr(body, dense(body, hidden, call.input(first + 1))) + row).tensor] * 2

    start = state_of(call, first + 3, *builder.sizes(rows.tensor)[1:])
    last, outputs = recur(builder, [start], rows.tensor, turn, direction.is_backward)
    call.update(first + 3, last)
    return outputs


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(call: Call) -> Tensor:
    return as_given(call, _run_rnn(call, Direction(False, time_first(call, 0), None)))


@operator("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(call: Call) -> list[Tensor]:
    return both_ways(call, 9, 10, lambda direction: _run_rnn(call, direction))


@operator("SVDF")
def _svdf(call: Call) -> Expr:
    """Each filter keeps its latest responses to the input, and weighs them over time. A unit sums `rank` filters."""
    builder = call.builder
    x = call.input(0)
    over_time = call.input(2)
    rank = call.options["rank"]
    require(x.rank == over_time.rank == 2 and over_time.is_fixed and rank > 0, "it needs matrices, and a rank")
    filters, length = over_time.fixed_shape
    batch = builder.size(x, 0)
    memory = builder.reshape(call.input(4), [batch, filters, length])
    newest = builder.unsqueeze(builder.convert(dense(builder, x, call.input(1)), memory.encoding), [2])
    memory = builder.add(ops.Concat(2), builder.slice(memory, 2, 1, TO_THE_END), newest)
    call.update(4, memory)
    products = Expr(builder, memory) * (over_time if x.quantization else signed_weights(over_time))
    sums = products.reshape([batch, filters // rank, rank * length]).reduce(ops.Reduction.SUM, [2])
    if bias := call.optional(3):
        sums += accumulated(builder, bias, memory.encoding, over_time)
    # The integer kernel insists on RELU in the options, and applies none.
    return sums if x.quantization else activated(call, sums)
