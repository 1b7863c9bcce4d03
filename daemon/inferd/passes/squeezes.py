"""Keeps the rows of a 1-D network as images of height 1, from one convolution to the next.

Readers wrap each 1-D convolution and pool in a pair of reshapes, which stand between it and what it could fuse with.
The second one moves down through the operations that do not care, until it meets the next layer's first.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from inferd.graph import Node, Tensor, ops
from inferd.passes.context import Context
from inferd.passes.matching import has_per_axis_scales

_ELEMENTWISE = ops.Unary | ops.Clamp | ops.Convert | ops.Reinterpret | ops.Binary | ops.Where


def sink_squeezes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    """Runs a node on the 4-D images behind its squeezed operands. The memo maps each squeezed tensor to its image."""
    builder = context.builder
    images = context.memo
    if isinstance(node.op, ops.Reshape):
        return _reshaped(context, node, *operands)
    if not any(x in images for x in operands) or len(node.outputs) > 1 or node.output.rank != 3:
        return None
    if any(map(has_per_axis_scales, node.tensors)) or any(_is_product(context, x) for x in operands):
        return None
    op = node.op
    widened = len(operands)
    match op:
        case ops.Concat(axis) | ops.LayerNorm(axis) if axis:
            op = replace(op, axis=axis + 1)
        case ops.Slice(axes) if operands[0] in images:
            op = replace(op, axes=tuple(axis + (axis > 0) for axis in axes))
            widened = 1
        case ops.Pad() if operands[1].is_constant:
            batch, *rest = operands[1].value.reshape(2, 3).T.tolist()
            amounts = [pair[side] for side in (0, 1) for pair in (batch, (0, 0), *rest)]
            operands = [operands[0], builder.pack(amounts)]
            widened = 1
        case _ if not isinstance(op, _ELEMENTWISE):
            return None
    sources = [_image(context, x) for x in operands[:widened]]
    image = builder.add(op, *sources, *operands[widened:], encoding=node.output.encoding)
    batch_size, _, *sizes = context.shapes.shape(image)
    result = builder.add(ops.Reshape(), image, context.shapes.pack([batch_size, *sizes]))
    if not result.is_constant:
        images[result] = image
    return result


def _reshaped(context: Context, node: Node, x: Tensor, shape: Tensor) -> Tensor | None:
    builder = context.builder
    shapes = context.shapes
    layer = context.builder.producer(x)
    if image := context.memo.get(x):
        result = builder.add(node.op, image, shape)
        return image if shapes.has_shape(image, shapes.shape(result)) and not shapes.can_reject(result) else result
    if not (layer and isinstance(layer.op, ops.Convolution | ops.Pool) and x.shape[1] == 1 and node.output.rank == 3):
        return None
    (result,) = builder.carry_over(node, [x, shape])
    batch_size, _, *sizes = shapes.shape(x)
    if shapes.shape(result) == (batch_size, *sizes) and not (result.is_constant or shapes.can_reject(result)):
        context.memo[result] = x
    return result


def _is_product(context: Context, x: Tensor) -> bool:
    """Returns whether a fully connected layer makes `x`.

    A reshape would keep a driver from fusing it with its reader.
    """
    node = context.builder.producer(x)
    return node is not None and isinstance(node.op, ops.FullyConnected)


def _image(context: Context, x: Tensor) -> Tensor:
    if x in context.memo or x.rank < 3:  # fewer axes broadcast as they did
        return context.memo.get(x, x)
    batch_size, *sizes = context.shapes.shape(x)
    return context.shapes.reshape(x, [batch_size, 1, *sizes])
