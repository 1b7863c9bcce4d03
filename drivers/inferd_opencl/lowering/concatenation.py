"""Concatenation, whose parts are written straight into the result where that is possible."""

import math
from collections.abc import Iterator

from inferd.graph import Graph, Node, Tensor, ops
from inferd_opencl.lowering.encodings import ALL_INTEGERS
from inferd_opencl.lowering.layouts import defines_for, gathered, in_rows
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from inferd_opencl.runtime.values import Value, divide_up


def plan_destinations(graph: Graph, lowered: LoweredGraph) -> None:
    """Says where each part of a concatenation is wanted. Going backwards, a result has its place before its parts."""

    def propose(tensor: Tensor, place: Value | None) -> None:
        if place and place.is_in_rows:
            lowered.destinations.setdefault(tensor, place)

    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Reshape) and (place := lowered.destinations.get(node.output)):
            propose(node.inputs[0], place.reshaped(node.inputs[0].fixed_shape))
        elif isinstance(node.op, ops.Concat):
            axis = node.op.axis
            result = lowered.destinations[node.output] = lowered.destination(node.output)
            for tensor, span in _parts(node, axis):
                propose(tensor, result.sliced(axis, span))


def _parts(node: Node, axis: int) -> Iterator[tuple[Tensor, range]]:
    """Yields each part with its indices in the result."""
    start = 0
    for tensor in node.inputs:
        stop = start + tensor.fixed_shape[axis]
        if 0 not in tensor.shape:
            yield tensor, range(start, stop)
        start = stop


@lowering(ops.Concat, integers=ALL_INTEGERS)
def concat(op: ops.Concat, lowered: LoweredGraph, node: Node) -> None:
    result = lowered.result_in_rows(node.output)
    for tensor, span in _parts(node, op.axis):
        part = lowered[tensor]
        place = result.sliced(op.axis, span)
        if part.lies_at(place):
            continue
        if place.is_in_rows:
            gathered(lowered, part, {}, result=place)
        else:
            _place(lowered, in_rows(lowered, part), result, op.axis, span.start)


def _place(lowered: LoweredGraph, part: Value, result: Value, axis: int, start: int) -> None:
    """Copies a part that shares slices with its neighbours, or whose rows are not evenly spaced in the result."""
    part_run, run = (math.prod(value.shape[axis:-1]) for value in (part, result))
    is_of_channels = axis == len(result.shape) - 1
    row = 0 if is_of_channels else start * math.prod(result.shape[axis + 1 : -1])
    channel = start if is_of_channels else 0
    work = divide_up(channel % 4 + part.width, 4), part.rows
    arguments = *part.as_rows, part.width, part_run, *result.as_rows, result.width, run, row, channel
    lowered.launch("place", work, *arguments, defines=defines_for(part))
