"""Short lists of integers, such as shapes and axes, of which any part may be known only at run time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from inferd.formats.composites.arranging import elements, iota
from inferd.formats.composites.control import branch
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.indexing import top_k
from inferd.formats.onnx.node import OnnxNode
from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import Dim, positive_axis, require
from inferd.graph.tensor import MAX_TRACKED_ELEMENTS


def of_fixed_length(operand: Tensor, role: str) -> Tensor:
    """Checks an operand whose length decides a rank, and returns it."""
    require(operand.real_type.is_integer, f"the {role} must be integers, not {operand}")
    if not operand.is_fixed:
        raise UnsupportedError(f"{role} of a length that is known only at run time")
    return operand


def integer_list(
    node: OnnxNode, name: str, position: int, since: int = 0, default: Sequence[int] | None = None
) -> list[Size]:
    """Reads a list that was an attribute before opset `since`, and is an input from then on."""
    operand = node.optional(position) if node.opset >= since else None
    if not operand or operand.is_constant:
        return [*node.attribute_or_input(name, position, since, default)]
    return elements(node.builder, of_fixed_length(operand, name))


def all_known(sizes: Sequence[Size]) -> list[int] | None:
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(sizes) else None


def positive_axes(axes: Sequence[int], rank: int) -> list[int]:
    positive = [positive_axis(axis, rank) for axis in axes]
    require(len(set(positive)) == len(positive), f"the axes {list(axes)} are not distinct")
    return positive


def axis_matches(builder: GraphBuilder, axes: Sequence[Size], rank: int) -> Expr:
    """Returns an int64 matrix of [len(axes), rank], which is 1 where an entry names that axis, and otherwise 0."""
    named = Expr(builder, builder.pack(axes)).unsqueeze(1)
    named = named.checked((named >= -rank) & (named < rank), f"an axis is out of range for rank {rank}")
    matches = (named % max(rank, 1)).equal(iota(builder, rank)).to(ElementType.INT64)
    return matches.checked(matches.reduce(ops.Reduction.SUM, [0]) <= 1, "the axes are not distinct")


def by_axis(
    builder: GraphBuilder, axes: Sequence[Size], values: Sequence[Size], defaults: Sequence[Size]
) -> list[Size]:
    """Returns, for each axis, its value if it is among `axes`, and otherwise its default."""
    require(len(values) == len(axes), f"it needs one value for each of {len(axes)} axes, and has {len(values)}")
    if (known := all_known(axes)) is not None:
        given = dict(zip(positive_axes(known, len(defaults)), values, strict=True))
        return [given.get(axis, default) for axis, default in enumerate(defaults)]
    matches = axis_matches(builder, axes, len(defaults))
    picked = (matches * Expr(builder, builder.pack(values)).unsqueeze(1)).reduce(ops.Reduction.SUM, [0])
    return elements(builder, picked.where(matches.reduce(ops.Reduction.SUM, [0]) > 0, builder.pack(defaults)).tensor)


def other_axes(builder: GraphBuilder, axes: Sequence[Size], rank: int) -> Tensor:
    """Returns the axes that are not among `axes`, in order."""
    require(len(axes) <= rank, f"{len(axes)} axes are too many for rank {rank}")
    uses = axis_matches(builder, axes, rank).reduce(ops.Reduction.SUM, [0])
    return top_k(builder, uses.tensor, 0, rank - len(axes), largest=False)[1]


def select(
    builder: GraphBuilder, index: Size, count: int, arm: Callable[[GraphBuilder, int], Tensor], role: str
) -> Tensor:
    """Returns the result of `arm` for one of `count` positions. A negative index counts from the end."""
    at = Expr(builder, index)
    at = at.checked((at >= -count) & (at < count), f"the {role} is out of range for {count}")
    require(count, f"there is no such {role}")
    position = (at % count).tensor

    def between(first: int, last: int, builder: GraphBuilder) -> Sequence[Tensor]:
        if first == last:
            return [arm(builder, first)]
        middle = (first + last) // 2
        is_low = (Expr(builder, position) <= middle).tensor
        return branch(builder, is_low, partial(between, first, middle), partial(between, middle + 1, last))

    # A single position has two arms too, so that the check is not dead.
    only = partial(between, 0, 0)
    (result,) = branch(builder, position, only, only) if count == 1 else between(0, count - 1, builder)
    return result


def rearranged(builder: GraphBuilder, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `move(x)`, which only picks elements. Those that are known stay so, also in a table of sizes."""
    if x.known and x.rank > 1:
        places = move(Tensor.constant(np.arange(len(x.known)).reshape(x.fixed_shape)))
        if places.is_constant:
            return builder.add(ops.Gather(0), builder.reshape(x, [-1]), places)
    return move(x)


def elementwise(builder: GraphBuilder, op: ops.Operation, *operands: Tensor) -> Tensor:
    """Adds the node. Where its operands are shapes of which a part is known, that part of its result is too."""
    result = builder.add(op, *operands)
    if result.is_constant or result.dtype is not ElementType.INT64:
        return result
    known = _known(builder, result)
    if not known or all(value is None for value in known):
        return result
    sizes = [Expr(builder, result).take(0, at).size if value is None else value for at, value in enumerate(known)]
    return builder.pack(sizes)


def _known(builder: GraphBuilder, x: Tensor, depth: int = 2) -> Sequence[Dim] | None:
    """Returns the elements of a short list or a scalar, also of bools, as far as the last few nodes tell."""
    if x.rank > 1 or x.real_type.is_float or not x.is_fixed or sum(x.fixed_shape) > MAX_TRACKED_ELEMENTS:
        return None
    if x.is_constant or x.known:
        return x.known or x.value.ravel().tolist()
    length = x.fixed_shape[0] if x.rank else 1
    node = builder.producer(x)
    if not (x.rank and depth and node and isinstance(node.op, ops.Binary | ops.Compare | ops.Where)):
        return [None] * length
    columns = [_known(builder, operand, depth - 1) or [None] for operand in node.inputs]
    results: list[Dim] = []
    for at in range(length):
        row = [column[at % len(column)] for column in columns]
        if isinstance(node.op, ops.Where):
            condition, if_true, if_false = row
            chosen = if_true if condition else if_false
            results.append(None if condition is None else chosen)
        elif None in row:
            results.append(None)
        else:
            scalars = (Tensor.constant(np.array(v, y.dtype.numpy)) for v, y in zip(row, node.inputs, strict=True))
            results.append(builder.add(node.op, *scalars).value.item())
    return results
