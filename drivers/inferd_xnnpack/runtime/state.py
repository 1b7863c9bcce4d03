"""Finds the state that a program can update where it lies. Pure logic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inferd.graph import Graph, Node, SymbolicShapes, Tensor, ops, sizes
from inferd_xnnpack.runtime.views import Buffer, Region, View, dense_strides

_TOKEN_AXIS = 2


class KeptState(NamedTuple):
    """An input and an output that are one buffer."""

    input: int
    output: int
    before: View
    after: View
    #: For state that grows: the axis along which it does, and the room that the buffer has there.
    axis: int | None
    capacity: sizes.Symbol | None


def kept_states(
    graph: Graph, carried: Mapping[int, int], shapes: SymbolicShapes, readers: Mapping[Tensor, Sequence[Node]]
) -> list[KeptState]:
    found = []
    for at, target in carried.items():
        x = graph.inputs[at]
        y = graph.outputs[target]
        node = graph.producers[y]
        if not _updates(node, x, readers[x]):
            continue
        axis = node.op.axis if isinstance(node.op, ops.Concat) else _TOKEN_AXIS
        room = list(shapes.shape(y))
        capacity = None
        if not isinstance(node.op, ops.ScatterNd):
            capacity = sizes.Symbol("capacity")
            room[axis] = sizes.Expression.of(capacity)
        buffer = Buffer(shapes.count(y), x.dtype.numpy.itemsize, Region.NO_REGION)
        before, after = (View(buffer, shapes.shape(each), dense_strides(room)) for each in (x, y))
        found.append(KeptState(at, target, before, after, axis if capacity else None, capacity))
    return found


def _updates(node: Node, x: Tensor, readers: Sequence[Node]) -> bool:
    """A concatenation leaves the old state as it is. The others overwrite it, so nothing else may read it."""
    if node.inputs[:1] != (x,) or x in node.inputs[1:]:
        return False
    if isinstance(node.op, ops.Concat):
        return not x.is_fixed
    return isinstance(node.op, ops.ScatterNd | ops.UpdateCache) and list(readers) == [node]
