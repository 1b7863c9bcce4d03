"""Moves transposes down through the operations that do not care about the order of axes, until they cancel.

Readers wrap each NCHW layer in a pair of transposes; this leaves one at each end of the network. A transpose passes a
node only if every operand that is not constant has been transposed in the same way.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from inferd.graph import GraphBuilder, Node, Tensor, ops
from inferd.graph.shapes import inverse_permutation
from inferd.passes.context import Context


def sink_transposes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    producers = [builder.producer(operand) for operand in operands if not operand.is_constant]
    transposes = {producer and producer.op for producer in producers}
    if len(transposes) != 1 or not isinstance(transpose := transposes.pop(), ops.Transpose):
        return None
    order = transpose.permutation
    if isinstance(node.op, ops.Transpose):
        return builder.transpose(_untransposed(builder, operands[0], order), [order[i] for i in node.op.permutation])
    op = _before_transpose(node, order)
    if op is None or any(tensor.rank > len(order) or _has_many_scales(tensor) for tensor in (*operands, node.output)):
        return None
    sources = [_untransposed(builder, operand, order) for operand in operands]
    return builder.transpose(builder.add(op, *sources, encoding=node.output.encoding), order)


def _has_many_scales(tensor: Tensor) -> bool:
    return tensor.quantization is not None and not tensor.quantization.is_per_tensor


def _before_transpose(node: Node, order: Sequence[int]) -> ops.Operation | None:
    """The operation that does the same to operands that are not transposed yet."""
    match op := node.op:
        case ops.Unary() | ops.Clamp() | ops.Binary() | ops.Compare() | ops.Where() | ops.Reinterpret():
            return op
        case ops.Convert() if node.output.dtype.size <= node.inputs[0].dtype.size:  # or it would move more bytes
            return op
        case ops.Concat(axis):
            return replace(op, axis=order[axis])
        case ops.Reduce(axes=axes, keep_dims=True):
            return replace(op, axes=tuple(sorted(order[axis] for axis in axes)))
    return None


def _untransposed(builder: GraphBuilder, operand: Tensor, order: Sequence[int]) -> Tensor:
    if producer := builder.producer(operand):
        return producer.inputs[0]
    padded = operand.value.reshape((1,) * (len(order) - operand.rank) + operand.fixed_shape)
    return builder.transpose(Tensor.constant(padded, operand.quantization), inverse_permutation(order))
