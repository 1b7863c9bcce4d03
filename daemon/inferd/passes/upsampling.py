"""Makes a transposed convolution along one axis a plain one, as vocoders use it to upsample.

If the kernel is a whole number of strides, each of the `stride` outputs between two inputs is a short convolution of
its own. Those are computed together as more channels, which a reshape then spreads out along the axis.
"""

from collections.abc import Sequence

import numpy as np

from inferd.graph import ElementType, Node, Tensor, ops, sizes
from inferd.graph.builder import TO_THE_END
from inferd.passes.context import Context


def convolve_phases(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    op = node.op
    if not (isinstance(op, ops.ConvTranspose) and _has_phases(op, node, operands)):
        return None
    builder = context.builder
    x, weights, *bias = operands
    channels, _, width, inputs = weights.fixed_shape
    stride = op.window.strides[1]
    before, after = op.window.padding[1]
    taps = width // stride
    phases = weights.value.reshape(channels, taps, stride, inputs)[:, ::-1].transpose(2, 0, 1, 3)
    constants = [phases.reshape(stride * channels, 1, taps, inputs), *(np.tile(each.value, stride) for each in bias)]

    images, _, length, _ = context.shapes.shape(x)
    spread = (length + taps - 1) * stride
    cropped = after - op.output_padding[1]
    has_output = sizes.at_least(sizes.minimum(length, spread - before - cropped), 1)
    if has_output != 1:
        holds = builder.convert(context.shapes.tensor(has_output), ElementType.BOOL)
        x = builder.add(ops.Check("the input is too short to leave an output"), x, holds)
    window = ops.Window(padding=((0, 0), (taps - 1, taps - 1)))
    together = builder.add(ops.Conv(window, activation=op.activation), x, *map(Tensor.constant, constants))
    whole = context.shapes.reshape(together, [images, 1, spread, channels])
    return builder.slice(whole, 2, before, -cropped or TO_THE_END)


def _has_phases(op: ops.ConvTranspose, node: Node, operands: Sequence[Tensor]) -> bool:
    x, weights = operands[:2]
    are_floats = all(each.dtype is ElementType.FLOAT32 for each in (*operands, node.output))
    has_constant_weights = all(each.is_constant for each in operands[1:])
    is_plain = are_floats and has_constant_weights and op.groups == 1 and not op.quantize_input
    is_flat = x.shape[1] == weights.shape[1] == 1 and op.window.padding[0] == (0, 0) and not op.output_padding[0]
    is_even = op.window.dilations[1] == 1 and weights.fixed_shape[2] % op.window.strides[1] == 0
    return is_plain and is_flat and is_even and op.output_padding[1] <= op.window.padding[1][1]
