"""XNNPACK's requantisation in fixed point, which its unsigned layers use on Arm. All others multiply as floats."""

import math
import platform
from functools import cache

import numpy as np

from inferd.graph import ElementType, Graph, Node, Quantization, Tensor, ops
from inferd_xnnpack.kernels.fused_layer import FusedLayer
from inferd_xnnpack.lowering.segment import run_as_segment
from inferd_xnnpack.lowering.weights import Arithmetic
from inferd_xnnpack.runtime.native import native

#: XNNPACK computes a depthwise convolution with more taps as matrix products.
_MAX_DEPTHWISE_TAPS = 25


def is_fixed_point(layer: FusedLayer) -> bool:
    return layer.arithmetic is Arithmetic.UNSIGNED and platform.machine() == "aarch64"


def in_fixed_point(layer: FusedLayer, scale: float) -> dict[str, int]:
    """Returns the fields of our kernels' epilogue that stand for the scale."""
    fraction, exponent = math.frexp(scale)
    if _has_depthwise_kernel(layer) or not _products_use_16_bits():
        right_shift = max(-exponent, 1)  # The right shift does the rounding.
        return {
            "requantization": native().RNDNU,
            "multiplier": int(fraction * 2**31),
            "left_shift": right_shift + exponent,
            "right_shift": right_shift,
        }
    multiplier = math.floor(fraction * 2**15 + 0.5)
    if multiplier == 2**15:
        multiplier //= 2
        exponent += 1
    return {"requantization": native().RNDNU16, "multiplier": multiplier, "left_shift": exponent}


def _has_depthwise_kernel(layer: FusedLayer) -> bool:
    shape = layer.weights.fixed_shape
    if not isinstance(layer.op, ops.Conv) or layer.op.row_rank(shape) == 1:
        return False
    return (shape[0], shape[3]) == (layer.op.groups, 1) and shape[1] * shape[2] <= _MAX_DEPTHWISE_TAPS


@cache
def _products_use_16_bits() -> bool:
    """XNNPACK chooses that for small cores, such as the Cortex-A53, and has no call that tells.

    So it is asked to requantise 0.3. With 16 bits it rounds twice, first to a half and then up to 1.
    """
    x, y = (Tensor(ElementType.UINT8, (1, 1), Quantization.of(1)) for _ in range(2))
    weights = Tensor.constant(np.ones((1, 1), np.uint8), Quantization.of(2**-10))
    node = Node(ops.FullyConnected(), (x, weights, Tensor.constant(np.full(1, 0.3, np.float32))), (y,))
    return bool(run_as_segment(Graph.around([node], [y]), np.zeros((1, 1), np.uint8)).item())
