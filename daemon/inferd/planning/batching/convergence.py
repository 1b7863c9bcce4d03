"""Loops that run until every row has converged, as the probabilities of a support vector machine need.

The rows decide how often such a loop turns. That is harmless if a further turn changes nothing in a row that has
converged, which follows from these rules:

1. The loop goes on while any element of a tensor `is_active` is true, perhaps with one more condition.
2. It stacks nothing, and each carried value is either a counter or `where(is_active, new, old)`.
3. `is_active` depends on no counter and no random number, so an unchanged row stays converged.
4. Nothing after the loop reads a counter.
"""

from collections.abc import Collection

from inferd.graph import Graph, Node, Tensor, ops
from inferd.graph.graph import live_nodes


def body_of_converging_loop(graph: Graph, node: Node, with_rows: Collection[int]) -> Graph | None:
    """Gives the body with only the further condition as its first result, or None if the loop is not of this kind.

    `with_rows` are the positions of the carried values that hold rows. The others are the counters.
    """
    assert isinstance(node.op, ops.While)
    (body,) = node.bodies
    if not (found := _split_condition(body)) or len(body.outputs) != node.op.carried:
        return None
    is_active, further = found
    if not all(_is_kept_unless(body, position, is_active) for position in with_rows):
        return None
    counters = [position for position in range(node.op.carried) if position not in with_rows]
    test = Graph.around(live_nodes(body.nodes, [is_active]), [is_active])
    if test.uses(ops.Random) or any(body.inputs[position] in test.inputs for position in counters):
        return None
    if any(node.outputs[position] in graph.use_counts for position in counters):
        return None
    outputs = (further, *body.outputs[1:])
    return Graph(body.inputs, live_nodes(body.nodes, [is_active, *outputs]), outputs)


def _split_condition(body: Graph) -> tuple[Tensor, Tensor] | None:
    """Gives `is_active` and the further condition."""
    first = body.outputs[0]
    second = Tensor.constant(True)
    if (last := body.producers.get(first)) and last.op == ops.Binary(ops.BinaryFunction.AND):
        first, second = last.inputs
    for term, further in ((first, second), (second, first)):
        if (node := body.producers.get(term)) and isinstance(node.op, ops.Reduce):
            return (node.inputs[0], further) if node.op.function is ops.Reduction.MAX else None
    return None


def _is_kept_unless(body: Graph, position: int, is_active: Tensor) -> bool:
    """With more than one free size, a broadcast could change the shape of a row that keeps its values."""
    old = body.inputs[position]
    node = body.producers.get(body.outputs[position])
    if not (node and isinstance(node.op, ops.Where)):
        return False
    return node.inputs[0] is is_active and node.inputs[2] is old and old.shape.count(None) == 1
