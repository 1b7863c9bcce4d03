"""The first half of turning QDQ patterns into quantised operations: operations read the integers themselves.

1. Elements are moved before they are dequantised, so an embedding table, say, stays small.
2. Arithmetic takes 8-bit operands as they are, and a layer takes its weights in any quantisation.
"""

from collections.abc import Sequence

from inferd.graph import ElementType, Encoding, GraphBuilder, Node, OperandError, Tensor, ops
from inferd.passes.context import Context

_FLOAT = Encoding(ElementType.FLOAT32)
#: Drivers may have integer kernels for these operations.
ARITHMETIC = (ops.Weighted, ops.Matmul, ops.Unary, ops.Clamp, ops.Binary, ops.Pool, ops.Resize, ops.Softmax, ops.Reduce)


def is_8_bit(tensor: Tensor) -> bool:
    """Returns whether the tensor is quantised to 8 bits per tensor, as activations are."""
    quantization = tensor.quantization
    return bool(quantization and quantization.is_per_tensor and tensor.dtype in (ElementType.INT8, ElementType.UINT8))


def absorb_dequantization(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    op = node.op
    sources = [_source(builder, operand) for operand in operands]
    if sources == operands:
        return None
    if op.moves_data:
        moved = _moved(builder, op, sources, operands)
        return moved and builder.convert(moved, _FLOAT)
    if isinstance(op, ops.ShapeOf):
        return builder.add(op, *sources)
    if not isinstance(op, ARITHMETIC):
        return None
    taken = [source if is_8_bit(source) else operand for source, operand in zip(sources, operands, strict=True)]
    if isinstance(op, ops.Weighted) and op.quantize_input:
        taken[0] = operands[0]
    if isinstance(op, ops.Weighted) or (isinstance(op, ops.Matmul) and sources[1].rank == 2):
        taken[1:] = [source if source.is_constant else x for source, x in zip(sources[1:], taken[1:], strict=True)]
    return builder.add(op, *taken, encoding=node.output.encoding)


def _source(builder: GraphBuilder, operand: Tensor) -> Tensor:
    """Returns the quantised tensor that the operand was dequantised from, or else the operand itself."""
    node = builder.producer(operand)
    is_dequantized = node and isinstance(node.op, ops.Convert) and operand.encoding == _FLOAT
    return node.inputs[0] if node and is_dequantized and node.inputs[0].quantization else operand


def _moved(
    builder: GraphBuilder, op: ops.Operation, sources: Sequence[Tensor], operands: Sequence[Tensor]
) -> Tensor | None:
    x = sources[0]
    if not x.quantization or isinstance(op, ops.ScatterNd) or (isinstance(op, ops.Pad) and op.value):
        return None
    if isinstance(op, ops.Concat):
        has_one_encoding = x.quantization.is_per_tensor and all(part.encoding == x.encoding for part in sources)
        return builder.add(op, *sources) if has_one_encoding else None
    if x.quantization.is_per_tensor:
        return builder.add(op, x, *operands[1:]) if x.is_constant or is_8_bit(x) else None
    if x.is_constant and isinstance(op, ops.Transpose):
        return builder.transpose(x, op.permutation)
    if x.is_constant and isinstance(op, ops.Reshape) and operands[1].is_constant:
        try:
            return builder.reshape(x, operands[1].value.tolist())
        except OperandError:  # it splits the axis that has the scales
            return None
    return None
