"""Computes on 16-bit activations in float32, which holds them exactly, since drivers have no kernels for them.

Every result is still rounded to its scale and saturated, by float arithmetic, so the integers exist only at the ends.
"""

from collections.abc import Sequence

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops
from inferd.graph.ops import BinaryFunction
from inferd.passes.context import Context


def _is_16_bit(tensor: Tensor) -> bool:
    quantization = tensor.quantization
    return bool(quantization and quantization.is_per_tensor and tensor.dtype in (ElementType.INT16, ElementType.UINT16))


def emulate_int16_quantization(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not any(map(_is_16_bit, node.tensors)) or len(node.outputs) > 1 or isinstance(node.op, ops.Reinterpret):
        return None
    if isinstance(node.op, ops.Indexed) and operands[0].is_constant:  # the table would double in size
        return None
    builder = context.builder
    output = node.output
    reals = [_real(context, x) if _is_16_bit(x) else x for x in operands]
    if isinstance(node.op, ops.Convert):
        return builder.convert(reals[0], output.encoding)
    result = builder.add(node.op, *reals, encoding=None if _is_16_bit(output) else output.encoding)
    return builder.convert(result, output.encoding)


def _real(context: Context, x: Tensor) -> Tensor:
    builder = context.builder
    source = context.builder.producer(x)
    assert x.quantization
    if x.is_constant:
        return Tensor.constant(x.real_value())
    is_subnormal = (
        x.quantization.scale < np.finfo(np.float32).tiny
    )  # drivers may take such a scale as 0, and divide by it
    if is_subnormal or not (
        source and isinstance(source.op, ops.Convert) and source.inputs[0].dtype is ElementType.FLOAT32
    ):
        return builder.convert(x, ElementType.FLOAT32)
    scale = Tensor.constant(x.quantization.scale)
    low, high = (np.array(x.dtype.limits, float) - x.quantization.zero_point).tolist()
    scaled = builder.add(ops.Binary(BinaryFunction.DIVIDE, activation=(low, high)), source.inputs[0], scale)
    whole = context.without_negative_zero(builder.unary(ops.UnaryFunction.ROUND, scaled))
    return builder.binary(BinaryFunction.MULTIPLY, whole, scale)
