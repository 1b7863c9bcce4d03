"""Folds the arithmetic on free sizes: each is computed once, from the sizes of the graph's inputs.

Exporters ask again and again for the shape of whatever is at hand. That keeps tensors alive for their shape alone, and
stops their fusion.

1. A list of sizes is made anew from its expressions. A test of sizes that has one answer becomes that answer.
2. A reshape states each size that it would infer, where that takes no division or the layer after it allows only one.
3. A free dimension that can have only one size gets it.
4. A check that always holds is dropped. Sizes are still read from a node that may reject a request and would else go.
"""

from collections.abc import Sequence

from inferd.graph import Node, Tensor, ops
from inferd.graph.sizes import SymInt
from inferd.graph.symbolic_values import is_tracked
from inferd.passes.context import Context
from inferd.passes.duplicates import add_unless_duplicate
from inferd.passes.lazy_shapes import static_shape
from inferd.passes.matching import has_per_axis_scales


def fold_free_sizes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if len(node.outputs) > 1 or all(x.is_fixed and not _holds_sizes(context, x) for x in operands):
        return None
    builder = context.builder
    shapes = context.shapes
    if isinstance(node.op, ops.Check):
        holds = shapes.values(operands[1])
        if holds is not None and all(each == 1 for each in holds.flat):
            return operands[0]
    elif is_tracked(node.output):
        result = add_unless_duplicate(context, node, operands)
        if _holds_sizes(context, result) and not (result.dtype.is_float or shapes.is_checked(result)):
            return _recomputed(context, result) if node.output in context.read_outside else result
    operands = [_recomputed(context, x) for x in operands]
    result = add_unless_duplicate(
        context, node, operands
    )  # so that equal results have equal sizes, also if those depend on data
    if node.output in context.read_for_shape:
        context.read_for_shape.add(result)
    shape = shapes.shape(result)
    if isinstance(node.op, ops.Reshape) and (listed := _without_inference(context, node, operands, result)):
        result = builder.add(node.op, operands[0], shapes.pack(listed))
        shape = shapes.shape(result)
    if result.shape != static_shape(shape) and not has_per_axis_scales(result):
        result = builder.add(ops.Reshape(), result, shapes.pack(shape))
    return result


def _holds_sizes(context: Context, x: Tensor) -> bool:
    return not x.is_constant and context.shapes.values(x) is not None


def _recomputed(context: Context, x: Tensor) -> Tensor:
    """Returns a tensor equal to `x`. If it holds sizes, it is computed from their expressions, in few nodes."""
    shapes = context.shapes
    if x.is_constant or x.dtype.is_float:
        return x
    values = shapes.values(x)
    if values is None or shapes.is_checked(x):
        return x
    listed = list(values.flat)
    if None not in static_shape(listed):
        return Tensor.constant(values.astype(x.dtype.numpy))
    if x not in context.memo:
        made = context.builder.reshape(shapes.pack(listed), x.fixed_shape) if x.rank else shapes.tensor(listed[0])
        context.memo[x] = context.builder.convert(made, x.dtype)
    return context.memo[x]


def _without_inference(context: Context, node: Node, operands: Sequence[Tensor], result: Tensor) -> list[SymInt] | None:
    """Returns explicit sizes for a reshape that has a -1.

    With them it also takes an empty input, which it could not.
    """
    shapes = context.shapes
    x, shape = operands
    if result.is_fixed or shapes.values(shape) is None or shapes.is_checked(shape):
        return None
    listed = shapes.sizes_in(shape)
    if listed.count(-1) != 1 or any(size != -1 and shapes.is_negative(size) != 0 for size in listed):
        return None
    if shapes.count(result) == shapes.count(x):
        return list(shapes.shape(result))
    width = context.row_widths.get(node.output)
    return [*listed[:-1], width] if width and listed[-1] == -1 else None
