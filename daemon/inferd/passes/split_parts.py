"""A concatenation takes a tensor itself in place of its parts, if those follow each other in their order.

A YOLO's blocks split a layer's result in two and then concatenate both halves with others. After this pass a driver can
have the layer write straight into the concatenation.
"""

from collections.abc import Sequence
from typing import NamedTuple

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.passes.context import Context


class _Part(NamedTuple):
    whole: Tensor
    indices: range


def rejoin_split_parts(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not isinstance(node.op, ops.Concat):
        return None
    parts = [_part_of(context.builder, x, node.op.axis) for x in operands]
    joined: list[Tensor] = []
    at = 0
    while at < len(parts):
        part = parts[at]
        count = _count_covering(parts[at:], node.op.axis) if part else 0
        joined.append(part.whole if part and count else operands[at])
        at += count or 1
    return context.builder.add(node.op, *joined, encoding=node.output.encoding) if len(joined) < len(parts) else None


def _part_of(builder: GraphBuilder, x: Tensor, axis: int) -> _Part | None:
    node = builder.producer(x)
    if not (node and node.op == ops.Slice((axis,), (1,))):
        return None
    whole, start, stop = node.inputs
    size = whole.shape[axis]
    if size is None or whole.encoding != x.encoding or not (start.is_constant and stop.is_constant):
        return None
    return _Part(whole, range(size)[start.value.item() : stop.value.item()])


def _count_covering(parts: Sequence[_Part | None], axis: int) -> int:
    """Returns how many of the first parts make up a whole tensor, or 0."""
    covered = 0
    for count, part in enumerate(parts, 1):
        if not (part and parts[0] and part.whole is parts[0].whole and part.indices.start == covered):
            break
        covered += len(part.indices)
        if covered == part.whole.shape[axis]:
            return count
    return 0
