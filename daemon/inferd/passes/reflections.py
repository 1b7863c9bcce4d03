"""Recognises reflection padding as PyTorch exports it: a gather at `last - abs(last - abs(range(-before, stop)))`.

Like PyTorch, the result rejects an axis that is no longer than its padding.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops, sizes
from inferd.graph.sizes import SymInt
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain


def recognize_reflection(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Gather) and is_plain(node)):
        return None
    builder = context.builder
    match = Matcher(context.builder)
    x, indices = operands
    axis = node.op.axis
    lasts = []
    for _ in range(2):
        difference = match.operands(indices, "subtract")
        if not (difference and (inner := match.operands(difference[1], "abs"))):
            return None
        lasts.append(difference[0])
        (indices,) = inner
    if not (bounds := match.operands(indices, "range")):
        return None
    last = context.shapes.shape(x)[axis] - 1
    start, stop, *others = (_value(context, scalar) for scalar in (*bounds, *lasts))
    if not isinstance(start, int) or stop is None or others != [1, last, last]:
        return None
    before = -start
    after = stop - last - 1
    if not isinstance(after, int) or min(before, after) < 0 or sizes.at_least(last, max(before, after)) == 0:
        return None
    if not isinstance(last, int):
        length = context.shapes.tensor(last + 1)
        fits = builder.add(ops.Compare(ops.Comparison.GREATER), length, context.shapes.tensor(max(before, after)))
        x = builder.add(ops.Check("an axis is too short for its reflection padding"), x, fits)
    amounts = [amount * (at == axis) for amount in (before, after) for at in range(x.rank)]
    return builder.add(ops.Pad(mode=ops.PadMode.REFLECT), x, builder.pack(amounts))


def _value(context: Context, scalar: Tensor) -> SymInt | None:
    values = context.shapes.values(scalar) if scalar.dtype.is_integer and not scalar.rank else None
    return None if values is None else next(iter(values.flat))
