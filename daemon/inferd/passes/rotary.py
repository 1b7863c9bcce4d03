"""Recognises rotary embeddings, where `a` and `b` are the two elements of each pair along the last axis.

1. Hugging Face's `x * cos + concat(-b, a) * sin`, where `a` and `b` are the halves of `x`.
2. `concat(a * cos - b * sin, b * cos + a * sin)` of such halves.
3. The same of neighbours, as Llama's own code has it: the pairs are an axis of size 2, which is stacked again.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, scalar_value


def recognize_rotary(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (len(operands) == 2 and node.op.label in ("add", "concat")):
        return None
    if not (node.output.dtype.is_float and node.output.rank and is_plain(node)):
        return None
    if node.op.label == "add":
        return _with_rotated_halves(context, *operands) or _with_rotated_halves(context, *reversed(operands))
    if node.op != ops.Concat(node.output.rank - 1):
        return None
    return _of_halves(context, *operands) or _of_neighbours(context, *operands)


def _with_rotated_halves(context: Context, straight: Tensor, crossed: Tensor) -> Tensor | None:
    match = Matcher(context.builder)
    for (x, cos), (rotated, sin) in product(
        *(match.commuted_operands(term, "multiply") for term in (straight, crossed))
    ):
        concat = match.node(rotated, "concat")
        if not (concat and concat.op == ops.Concat(x.rank - 1) and len(concat.inputs) == 2):
            continue
        negative, first = concat.inputs
        is_rotated = any(_halved(context, first, second) is x for second in match.operands(negative, "negate"))
        if is_rotated and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]:
            return context.builder.add(ops.Rotary(), x, cos, sin)
    return None


def _of_halves(context: Context, left: Tensor, right: Tensor) -> Tensor | None:
    match = Matcher(context.builder)
    for first, second, cos, sin in _rotations(match, left, right):
        if x := _halved(context, first, second):
            return context.builder.add(ops.Rotary(), x, cos, sin)
    return None


def _of_neighbours(context: Context, left: Tensor, right: Tensor) -> Tensor | None:
    builder = context.builder
    shapes = context.shapes
    match = Matcher(context.builder)
    sources = [_before_new_axis(context, column) for column in (left, right)]
    if not (sources[0] and sources[1]):
        return None
    for first, second, cos, sin in _rotations(match, sources[0], sources[1]):
        pairs = _picked_from(context, first, 0)
        if pairs and pairs is _picked_from(context, second, 1):
            *outer, half, _ = shapes.shape(pairs)
            x = builder.reshape(pairs, [*map(shapes.size, outer), shapes.size(2 * half)])
            result = builder.add(ops.Rotary(is_interleaved=True), x, cos, sin)
            return builder.reshape(result, [*map(shapes.size, (*shapes.shape(result)[:-1], half, 2))])
    return None


def _rotations(match: Matcher, left: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yields each `a, b, cos, sin` of one width for which these are `a * cos - b * sin` and `b * cos + a * sin`."""
    if not (terms := match.operands(left, "subtract")):
        return
    sums = []
    for pair in match.commuted_operands(right, "add"):
        sums.append([set(match.operands(term, "multiply")) for term in pair])
    for (first, cos), (second, sin) in product(*(match.commuted_operands(term, "multiply") for term in terms)):
        widths = {x.shape[-1] if x.rank else None for x in (first, second, cos, sin)}
        if [{second, cos}, {first, sin}] in sums and len(widths) == 1 and all(widths):
            yield first, second, cos, sin


def _cut(context: Context, part: Tensor) -> tuple[Tensor, range] | None:
    """Returns the tensor that `part` is a slice of along the last axis, and the indices that it takes."""
    node = Matcher(context.builder).node(part, "slice")
    if not (node and isinstance(node.op, ops.Slice) and set(node.op.steps) == {1} and part.rank - 1 in node.op.axes):
        return None
    x = node.inputs[0]
    position = node.op.axes.index(part.rank - 1)
    start, stop = ((bounds.integers() or ())[position] for bounds in node.inputs[1:])
    if not x.shape[-1] or start is None or stop is None:
        return None
    # A delegate's slices name every axis, also those that they leave whole.
    if context.shapes.shape(x)[:-1] != context.shapes.shape(part)[:-1]:
        return None
    return x, range(x.shape[-1])[start:stop]


def _halved(context: Context, first: Tensor, second: Tensor) -> Tensor | None:
    """Returns the tensor whose halves these are."""
    if not (cut := _cut(context, first)):
        return None
    x = cut[0]
    half = len(cut[1])
    fits = x.shape[-1] == 2 * half and cut[1] == range(half) and _cut(context, second) == (x, range(half, 2 * half))
    return x if fits else None


def _before_new_axis(context: Context, column: Tensor) -> Tensor | None:
    """Returns the tensor that becomes `column` when a last axis of size 1 is added."""
    for x in Matcher(context.builder).operands(column, "reshape")[:1]:
        if context.shapes.shape(column) == (*context.shapes.shape(x), 1):
            return x
    return None


def _picked_from(context: Context, part: Tensor, component: int) -> Tensor | None:
    """Returns the tensor `pairs` for which `part` is `pairs[..., component]`."""
    match = Matcher(context.builder)
    if gather := match.node(part, "gather"):
        pairs, index = gather.inputs
        is_of_pairs = isinstance(gather.op, ops.Gather) and gather.op.axis == part.rank and pairs.shape[-1] == 2
        return pairs if is_of_pairs and not index.rank and scalar_value(index) == component else None
    for column in match.operands(part, "reshape")[:1]:
        cut = _cut(context, column)
        is_column = cut and cut[0].shape[-1] == 2 and cut[1] == range(component, component + 1)
        if cut and is_column and context.shapes.shape(column) == (*context.shapes.shape(part), 1):
            return cut[0]
    return None
