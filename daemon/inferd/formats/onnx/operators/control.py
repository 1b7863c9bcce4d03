"""Branches and loops."""

from collections.abc import Sequence
from functools import partial

from inferd.formats.composites.arranging import move_axis, pad_axis, reverse, stack
from inferd.formats.composites.control import loop, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.choices import either, single_tensor
from inferd.formats.onnx.node import OnnxNode, Subgraph
from inferd.formats.onnx.table import operator
from inferd.formats.onnx.tensors import declared_rank
from inferd.formats.onnx.values import Value
from inferd.graph import ElementType, GraphBuilder, Tensor
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import require

_TRUE = scalar(True, ElementType.BOOL)
#: A loop that carries a sequence is unrolled.
_MAX_UNROLLED_ITERATIONS = 1024


@operator("If")
def _if(node: OnnxNode) -> Sequence[Value]:
    if_true = node.subgraph("then_branch").lower
    if_false = node.subgraph("else_branch").lower
    return either(node.builder, node.input(0), lambda inner: if_true(inner, []), lambda inner: if_false(inner, []))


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

    def __init__(self, node: OnnxNode) -> None:
        self._body = node.subgraph("body")
        self._max_iterations = node.integer_input(0).tensor if node.optional(0) else None
        require(len(self._body.graph.inputs) >= 2 and self._body.graph.outputs, "its body has no counter and condition")

    def should_continue(self, builder: GraphBuilder, condition: Tensor, iterations: Tensor) -> Tensor:
        require(condition.dtype is ElementType.BOOL, "the condition must be bool")
        wanted = Expr(builder, condition).reshape([])
        return (wanted & (Expr(builder, iterations) < self._max_iterations) if self._max_iterations else wanted).tensor

    def lower_body(
        self, builder: GraphBuilder, iterations: Tensor, carried: Sequence[Value]
    ) -> tuple[Tensor, Tensor, list[Value]]:
        """Adds one iteration. Returns whether to go on, the new count of iterations, and the body's other results."""
        # Some exporters declare these two as lists of one.
        ranks = (min(declared_rank(value) or 0, 1) for value in self._body.graph.declared_inputs)
        counters = [builder.reshape(x, [1] * rank) for x, rank in zip((iterations, _TRUE), ranks, strict=False)]
        again, *results = self._body.lower(builder, [*counters, *carried])
        iterations = (Expr(builder, iterations) + 1).tensor
        return (
            self.should_continue(builder, single_tensor(builder, again, None, "the condition"), iterations),
            iterations,
            results,
        )

    def iteration(self, builder: GraphBuilder, state: Sequence[Tensor]) -> list[Tensor]:
        _, iterations, *carried = state
        condition_holds, iterations, results = self.lower_body(builder, iterations, carried)
        return [condition_holds, iterations, *_as_tensors(builder, results, carried, self._body.graph.output_ranks[1:])]

    def unrolled(
        self, builder: GraphBuilder, condition_holds: Tensor, iterations: Tensor, carried: Sequence[Value]
    ) -> list[Value]:
        rows: list[list[Tensor]] = []
        while condition_holds.is_constant and condition_holds.value and len(rows) < _MAX_UNROLLED_ITERATIONS:
            condition_holds, iterations, results = self.lower_body(builder, iterations, carried)
            require(len(results) >= len(carried), "the body gives fewer values than the loop carries")
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append([single_tensor(builder, x, None, "a result of the body") for x in row])
        if not condition_holds.is_constant or condition_holds.value:
            raise UnsupportedError(
                f"a sequence, unless it takes a known number of iterations, up to {_MAX_UNROLLED_ITERATIONS}"
            )
        return [*carried, *(stack(builder, column, 0) for column in zip(*rows, strict=True))]


@operator("Loop")
def _loop(node: OnnxNode) -> Sequence[Value]:
    builder = node.builder
    parts = _Loop(node)
    iterations = scalar(0, ElementType.INT64)
    condition_holds = parts.should_continue(builder, node.optional(1) or _TRUE, iterations)
    carried = [node.value(position) for position in range(2, node.input_count)]
    tensors = [x for x in carried if isinstance(x, Tensor)]
    if len(tensors) < len(carried):
        return parts.unrolled(builder, condition_holds, iterations, carried)
    return loop(builder, [condition_holds, iterations, *tensors], parts.iteration)[2:]


def _scan_iteration(body: Subgraph, carried: int, builder: GraphBuilder, inputs: Sequence[Tensor]) -> list[Tensor]:
    return _as_tensors(builder, body.lower(builder, inputs), inputs[:carried], body.graph.output_ranks)


def _each(node: OnnxNode, name: str, count: int) -> list[int]:
    values = node.integers(name, [0] * count)
    require(len(values) == count, f"{name} must have {count} entries")
    return values


def _directed(builder: GraphBuilder, sequences: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    return [reverse(builder, x, [0] if is_back else []) for x, is_back in zip(sequences, directions, strict=True)]


@operator("Scan")
def _scan(node: OnnxNode) -> Sequence[Tensor]:
    builder = node.builder
    body = node.subgraph("body")
    scanned = node.integer("num_scan_inputs")
    # Before opset 9, the first input holds the lengths of the sequences.
    first_input = 1 if node.opset < 9 else 0
    inputs = [node.input(position) for position in range(first_input, node.input_count)]
    require(0 < scanned <= len(inputs), "num_scan_inputs does not fit the inputs")
    carried = len(inputs) - scanned
    if node.opset < 9:
        return _batched_scan(node, body, inputs[:carried], inputs[carried:])
    axes = _each(node, "scan_input_axes", scanned)
    sequences = [move_axis(builder, x, axis, 0) for x, axis in zip(inputs[carried:], axes, strict=True)]
    sequences = _directed(builder, sequences, _each(node, "scan_input_directions", scanned))
    results = scan(builder, inputs[:carried], sequences, partial(_scan_iteration, body, carried))
    stacks = _directed(builder, results[carried:], _each(node, "scan_output_directions", len(results) - carried))
    axes = _each(node, "scan_output_axes", len(stacks))
    return [*results[:carried], *(move_axis(builder, x, 0, axis) for x, axis in zip(stacks, axes, strict=True))]


def _batched_scan(node: OnnxNode, body: Subgraph, states: list[Tensor], sequences: list[Tensor]) -> Sequence[Tensor]:
    """In opset 8, everything has a batch axis first, and each entry may have its own length. The rest is zeros."""
    lengths = node.optional(0)
    directions = _each(node, "directions", len(sequences))
    carried = len(states)

    def entry(builder: GraphBuilder, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        own = rows[carried : carried + len(sequences)]
        time_steps = builder.size(own[0], 0)
        length = Expr(builder, rows[-1] if lengths else time_steps)
        if lengths:
            length = length.checked((length >= 0) & (length <= time_steps), "a length is out of range")
            own = [builder.slice(x, 0, 0, length.size) for x in own]
        results = scan(
            builder, rows[:carried], _directed(builder, own, directions), partial(_scan_iteration, body, carried)
        )
        missing = (Expr(builder, time_steps) - length).size if lengths else 0
        return [*results[:carried], *(pad_axis(builder, x, 0, 0, missing) for x in results[carried:])]

    return scan(node.builder, [], [*states, *sequences, *filter(None, [lengths])], entry)
