"""The encodings that the device takes, and how kernels are told about them."""

import numpy as np

from inferd.graph import Array, ElementType, Tensor, ops

#: These are in the order of the enum in transfer.cl.
HOST_TYPES = (ElementType.FLOAT32, ElementType.FLOAT16, ElementType.INT8, ElementType.UINT8, ElementType.BOOL)
#: The device holds plain integers of these types as int32.
WIDE_INTEGERS = (ElementType.INT32, ElementType.INT64)
#: It holds plain integers of these types as floats, so arithmetic on them would not wrap round.
BYTES = (ElementType.INT8, ElementType.UINT8)
ALL_INTEGERS = (*BYTES, *WIDE_INTEGERS)
UNBOUNDED: ops.Bounds = (-np.inf, np.inf)

#: GPUs may take a smaller number for zero.
_MIN_SCALE = float(np.finfo(np.float32).smallest_normal)


def can_hold(tensor: Tensor) -> bool:
    """Whether the device can hold the tensor's real values without loss. An int64 is checked in each run."""
    quantization = tensor.quantization
    if tensor.dtype in WIDE_INTEGERS:
        return not quantization
    has_usable_scale = not quantization or (quantization.is_per_tensor and float(quantization.scale) >= _MIN_SCALE)
    return tensor.dtype in HOST_TYPES and has_usable_scale


def is_plain_integer(tensor: Tensor) -> bool:
    return tensor.real_type.is_integer


def fits_int32(values: Array) -> bool:
    return bool(np.all((values >= -(2**31)) & (values < 2**31)))


def scale_and_zero_point(tensor: Tensor) -> tuple[float, int]:
    quantization = tensor.quantization
    return (float(quantization.scale), int(quantization.zero_point)) if quantization else (1.0, 0)


def floats(*values: float) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def output_stage(
    result: Tensor | None = None, bounds: ops.Bounds = UNBOUNDED, alpha: float = 0, beta: float = 0
) -> Array:
    """Returns what `apply_output_stage` in common.cl takes: a clamp, and then the result's quantisation, if any."""
    scale = 0.0
    limits = [0, 0]
    if result and result.dtype.is_integer:
        scale, zero_point = scale_and_zero_point(result)
        limits = [limit - zero_point for limit in result.dtype.limits]
    return floats(*bounds, scale, *limits, alpha, beta, 0)
