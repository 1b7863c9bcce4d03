"""The ways to compute a layer, and which of them a layer allows."""

import enum
import math

from inferd.graph import ops
from inferd_xnnpack.kernels.fusion import FusedLayer
from inferd_xnnpack.lowering.weights import LARGEST_STEP, Arithmetic
from inferd_xnnpack.runtime.native import native

#: So many products of two steps fit an int32.
_DEEPEST_SUM = 2**31 // LARGEST_STEP**2
#: Float32 holds every whole number up to this.
_EXACT_IN_FLOATS = 2**24
#: With fewer rows a product is paced by reading its weights, which no method makes smaller.
_FEWEST_ROWS = 4
#: With fewer channels Winograd's transforms cost more than they save.
_FEWEST_CHANNELS = 4


class Method(enum.StrEnum):
    #: XNNPACK's own operator.
    DIRECT = "direct"
    #: Patches as rows of our float matrix product.
    IM2COL = "im2col"
    #: The same with 16-bit integers.
    IM2COL_INT16 = "im2col-int16"
    #: The same with bytes, where the processor has a dot product of those.
    IM2COL_INT8 = "im2col-int8"
    WINOGRAD_2 = "winograd-2x2"
    WINOGRAD_4 = "winograd-4x4"
    #: For a kernel that is one line of any length and dilation.
    WINOGRAD_LINE = "winograd-1x4"
    #: For a quantised layer, in integers and therefore exact.
    WINOGRAD_2_INT16 = "winograd-2x2-int16"
    #: Our own depthwise convolution.
    DEPTHWISE = "depthwise"

    @property
    def element_bytes(self) -> int:
        """Of what is multiplied."""
        return {Method.IM2COL_INT8: 1, Method.IM2COL_INT16: 2, Method.WINOGRAD_2_INT16: 2}.get(self, 4)

    @property
    def tile(self) -> int:
        """The outputs each way that Winograd's method makes at once, or 0."""
        tiles = {Method.WINOGRAD_2: 2, Method.WINOGRAD_2_INT16: 2, Method.WINOGRAD_4: 4, Method.WINOGRAD_LINE: 4}
        return tiles.get(self, 0)


def possible_methods(layer: FusedLayer) -> list[Method]:
    """Other than the direct one. They do not depend on the input's size.

    For a quantised layer, they are those whose sums are exact for every input.
    """
    op = layer.op
    shape = layer.weights.fixed_shape
    depth = math.prod(shape[1:])
    can_use_floats = not layer.is_quantized or depth * LARGEST_STEP * _largest_weight(layer) <= _EXACT_IN_FLOATS
    if isinstance(op, ops.Conv) and op.groups > 1:
        return [Method.DEPTHWISE] if layer.is_depthwise and can_use_floats else []
    methods = [Method.IM2COL] if can_use_floats else []
    grid = layer.weights.quantization
    has_small_weights = grid and layer.weights.dtype.size == 1 and grid.axis in (None, 0) and not grid.block_size
    if layer.has_whole_input and has_small_weights and depth <= _DEEPEST_SUM:
        methods.append(Method.IM2COL_INT16)
        if native().multiplies_bytes() and (layer.is_quantized or (layer.has_narrow_input and op.row_rank(shape) == 1)):
            methods.append(Method.IM2COL_INT8)
    if isinstance(op, ops.Conv) and shape[1:3] == (3, 3) and op.window.strides == op.window.dilations == (1, 1):
        # In integers, the sums are four times too large until the last step.
        if layer.is_quantized and 4 * depth <= _DEEPEST_SUM:
            methods.append(Method.WINOGRAD_2_INT16)
        # Sums of whole floats must come out whole, and these would not.
        if not grid:
            methods += [Method.WINOGRAD_2, Method.WINOGRAD_4]
    if isinstance(op, ops.Conv) and shape[1] == 1 and shape[2] >= 3 and not grid and not layer.is_quantized:
        methods += [Method.WINOGRAD_LINE] * (op.window.strides == (1, 1) and op.window.padding[0] == (0, 0))
    return methods


def _largest_weight(layer: FusedLayer) -> int:
    """A bound on a quantised layer's weights, in steps from their zero point. Signed ones lie around it."""
    return LARGEST_STEP if layer.arithmetic is Arithmetic.UNSIGNED else (LARGEST_STEP + 1) // 2


def enlarges_weights(layer: FusedLayer, method: Method) -> bool:
    return method not in (Method.DIRECT, Method.IM2COL_INT8) and bool(method.tile or layer.weights.quantization)


def is_promising(layer: FusedLayer, method: Method) -> bool:
    """Whether it is worth measuring. A free size counts as large."""
    shape = layer.weights.fixed_shape
    if layer.output.is_fixed and math.prod(layer.output.fixed_shape[:-1]) < _FEWEST_ROWS:
        return False
    return not method.tile or min(shape[0], shape[-1]) >= _FEWEST_CHANNELS


def fixed_method(layer: FusedLayer) -> Method | None:
    """The one that needs no measuring. Our product of floats fetches its weights ahead, which XNNPACK's does not."""
    is_of_floats = not (layer.is_quantized or layer.weights.quantization)
    return Method.IM2COL if is_of_floats and isinstance(layer.op, ops.FullyConnected) else None
