"""Follows the rows from a method's inputs, through its branches and loops, to its outputs.

The proof holds for requests that differ only in their number of rows, and that have no empty input.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from inferd.graph import Array, Graph, Node, Tensor, ops
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.model import Method
from inferd.graph.sizes import Expression, Symbol, SymInt
from inferd.planning.batching.convergence import body_of_converging_loop
from inferd.planning.batching.rows import NotProvedError, Role, Rowless, RowNumbers, Rows, Scope
from inferd.planning.batching.rules import USES_ROW_COUNT, USES_ROW_NUMBERS, follow
from inferd.planning.plan import Batching

#: Exporters write "to the end" as a large number, which must be known to exceed the rows.
_MAX_ROWS = 2**16


class _ObstacleError(Exception):
    """The proof has failed. The text is the whole reason, with the node at which it did."""


class _Value(NamedTuple):
    """What is known of a tensor that enters or leaves a body."""

    role: Role
    #: None is a size that is not known, but is the same in all runs.
    shape: Sequence[SymInt | None]
    elements: Array | None = None

    @property
    def layout(self) -> tuple[Role, SymInt | None]:
        """The role, and the size of the axis that has the rows."""
        size = self.shape[self.role.axis] if isinstance(self.role, Rows) else None
        return self.role, size


def prove_batching(method: Method) -> Batching:
    """Tells how many rows of a method's requests may be joined, or what stands in the way."""
    signature = method.signature
    graph = method.graph
    if signature.state:
        return Batching(obstacle="it has state")
    if not graph.inputs or any(x.shape[:1] != (None,) for x in graph.inputs):
        return Batching(obstacle="the first dimension of each input must be free")
    max_rows = min([_MAX_ROWS, *(port.max_shape[0] for port in signature.inputs if port.max_shape)])
    if max_rows < 2:
        return Batching(obstacle="it was exported for one row at most")

    row_count = Expression.of(Symbol("rows", 1, max_rows))
    inputs = [_Value(Rows(0), [row_count, *_other_sizes(x)]) for x in graph.inputs]
    try:
        outputs = _walk(graph, row_count, inputs)
    except _ObstacleError as error:
        return Batching(obstacle=str(error))
    for port, output in zip(signature.outputs, outputs, strict=True):
        if output.layout != (Rows(0), row_count):
            return Batching(obstacle=f"its output {port.name!r} does not have one row for each row of input")
    return Batching(max_rows)


def _other_sizes(x: Tensor) -> list[SymInt]:
    return [Expression.of(Symbol("size", 1, MAX_ELEMENTS)) if size is None else size for size in x.shape[1:]]


def _walk(graph: Graph, row_count: Expression, inputs: Sequence[_Value]) -> list[_Value]:
    """Gives what is known of the outputs. Each node is visited once, however deep the loops are nested."""
    scope = Scope(row_count)
    for x, value in zip(graph.inputs, inputs, strict=True):
        _define(scope, x, value)
    for node in graph.nodes:
        with _blaming(node):
            if node.bodies:
                for x, value in zip(node.outputs, _control_flow(scope, graph, node), strict=True):
                    _define(scope, x, value)
            else:
                follow(scope, node)
    return [_value(scope, x) for x in graph.outputs]


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except NotProvedError as error:
        place = f" in node {node.name!r}" if node.name else ""
        raise _ObstacleError(f"the operation {node.op.label}{place} {error}") from None


def _define(scope: Scope, x: Tensor, value: _Value) -> None:
    scope.declare(x, value.shape)
    if value.elements is not None:
        scope.captured[x] = value.elements
    scope.assign(x, value.role)


def _value(scope: Scope, x: Tensor) -> _Value:
    return _Value(scope.role(x), scope.shape(x), scope.values(x))


def _control_flow(scope: Scope, graph: Graph, node: Node) -> list[_Value]:
    operands = [_value(scope, x) for x in node.inputs]
    if isinstance(node.op, ops.If):
        return _branch(scope, node, *operands)
    if isinstance(node.op, ops.Scan):
        return _loop(scope, node.op, node.bodies[0], operands)
    if isinstance(node.op, ops.While):
        with_rows = [at for at in range(node.op.carried) if isinstance(operands[at].role, Rows)]
        return _loop(scope, node.op, body_of_converging_loop(graph, node, with_rows) or node.bodies[0], operands)
    raise NotProvedError("is not known to keep the rows apart")


def _branch(scope: Scope, node: Node, condition: _Value, *captured: _Value) -> list[_Value]:
    _require_shared(condition)
    outcome = None if condition.elements is None else condition.elements.item()
    if isinstance(outcome, int):
        return _walk(node.bodies[0 if outcome else 1], scope.row_count, captured)
    results = []
    for a, b in zip(*(_walk(body, scope.row_count, captured) for body in node.bodies), strict=True):
        _require_plain(a)
        if a.layout != b.layout:
            raise NotProvedError("has branches that leave the rows in different places")
        results.append(_Value(a.role, [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]))
    return results


def _loop(scope: Scope, op: ops.While | ops.Scan, body: Graph, operands: Sequence[_Value]) -> list[_Value]:
    """By induction: a turn must leave the rows of each carried value where it found them."""
    carried = [*map(_on_any_turn, operands[: op.carried])]
    sequences = operands[op.carried : op.first_captured]
    captured = operands[op.first_captured :]
    if isinstance(op, ops.While):
        _require_shared(carried[0])
    results = _walk(body, scope.row_count, [*carried, *map(_one_turn_of, sequences), *captured])
    if isinstance(op, ops.While):
        _require_shared(results[0])
    if any(before.layout != after.layout for before, after in zip(carried, results, strict=False)):
        raise NotProvedError("carries a value whose rows do not stay in one place")
    turns = sequences[0].shape[0] if sequences else None
    return [*carried, *(_stacked(result, turns) for result in results[op.carried :])]


def _on_any_turn(initial: _Value) -> _Value:
    _require_plain(initial)
    axis = initial.role.axis if isinstance(initial.role, Rows) else None
    return _Value(initial.role, [size if at == axis else None for at, size in enumerate(initial.shape)])


def _one_turn_of(sequence: _Value) -> _Value:
    _require_plain(sequence)
    if isinstance(sequence.role, Rows) and sequence.role.axis == 0:
        raise NotProvedError("takes the rows for steps in time")
    return _Value(_shifted(sequence.role, -1), sequence.shape[1:])


def _stacked(result: _Value, turns: SymInt | None) -> _Value:
    _require_plain(result)
    return _Value(_shifted(result.role, 1), [turns, *result.shape])


def _shifted(role: Role, axes: int) -> Role:
    return Rows(role.axis + axes, role.groups) if isinstance(role, Rows) else role


def _require_shared(condition: _Value) -> None:
    if condition.role is not Rowless.SHARED:
        raise NotProvedError("has a condition that depends on the rows or on their number")


def _require_plain(value: _Value) -> None:
    """Refuses a value that is made of the number of rows, or of their positions."""
    if value.role is Rowless.SIZES:
        raise NotProvedError(USES_ROW_COUNT)
    if isinstance(value.role, RowNumbers):
        raise NotProvedError(USES_ROW_NUMBERS)
