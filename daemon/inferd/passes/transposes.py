"""Moves transposes down through the operations that do not care about the order of axes, until they cancel.

Readers wrap each NCHW layer in a pair of transposes; this leaves one at each end of the network. A transpose passes a
node only if each other operand has been transposed in the same way, is constant, or is broadcast and so is smaller.
It passes a reshape only to meet another transpose, or to pass a stack: a concatenation of tensors that were each given
a new axis.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from msgspec.structs import replace

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.graph.shapes import inverse_permutation
from inferd.graph.sizes import SymInt
from inferd.passes.context import Context
from inferd.passes.matching import has_per_axis_scales

_Order = tuple[int, ...]


def sink_transposes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    if len(node.outputs) > 1 or any(map(has_per_axis_scales, node.tensors)):
        return None
    if isinstance(node.op, ops.Unary | ops.Clamp | ops.Binary | ops.Compare | ops.Where | ops.Concat):
        return _through_elementwise(context, node, operands)
    if not (order := _order_of(builder, operands[0])):
        return _across_reshape(context, node.op, operands[0]) if isinstance(node.op, ops.Transpose) else None
    x = _untransposed(context, operands[0], order)
    others = list(operands[1:])
    match op := node.op:
        case ops.Transpose(permutation):
            return builder.transpose(x, [order[axis] for axis in permutation])
        case ops.ShapeOf():
            return builder.add(ops.Gather(0), builder.add(op, x), builder.pack(order))
        case ops.Reshape() if _is_part_of_stack(context, node):
            return _through_reshape(context, node, x, order)
        case ops.Reinterpret():
            pass
        case ops.Convert() if node.output.dtype.size <= x.dtype.size:  # or it would move more bytes
            pass
        case ops.Softmax(axis) if order[axis] == x.rank - 1 and not others:
            op = replace(op, axis=order[axis])
        case ops.Slice(axes):
            op = replace(op, axes=tuple(order[axis] for axis in axes))
        case ops.Gather(axis=axis) if others[0].rank == 1:
            op = replace(op, axis=order[axis])
        case ops.Pad():
            places = [side * x.rank + axis for side in (0, 1) for axis in inverse_permutation(order)]
            others = [builder.add(ops.Gather(0), others[0], builder.pack(places))]
        case ops.Reduce(axes=axes):
            op = replace(op, axes=tuple(sorted(order[axis] for axis in axes)))
            order = order if op.keep_dims else _without(order, op.axes)
        case ops.ArgReduce(axis=axis):
            op = replace(op, axis=order[axis])
            order = order if op.keep_dims else _without(order, [op.axis])
        case _:
            return None
    return builder.transpose(builder.add(op, x, *others, encoding=node.output.encoding), order)


def _through_elementwise(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    rank = node.output.rank
    # Constants and operands that are broadcast are cheap to transpose, so they do not decide the order.
    full_axes = [0 if x.is_constant else sum(size != 1 for size in x.shape) for x in operands]
    min_axes = 1 if isinstance(node.op, ops.Concat) else max(full_axes)
    orders = {_order_of(builder, x) for x, count in zip(operands, full_axes, strict=True) if count >= min_axes}
    if len(orders) != 1 or not (order := orders.pop()) or len(order) != rank:
        return None
    op = replace(node.op, axis=order[node.op.axis]) if isinstance(node.op, ops.Concat) else node.op
    sources = [_untransposed(context, operand, order) for operand in operands]
    return builder.transpose(builder.add(op, *sources, encoding=node.output.encoding), order)


def _is_part_of_stack(context: Context, reshape: Node) -> bool:
    """Whether the reshape adds an axis, or else follows a concatenation of such reshapes."""

    def adds_an_axis(node: Node | None) -> bool:
        if not (node and isinstance(node.op, ops.Reshape) and node.output.is_fixed):
            return False
        old, new = ([size for size in x.shape if size != 1] for x in (node.inputs[0], node.output))
        return old == new and node.output.rank == node.inputs[0].rank + 1

    if reshape.output in context.concatenated:
        return adds_an_axis(reshape)
    before = context.graph.producers.get(reshape.inputs[0])
    is_concat = before and isinstance(before.op, ops.Concat)
    return bool(before and is_concat and all(adds_an_axis(context.graph.producers.get(x)) for x in before.inputs))


def _through_reshape(context: Context, node: Node, source: Tensor, order: _Order) -> Tensor | None:
    if not (source.is_fixed and node.output.is_fixed):
        return None
    shape = node.output.fixed_shape
    stored = _stored_order(source.fixed_shape, order, shape)
    if stored is None:
        return None
    reshaped = context.builder.reshape(source, [shape[axis] for axis in stored])
    return context.builder.transpose(reshaped, inverse_permutation(stored))


def _across_reshape(context: Context, op: ops.Transpose, x: Tensor) -> Tensor | None:
    """Makes one transpose of two, if the reshape between them merges only axes that one of them leaves together."""
    builder = context.builder
    shapes = context.shapes
    reshape = context.builder.producer(x)
    if not (reshape and isinstance(reshape.op, ops.Reshape)):
        return None
    first = builder.producer(reshape.inputs[0])
    if not (first and isinstance(first.op, ops.Transpose)) or shapes.can_reject(x):
        return None
    source = first.inputs[0]
    shape = shapes.shape(x)
    stored = _stored_order(shapes.shape(source), first.op.permutation, shape)
    wanted = [shape[axis] for axis in op.permutation]
    if stored is None:
        # The second transpose may pass the reshape upwards instead.
        last = _stored_order(wanted, inverse_permutation(op.permutation), shapes.shape(first.output))
        if last is None:
            return None
        return shapes.reshape(builder.transpose(source, [first.op.permutation[axis] for axis in last]), wanted)
    moved = [axis for axis in op.permutation if shape[axis] != 1]
    if moved == [axis for axis in stored if shape[axis] != 1]:
        return shapes.reshape(source, wanted)
    split = shapes.reshape(source, [shape[axis] for axis in stored])
    return builder.transpose(split, [stored.index(axis) for axis in op.permutation])


def _stored_order(source: Sequence[SymInt], order: _Order, shape: Sequence[SymInt]) -> list[int] | None:
    """Returns the axes of a reshape of a transpose, in the order that their elements have in the source."""
    full = [axis for axis, size in enumerate(source) if size != 1]
    old = [full.index(axis) for axis in order if axis in full]
    old_counts = list(accumulate((source[full[place]] for place in old), mul))
    # A run of old axes and a run of new ones have the same elements if the counts agree at both ends.
    runs: dict[int, list[int]] = {}
    start = 0
    new = []
    for axis, count in enumerate(accumulate(shape, mul)):
        new.append(axis)
        if count in old_counts[start:]:
            stop = old_counts.index(count, start) + 1
            if old[start:stop] != list(range(old[start], old[start] + stop - start)):
                return None
            runs[old[start]] = new
            start = stop
            new = []
    is_complete = start == len(old) and all(shape[axis] == 1 for axis in new)
    if not is_complete:
        return None
    return [axis for place in sorted(runs) for axis in runs[place]] + new


def _order_of(builder: GraphBuilder, x: Tensor) -> _Order | None:
    producer = builder.producer(x)
    return producer.op.permutation if producer and isinstance(producer.op, ops.Transpose) else None


def _without(order: _Order, dropped: Sequence[int]) -> _Order:
    return tuple(axis - sum(gone < axis for gone in dropped) for axis in order if axis not in dropped)


def _untransposed(context: Context, x: Tensor, order: _Order) -> Tensor:
    builder = context.builder
    if (producer := builder.producer(x)) and _order_of(builder, x) == order:
        return producer.inputs[0]
    if not x.rank:
        return x
    if x.rank < len(order):
        x = context.shapes.reshape(x, [1] * (len(order) - x.rank) + [*context.shapes.shape(x)])
    return builder.transpose(x, inverse_permutation(order))
