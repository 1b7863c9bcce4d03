"""Running totals, and the scale of a bias that is added to a layer's accumulator."""

import numpy as np

from inferd.formats.composites.arranging import pad_axis, reverse
from inferd.graph import Encoding, GraphBuilder, Quantization, Tensor, ops
from inferd.graph.ops import Reduction
from inferd.graph.shapes import require


def cumulative(
    builder: GraphBuilder, function: Reduction, x: Tensor, axis: int, is_exclusive: bool, is_reversed: bool
) -> Tensor:
    """Adds a running sum or product. An exclusive one leaves each element out of its own total."""
    flipped = [axis] if is_reversed else []
    terms = reverse(builder, x, flipped)
    if is_exclusive:
        terms = builder.slice(pad_axis(builder, terms, axis, 1, 0, int(function is Reduction.PRODUCT)), axis, 0, -1)
    return reverse(builder, builder.add(ops.Cumulative(function, axis), terms), flipped)


def with_accumulator_scale(builder: GraphBuilder, bias: Tensor, x: Encoding, weights: Tensor) -> Tensor:
    """Gives an integer bias the accumulator's scale. Runtimes add it as it is, whatever scale the file gives it."""
    if not (bias.dtype.is_integer and x.quantization and weights.quantization):
        return bias
    require(x.quantization.is_per_tensor, "the input has more than one scale")
    with np.errstate(all="ignore"):
        scale = x.quantization.scale * weights.quantization.scale
    return builder.reinterpret(bias, Encoding(bias.dtype, Quantization.of(scale, axis=0 if scale.ndim else None)))
