"""The algorithms that can compute a layer, and which of them a layer allows."""

import enum
import math

from inferd.graph import ElementType, ops
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.lowering.weights import MAX_CENTERED, Arithmetic
from inferd_xnnpack.runtime.native import native

#: The sum of so many products of two 8-bit values, each less its zero point, fits an int32.
_MAX_INT32_DEPTH = 2**31 // MAX_CENTERED**2
#: Float32 holds every whole number up to this.
_MAX_EXACT_FLOAT = 2**24
#: With fewer rows a product is paced by reading its weights, so larger ones cannot pay.
_MIN_ROWS = 4
#: With fewer channels Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 4


class Algorithm(enum.StrEnum):
    """A way to compute a convolution or a fully connected layer. Reports show the values."""

    #: XNNPACK's own operator computes the layer.
    DIRECT = "direct"
    #: The input's patches are the rows of our GEMM of reals.
    GEMM = "gemm"
    #: That GEMM multiplies 16-bit integers.
    GEMM_INT16 = "gemm-int16"
    #: That GEMM multiplies bytes, where the processor has a dot product of those.
    GEMM_INT8 = "gemm-int8"
    WINOGRAD_2 = "winograd-2x2"
    WINOGRAD_4 = "winograd-4x4"
    #: The convolution has strides of 2.
    WINOGRAD_STRIDED = "winograd-strided"
    #: The convolution's kernel is one pixel high, and has any length and dilation.
    WINOGRAD_LINE = "winograd-1x4"
    #: A quantised layer is computed in integers, and therefore exactly.
    WINOGRAD_2_INT16 = "winograd-2x2-int16"
    #: Our own depthwise kernel computes the layer.
    DEPTHWISE = "depthwise"

    @property
    def integer_bytes(self) -> int:
        """The size of the integers that are multiplied, or 0 for reals."""
        return {Algorithm.GEMM_INT8: 1, Algorithm.GEMM_INT16: 2, Algorithm.WINOGRAD_2_INT16: 2}.get(self, 0)

    @property
    def tile(self) -> int:
        """The side of Winograd's output tile, or 0 for another algorithm."""
        tiles = {
            Algorithm.WINOGRAD_2: 2,
            Algorithm.WINOGRAD_2_INT16: 2,
            Algorithm.WINOGRAD_4: 4,
            Algorithm.WINOGRAD_STRIDED: 4,
            Algorithm.WINOGRAD_LINE: 4,
        }
        return tiles.get(self, 0)

    @property
    def weight_matrices(self) -> int:
        axes = 1 if self is Algorithm.WINOGRAD_LINE else 2
        return int((self.tile + 2) ** axes) if self.tile else 1

    @property
    def products(self) -> int:
        """The number of matrix products. With strides, several share their weights."""
        return (2 * self.tile + 1) ** 2 if self is Algorithm.WINOGRAD_STRIDED else self.weight_matrices


def possible_algorithms(layer: FusedLayer) -> list[Algorithm]:
    """Lists our own algorithms that can compute the layer, whatever the size of its input.

    For a quantised layer, they are those whose sums are exact for every input.
    """
    op = layer.op
    depth = math.prod(layer.weights.fixed_shape[1:])
    can_use_floats = not layer.is_quantized or depth * MAX_CENTERED * _max_centered_weight(layer) <= _MAX_EXACT_FLOAT
    if isinstance(op, ops.Conv) and op.groups > 1:
        return [Algorithm.DEPTHWISE] if layer.is_depthwise and can_use_floats else []
    algorithms = [Algorithm.GEMM] if can_use_floats else []
    algorithms += _integer_algorithms(layer, depth)
    if isinstance(op, ops.Conv):
        algorithms += _winograd_algorithms(layer, op.window, depth)
    return algorithms


def _integer_algorithms(layer: FusedLayer, depth: int) -> list[Algorithm]:
    weights = layer.weights
    quantization = weights.quantization
    if not quantization or quantization.axis not in (None, 0) or quantization.block_size:
        return []
    if not layer.has_integer_input or weights.dtype.size != 1 or depth > _MAX_INT32_DEPTH:
        return []
    input_fits_bytes = layer.is_quantized or (layer.has_narrow_input and layer.is_pointwise)
    if native().multiplies_bytes() and input_fits_bytes:
        return [Algorithm.GEMM_INT16, Algorithm.GEMM_INT8]
    return [Algorithm.GEMM_INT16]


def _winograd_algorithms(layer: FusedLayer, window: ops.Window, depth: int) -> list[Algorithm]:
    height, width = layer.weights.fixed_shape[1:3]
    # With quantised weights, sums of whole numbers must come out whole, and Winograd's in floats would not.
    has_float_weights = not layer.weights.quantization
    is_3_by_3 = (height, width) == (3, 3) and window.dilations == (1, 1)
    if window.strides != (1, 1):
        return [Algorithm.WINOGRAD_STRIDED] if window.strides == (2, 2) and is_3_by_3 and has_float_weights else []
    algorithms = []
    if is_3_by_3:
        # In integers, the sums are four times too large until the output transform ends.
        if layer.is_quantized and 4 * depth <= _MAX_INT32_DEPTH:
            algorithms.append(Algorithm.WINOGRAD_2_INT16)
        if has_float_weights:
            algorithms += [Algorithm.WINOGRAD_2, Algorithm.WINOGRAD_4]
    is_line = height == 1 and width >= 3 and window.padding[0] == (0, 0)
    if is_line and has_float_weights and not layer.is_quantized:
        algorithms.append(Algorithm.WINOGRAD_LINE)
    return algorithms


def _max_centered_weight(layer: FusedLayer) -> int:
    """Bounds how far a quantised layer's weights are from their zero point. Signed ones lie around it."""
    return MAX_CENTERED if layer.arithmetic is Arithmetic.UNSIGNED else (MAX_CENTERED + 1) // 2


def allows_xnnpack(layer: FusedLayer) -> bool:
    """XNNPACK keeps one sum in half precision throughout, so it gets only those such layers that we cannot compute."""
    return layer.real_type is ElementType.FLOAT32 or not possible_algorithms(layer)


def enlarges_weights(layer: FusedLayer, algorithm: Algorithm) -> bool:
    return algorithm not in (Algorithm.DIRECT, Algorithm.GEMM_INT8) and bool(
        algorithm.tile or layer.weights.quantization
    )


def is_promising(layer: FusedLayer, algorithm: Algorithm) -> bool:
    """Whether the algorithm is worth measuring. A free size counts as large."""
    shape = layer.weights.fixed_shape
    has_few_rows = layer.output.is_fixed and math.prod(layer.output.fixed_shape[:-1]) < _MIN_ROWS
    if has_few_rows and enlarges_weights(layer, algorithm):
        return False
    return not algorithm.tile or min(shape[0], shape[-1]) >= _MIN_WINOGRAD_CHANNELS


def fixed_algorithm(layer: FusedLayer) -> Algorithm | None:
    """The algorithm that wins without measuring, if any. Our float GEMM prefetches weights, and XNNPACK's does not."""
    return Algorithm.GEMM if layer.is_of_reals and isinstance(layer.op, ops.FullyConnected) else None
