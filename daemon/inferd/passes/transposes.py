"""Moves transposes down through the operations that do not care about the order of axes, until they cancel.

Readers wrap each NCHW layer in a pair of transposes; this leaves one at each end of the network. A transpose passes a
node only if each other operand has been transposed in the same way, is constant, or is broadcast and so is smaller.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.graph.shapes import inverse_permutation
from inferd.passes.context import Context

_Order = tuple[int, ...]


def sink_transposes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    if len(node.outputs) > 1 or any(map(_has_many_scales, node.tensors)):
        return None
    if isinstance(node.op, ops.Unary | ops.Clamp | ops.Binary | ops.Compare | ops.Where | ops.Concat):
        return _through_elementwise(builder, node, operands)
    if not (order := _order_of(builder, operands[0])):
        return None
    x, *others = _untransposed(builder, operands[0], order), *operands[1:]
    match op := node.op:
        case ops.Transpose(permutation):
            return builder.transpose(x, [order[axis] for axis in permutation])
        case ops.ShapeOf():
            return builder.add(ops.Gather(0), builder.add(op, x), builder.pack(order))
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


def _through_elementwise(builder: GraphBuilder, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    rank = node.output.rank
    full_axes = [sum(size != 1 for size in x.shape) * (not x.is_constant) for x in operands]
    most = 1 if isinstance(node.op, ops.Concat) else max(full_axes)
    orders = {_order_of(builder, x) for x, count in zip(operands, full_axes, strict=True) if count >= most}
    if len(orders) != 1 or not (order := orders.pop()) or len(order) != rank:
        return None
    op = replace(node.op, axis=order[node.op.axis]) if isinstance(node.op, ops.Concat) else node.op
    sources = [_untransposed(builder, operand, order) for operand in operands]
    return builder.transpose(builder.add(op, *sources, encoding=node.output.encoding), order)


def _has_many_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.quantization.is_per_tensor


def _order_of(builder: GraphBuilder, x: Tensor) -> _Order | None:
    producer = builder.producer(x)
    return producer.op.permutation if producer and isinstance(producer.op, ops.Transpose) else None


def _without(order: _Order, dropped: Sequence[int]) -> _Order:
    return tuple(axis - sum(gone < axis for gone in dropped) for axis in order if axis not in dropped)


def _untransposed(builder: GraphBuilder, x: Tensor, order: _Order) -> Tensor:
    if (producer := builder.producer(x)) and _order_of(builder, x) == order:
        return producer.inputs[0]
    if not x.rank:
        return x
    return builder.transpose(builder.unsqueeze(x, range(len(order) - x.rank)), inverse_permutation(order))
