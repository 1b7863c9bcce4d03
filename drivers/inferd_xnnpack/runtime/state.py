"""Finds the state that a program can update in place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inferd.graph import Graph, Node, SymbolicShapes, Tensor, ops, sizes
from inferd_xnnpack.runtime.views import Buffer, Region, View, dense_strides

_TOKEN_AXIS = 2


class InPlaceState(NamedTuple):
    """An input and an output, by their positions in the graph, that are one buffer."""

    input: int
    output: int
    before: View
    after: View
    #: State that grows does so along this axis.
    axis: int | None
    #: This symbol stands for the size of the buffer along that axis.
    capacity: sizes.Symbol | None


def in_place_states(
    graph: Graph, carried: Mapping[int, int], shapes: SymbolicShapes, readers: Mapping[Tensor, Sequence[Node]]
) -> list[InPlaceState]:
    found = []
    for at, target in carried.items():
        x = graph.inputs[at]
        y = graph.outputs[target]
        node = graph.producers[y]
        if not _updates(node, x, readers[x]):
            continue
        axis = node.op.axis if isinstance(node.op, ops.Concat) else _TOKEN_AXIS
        buffer_shape = list(shapes.shape(y))
        capacity = None
        if not isinstance(node.op, ops.ScatterNd):
            capacity = sizes.Symbol("capacity")
            buffer_shape[axis] = sizes.Expression.of(capacity)
        buffer = Buffer(shapes.count(y), x.dtype.numpy.itemsize, Region.NO_REGION)
        before, after = (View(buffer, shapes.shape(each), dense_strides(buffer_shape)) for each in (x, y))
        found.append(InPlaceState(at, target, before, after, axis if capacity else None, capacity))
    return found


def _updates(node: Node, x: Tensor, readers: Sequence[Node]) -> bool:
    """A concatenation leaves the old state as it is. The others overwrite it, so nothing else may read it."""
    if node.inputs[:1] != (x,) or x in node.inputs[1:]:
        return False
    if isinstance(node.op, ops.Concat):
        return not x.is_fixed
    return isinstance(node.op, ops.ScatterNd | ops.UpdateCache) and list(readers) == [node]
