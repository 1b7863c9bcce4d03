"""Recognises layer norm over the last axes, where `r` is `1 / sqrt(mean((x - mean(x)) ** 2) + epsilon)`.

1. PyTorch's form: `(x - mean(x)) * r`, or a division by the root.
2. TensorFlow's: `x * f + (shift - mean(x) * f)`, with `f = r * scale`.
3. A constant factor, then a constant term, after a layer norm that has none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import scalar
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, scalar_value


class _Statistics(NamedTuple):
    """A match for the mean and the deviation of `x`, with the layer norm that uses them."""

    x: Tensor
    mean: Tensor
    op: ops.LayerNorm


def recognize_layer_norm(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if node.op.label not in ("add", "multiply", "divide") or not (node.output.dtype.is_float and is_plain(node)):
        return None
    builder = context.builder
    match = Matcher(context.builder)
    for side in (0, 1) if node.op.label != "divide" else (0,):
        first = operands[side]
        second = operands[1 - side]
        if second.is_constant:
            result = _with_constant(builder, context.sole_producer(node, operands, side), node.op.label, second)
        elif node.op.label == "add":
            result = _as_tensorflow(match, first, second)
        else:
            found = _statistics(match, second, is_inverse=node.op.label == "multiply")
            fits = found and match.operands(first, "subtract") == (found.x, found.mean)
            result = _layer_norm(builder, found) if found and fits else None
        if result:
            return result
    return None


def _layer_norm(builder: GraphBuilder, found: _Statistics, *constants: Tensor) -> Tensor:
    scale_and_shift = constants or [scalar(value, found.x.dtype) for value in (1, 0)]
    return builder.add(found.op, found.x, *scale_and_shift)


def _fits(constant: Tensor, x: Tensor) -> bool:
    """Returns whether `constant` is a constant that broadcasts to `x` without changing its shape."""
    pairs = zip(reversed(constant.shape), reversed(x.shape), strict=False)
    return constant.is_constant and constant.rank <= x.rank and all(own in (1, size) for own, size in pairs)


def _with_constant(builder: GraphBuilder, norm: Node | None, label: str, constant: Tensor) -> Tensor | None:
    if not (norm and isinstance(norm.op, ops.LayerNorm) and is_plain(norm) and _fits(constant, norm.output)):
        return None
    x, scale, shift = norm.inputs
    if scalar_value(shift) == 0 and label == "add":
        return builder.add(norm.op, x, scale, constant)
    if scalar_value(shift) == 0 and scalar_value(scale) == 1 and label == "multiply":
        return builder.add(norm.op, x, constant, shift)
    return None


def _as_tensorflow(match: Matcher, product: Tensor, difference: Tensor) -> Tensor | None:
    shift, subtracted = match.operands(difference, "subtract") or (difference, difference)
    for x, factor in match.commuted_operands(product, "multiply"):
        for inverse, scale in match.commuted_operands(factor, "multiply"):
            if not (_fits(scale, x) and _fits(shift, x)):
                continue
            found = _statistics(match, inverse, is_inverse=True)
            if found and found.x is x and (found.mean, factor) in match.commuted_operands(subtracted, "multiply"):
                return _layer_norm(match.builder, found, scale, shift)
    return None


def _statistics(match: Matcher, root: Tensor, is_inverse: bool) -> _Statistics | None:
    """Matches `root` as the standard deviation of some tensor, or with `is_inverse` as its inverse."""
    rank = root.rank  # a number may have added axes
    if is_inverse and (quotient := match.operands(root, "divide")) and scalar_value(quotient[0]) == 1:
        root = quotient[1]
        is_inverse = False
    for total in match.operands(root, "rsqrt" if is_inverse else "sqrt"):
        for variance, small in match.commuted_operands(total, "add"):
            epsilon = scalar_value(small)
            outer = match.node(variance, "reduce_mean")
            if epsilon is None or not outer:
                continue
            (centred,) = match.operands(outer.inputs[0], "square") or (variance,)
            x, mean = match.operands(centred, "subtract") or (centred, centred)
            inner = match.node(mean, "reduce_mean")
            op = outer.op
            if inner and inner.op == op and inner.inputs == (x,) and isinstance(op, ops.Reduce) and op.keep_dims:
                axis = x.rank - len(op.axes)
                if op.axes and min(op.axes) == axis and rank == x.rank:
                    return _Statistics(x, mean, ops.LayerNorm(axis, epsilon))
    return None
