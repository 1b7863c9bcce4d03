"""Branches and loops."""

from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.arranging import move_axis, pad_axis, reverse, stack
from inferd.formats.composites.control import loop, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.call import Call, Subgraph
from inferd.formats.onnx.choices import either, single_tensor
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import declared_rank
from inferd.formats.onnx.values import Value
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require

_TRUE = scalar(True, ElementType.BOOL)
#: A loop that carries a sequence is unrolled.
_MAX_UNROLLED_TURNS = 1024


@operator("If")
def _if(call: Call) -> Sequence[Value]:
    if_true = call.subgraph("then_branch").lower
    if_false = call.subgraph("else_branch").lower
    return either(call.builder, call.input(0), lambda inner: if_true(inner, []), lambda inner: if_false(inner, []))


def _as_tensors(
    builder: GraphBuilder, results: Sequence[Value], carried: Sequence[Tensor], declared: Sequence[int | None]
) -> list[Tensor]:
    """Returns the results of one iteration as tensors. A carried value must keep its rank."""
    ranks = [*(x.rank for x in carried), *declared[len(carried) :]]
    require(len(results) == len(ranks), "the body gives fewer values than the loop carries")
    tensors = [single_tensor(builder, x, rank, "a result of the body") for x, rank in zip(results, ranks, strict=True)]
    if any(old.rank != new.rank for old, new in zip(carried, tensors, strict=False)):
        raise UnsupportedError("a carried value whose rank changes")
    return tensors


class _Loop:
    """Builds the iterations of a `Loop` node.

    As in the makers' runtimes, the body's condition counts even if the node was given none.
    """

    def __init__(self, call: Call) -> None:
        self._body = call.subgraph("body")
        self._most = call.number(0).tensor if call.optional(0) else None
        require(len(self._body.block.inputs) >= 2 and self._body.block.outputs, "its body has no counter and condition")

    def goes_on(self, builder: GraphBuilder, condition: Tensor, turns: Tensor) -> Tensor:
        require(condition.dtype is ElementType.BOOL, "the condition must be bool")
        wanted = Expr(builder, condition).reshape([])
        return (wanted & (Expr(builder, turns) < self._most) if self._most else wanted).tensor

    def step(
        self, builder: GraphBuilder, turns: Tensor, carried: Sequence[Value]
    ) -> tuple[Tensor, Tensor, list[Value]]:
        """Adds one iteration. Returns whether to go on, the new count of iterations, and the body's other results."""
        # Some exporters declare these two as lists of one.
        ranks = (min(declared_rank(value) or 0, 1) for value in self._body.block.declared_inputs)
        counters = [builder.reshape(x, [1] * rank) for x, rank in zip((turns, _TRUE), ranks, strict=False)]
        again, *results = self._body.lower(builder, [*counters, *carried])
        turns = (Expr(builder, turns) + 1).tensor
        return self.goes_on(builder, single_tensor(builder, again, None, "the condition"), turns), turns, results

    def turn(self, builder: GraphBuilder, state: Sequence[Tensor]) -> list[Tensor]:
        _, turns, *carried = state
        going, turns, results = self.step(builder, turns, carried)
        return [going, turns, *_as_tensors(builder, results, carried, self._body.block.output_ranks[1:])]

    def unrolled(self, builder: GraphBuilder, going: Tensor, turns: Tensor, carried: Sequence[Value]) -> list[Value]:
        rows: list[list[Tensor]] = []
        while going.is_constant and going.value and len(rows) < _MAX_UNROLLED_TURNS:
            going, turns, results = self.step(builder, turns, carried)
            require(len(results) >= len(carried), "the body gives fewer values than the loop carries")
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append([single_tensor(builder, x, None, "a result of the body") for x in row])
        if not going.is_constant or going.value:
            raise UnsupportedError(
                f"a sequence, unless it takes a known number of iterations, up to {_MAX_UNROLLED_TURNS}"
            )
        return [*carried, *(stack(builder, column, 0) for column in zip(*rows, strict=True))]


@operator("Loop")
def _loop(call: Call) -> Sequence[Value]:
    builder = call.builder
    parts = _Loop(call)
    turns = scalar(0, ElementType.INT64)
    going = parts.goes_on(builder, call.optional(1) or _TRUE, turns)
    carried = [call.value(position) for position in range(2, call.input_count)]
    tensors = [x for x in carried if isinstance(x, Tensor)]
    if len(tensors) < len(carried):
        return parts.unrolled(builder, going, turns, carried)
    return loop(builder, [going, turns, *tensors], parts.turn)[2:]


def _scan_turn(body: Subgraph, carried: int, builder: GraphBuilder, inputs: Sequence[Tensor]) -> list[Tensor]:
    return _as_tensors(builder, body.lower(builder, inputs), inputs[:carried], body.block.output_ranks)


def _each(call: Call, name: str, count: int) -> list[int]:
    values = call.integers(name, [0] * count)
    require(len(values) == count, f"{name} must have {count} entries")
    return values


def _directed(builder: GraphBuilder, sequences: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    return [reverse(builder, x, [0] if is_back else []) for x, is_back in zip(sequences, directions, strict=True)]


@operator("Scan")
def _scan(call: Call) -> Sequence[Tensor]:
    builder = call.builder
    body = call.subgraph("body")
    scanned = call.integer("num_scan_inputs")
    # Before opset 9, the first input holds the lengths of the sequences.
    first_input = 1 if call.opset < 9 else 0
    inputs = [call.input(position) for position in range(first_input, call.input_count)]
    require(0 < scanned <= len(inputs), "num_scan_inputs does not fit the inputs")
    carried = len(inputs) - scanned
    if call.opset < 9:
        return _batched_scan(call, body, inputs[:carried], inputs[carried:])
    axes = _each(call, "scan_input_axes", scanned)
    sequences = [move_axis(builder, x, axis, 0) for x, axis in zip(inputs[carried:], axes, strict=True)]
    sequences = _directed(builder, sequences, _each(call, "scan_input_directions", scanned))
    results = scan(builder, inputs[:carried], sequences, partial(_scan_turn, body, carried))
    stacks = _directed(builder, results[carried:], _each(call, "scan_output_directions", len(results) - carried))
    axes = _each(call, "scan_output_axes", len(stacks))
    return [*results[:carried], *(move_axis(builder, x, 0, axis) for x, axis in zip(stacks, axes, strict=True))]


def _batched_scan(call: Call, body: Subgraph, states: list[Tensor], sequences: list[Tensor]) -> Sequence[Tensor]:
    """In opset 8, everything has a batch axis first, and each entry may have its own length. The rest is zeros."""
    lengths = call.optional(0)
    directions = _each(call, "directions", len(sequences))
    carried = len(states)

    def entry(builder: GraphBuilder, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        own = rows[carried : carried + len(sequences)]
        steps = builder.size(own[0], 0)
        length = Expr(builder, rows[-1] if lengths else steps)
        if lengths:
            length = length.checked((length >= 0) & (length <= steps), "a length is out of range")
            own = [builder.slice(x, 0, 0, length.size) for x in own]
        results = scan(builder, rows[:carried], _directed(builder, own, directions), partial(_scan_turn, body, carried))
        missing = (Expr(builder, steps) - length).size if lengths else 0
        return [*results[:carried], *(pad_axis(builder, x, 0, 0, missing) for x in results[carried:])]

    return scan(call.builder, [], [*states, *sequences, *filter(None, [lengths])], entry)
