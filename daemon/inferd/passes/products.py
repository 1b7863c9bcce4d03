"""Gives each product the form that drivers take: a layer has constant weights, and the rest are matrix products.

1. A product with a constant matrix becomes a fully connected layer, whose weights drivers pack once.
2. A bias that is computed becomes a sum after its layer.
3. A fully connected layer or a convolution whose weights are computed becomes a matrix product.
4. A matrix product of operands whose batch axes were merged for it is done on the operands as they were.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from inferd.graph import ElementType, GraphBuilder, Node, OperandError, Tensor, ops
from inferd.graph.builder import TO_THE_END
from inferd.passes.context import Context
from inferd.passes.matching import Matcher

#: Each position in a kernel becomes a slice, so a larger one would bloat the graph.
_MAX_TAPS = 256


def normalize_products(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if not (isinstance(node.op, ops.Matmul | ops.Weighted) and node.output.real_type.is_float):
        return None
    if isinstance(node.op, ops.Weighted):
        return _with_computed_operands(context.builder, node.op, node, operands)
    builder = context.builder
    x, matrix = operands
    if matrix.is_constant and matrix.value.size and matrix.rank <= x.rank + 1 and set(matrix.shape[:-2]) <= {1}:
        with suppress(OperandError):  # not all scales survive a reshape
            weights = builder.transpose(builder.reshape(matrix, matrix.fixed_shape[-2:]), (1, 0))
            x = builder.unsqueeze(x, [0]) if matrix.rank > x.rank else x
            return builder.add(ops.FullyConnected(), x, weights, encoding=node.output.encoding)
    return _unmerged(context, node, operands)


def _unmerged(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    builder = context.builder
    shape = context.shapes.shape
    sources = [source for x in operands for source in Matcher(builder).operands(x, "reshape")[:1]]
    if len(sources) != 2 or any(map(context.shapes.can_reject, operands)):
        return None
    if any(shape(source)[-2:] != shape(x)[-2:] for source, x in zip(sources, operands, strict=True)):
        return None
    if any(shape(left)[:-2] != shape(right)[:-2] for left, right in (sources, operands)):
        return None
    product = builder.add(node.op, *sources, encoding=node.output.encoding)
    return context.shapes.reshape(product, [*shape(operands[0])[:-1], shape(operands[1])[-1]])


def _with_computed_operands(
    builder: GraphBuilder, op: ops.Weighted, node: Node, operands: Sequence[Tensor]
) -> Tensor | None:
    x, weights, *bias = operands
    if all(operand.is_constant for operand in operands[1:]):
        return None
    dtype = ElementType.FLOAT32 if x.dtype.is_half else x.real_type
    if weights.is_constant:
        result = builder.add(replace(op, activation=ops.UNBOUNDED), builder.convert(x, dtype), weights)
    elif isinstance(op, ops.FullyConnected) and not op.quantize_input and x.rank > 1:
        matrix = builder.transpose(builder.convert(weights, dtype), (1, 0))
        result = builder.add(ops.Matmul(), builder.convert(x, dtype), matrix)
    elif isinstance(op, ops.Conv) and _can_unfold(op, x, weights):
        result = _unfolded(builder, op, builder.convert(x, dtype), builder.convert(weights, dtype))
    else:
        return None
    for term in bias:
        result = builder.binary(ops.BinaryFunction.ADD, result, builder.convert(term, dtype))
    if op.activation != ops.UNBOUNDED:
        result = builder.add(ops.Clamp(op.activation), result)
    return builder.convert(result, node.output.encoding)


def _can_unfold(op: ops.Conv, x: Tensor, weights: Tensor) -> bool:
    has_padding = op.window.fit is ops.Fit.FLOOR or None not in x.shape[1:3]
    return has_padding and not op.quantize_input and np.prod(weights.fixed_shape[1:3]).item() <= _MAX_TAPS


def _unfolded(builder: GraphBuilder, op: ops.Conv, x: Tensor, weights: Tensor) -> Tensor:
    """Adds im2col: for each group, a row of all the pixels under each window, times the kernels as columns."""
    channels, *kernel, group_channels = weights.fixed_shape
    window = op.window
    (top, bottom), (left, right) = window.resolve([size or 0 for size in x.shape[1:3]], kernel)
    padded = builder.add(ops.Pad(), x, builder.pack([0, top, left, 0, 0, bottom, right, 0]))
    taps = []
    for tap in np.ndindex(*kernel):
        starts = [tap[axis] * window.dilations[axis] for axis in (0, 1)]
        stops = [starts[axis] + 1 - window.extent(axis, kernel[axis]) or TO_THE_END for axis in (0, 1)]
        taps.append(builder.add(ops.Slice((1, 2), window.strides), padded, builder.pack(starts), builder.pack(stops)))
    sizes = builder.sizes(taps[0])[:3]
    if isinstance(rows := builder.product(sizes), Tensor):
        fits = builder.add(ops.Compare(ops.Comparison.GREATER), builder.pack(sizes[1:]), builder.pack([0]))
        rows = builder.add(ops.Check("the input is too small for the kernel"), rows, fits)
    patches = builder.add(ops.Concat(2), *(builder.reshape(tap, [rows, op.groups, group_channels]) for tap in taps))
    columns = builder.transpose(builder.reshape(weights, [op.groups, channels // op.groups, -1]), (0, 2, 1))
    product = builder.add(ops.Matmul(), builder.transpose(patches, (1, 0, 2)), columns)
    return builder.reshape(builder.transpose(product, (1, 0, 2)), [*sizes, channels])
