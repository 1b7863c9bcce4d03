"""Recognises RMS norm over the last axis, where `r` is `sqrt(mean(x * x) + epsilon)`.

1. `x / r`, and `x` times the inverse of `r`, as `rsqrt` or as a quotient.
2. A constant factor after an RMS norm that has none.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.graph.builder import scalar
from inferd.passes.context import Context
from inferd.passes.matching import Matcher, is_plain, scalar_value


def recognize_rms_norm(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if node.op.label not in ("multiply", "divide") or not (node.output.dtype.is_float and is_plain(node)):
        return None
    builder = context.builder
    is_product = node.op.label == "multiply"
    for side in (0, 1) if is_product else (0,):
        x = operands[side]
        other = operands[1 - side]
        if (epsilon := _epsilon(Matcher(builder), x, other, is_inverse=is_product)) is not None:
            return builder.add(ops.RmsNorm(epsilon), x, scalar(1, x.dtype))
        norm = context.sole_producer(node, operands, side)
        if is_product and norm and _has_no_scale(norm) and _is_scale_of(other, x):
            return builder.add(norm.op, norm.inputs[0], other)
    return None


def _has_no_scale(norm: Node) -> bool:
    return isinstance(norm.op, ops.RmsNorm) and is_plain(norm) and scalar_value(norm.inputs[1]) == 1


def _is_scale_of(scale: Tensor, x: Tensor) -> bool:
    """Returns whether `scale` is a constant with one value, or one for each element of the last axis of `x`."""
    is_row = scale.is_constant and scale.rank <= x.rank and set(scale.shape[:-1]) <= {1}
    return is_row and scale.shape[-1:] in ((), (1,), x.shape[-1:])


def _epsilon(match: Matcher, x: Tensor, root: Tensor, is_inverse: bool) -> float | None:
    """Returns the epsilon if `root` is the root mean square of `x`, or with `is_inverse` its inverse.

    Otherwise returns None.
    """
    if root.rank != x.rank:  # a number may have added axes
        return None
    if is_inverse and (quotient := match.operands(root, "divide")) and scalar_value(quotient[0]) == 1:
        root = quotient[1]
        is_inverse = False
    over_rows = ops.Reduce(ops.Reduction.MEAN, (x.rank - 1,), keep_dims=True)
    for total in match.operands(root, "rsqrt" if is_inverse else "sqrt"):
        for mean_square, small in match.commuted_operands(total, "add"):
            mean = match.node(mean_square, "reduce_mean")
            if mean and mean.op == over_rows and match.operands(mean.inputs[0], "square") == (x,):
                return scalar_value(small)
    return None
