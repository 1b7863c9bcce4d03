"""How converters write an item into a list: `concatenate(list[:i], item, list[i + 1:])`.

Every recurrent layer that became a loop does this in each iteration. Taken literally, each iteration would have shapes
of its own, and drivers would prepare the body again for each.
"""

from inferd.formats.tflite.node import TfliteNode
from inferd.graph import GraphBuilder, Tensor, ops

#: No converter puts this many nodes between a counter and a bound.
_MAX_TRACE_LENGTH = 16


def written_item(node: TfliteNode) -> Tensor | None:
    """Returns the list with the item scattered into its place, if the CONCATENATION has that form."""
    if len(node.values) != 3 or node.options["axis"] != 0:
        return None
    builder = node.builder
    item = node.input(1)
    head, tail = (node.producer(position) for position in (0, 2))
    if not (head and tail and head.operator.name == tail.operator.name == "SLICE" and head.input(0) is tail.input(0)):
        return None
    if not head.input(0).rank:
        return None
    items = head.input(0)
    count, *rest = head.sizes(2)
    start, *origin = tail.sizes(1)
    is_whole_rows = {*head.sizes(1), *origin} == {0} and {*rest, *tail.sizes(2)} == {-1}
    is_alike = all(x.encoding == node.encoding and x.rank == items.rank for x in (items, *node.inputs))
    if not (is_whole_rows and is_alike and item.shape[0] == 1):
        return None
    if not (isinstance(count, Tensor) and isinstance(start, Tensor)):
        return None
    source, offset = _traced(builder, count)
    if _traced(builder, start) != (source, offset + 1):
        return None
    return builder.add(ops.ScatterNd(wrap_negative=False), items, builder.reshape(count, [1, 1]), item)


def _traced(builder: GraphBuilder, x: Tensor) -> tuple[tuple[Tensor, int], int]:
    """Traces an integer back to an element of an earlier tensor. Returns that element, and the constant added to it."""
    element = 0
    offset = 0
    for _ in range(_MAX_TRACE_LENGTH):
        node = builder.producer(x)
        if not node or any(operand.integers() is None for operand in node.inputs):
            break
        op = node.op
        first, *others = node.inputs
        if isinstance(op, ops.Reshape) or (isinstance(op, ops.Convert) and first.dtype.size < x.dtype.size):
            x = first
        elif isinstance(op, ops.Gather) and first.rank == 1 and not x.rank and others[0].is_constant:
            x = first
            element = int(others[0].value) % first.fixed_shape[0]
        elif isinstance(op, ops.Concat) and x.rank == 1:
            x, element = [(part, at) for part in node.inputs for at in range(part.fixed_shape[0])][element]
        elif op == ops.Binary(ops.BinaryFunction.ADD) and not x.rank and (first.is_constant or others[0].is_constant):
            x, amount = (others[0], first) if first.is_constant else (first, others[0])
            offset += int(amount.value)
        else:
            break
    return (x, element), offset
