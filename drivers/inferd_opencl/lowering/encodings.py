"""The encodings that the device takes, and how kernels are told about them."""

import numpy as np

from inferd.graph import Array, ElementType, Tensor, ops

#: In the order of the enum in transfer.cl.
HOST_TYPES = (ElementType.FLOAT32, ElementType.FLOAT16, ElementType.INT8, ElementType.UINT8, ElementType.BOOL)
UNBOUNDED: ops.Bounds = (-np.inf, np.inf)

#: GPUs may take a smaller number for zero.
_MIN_SCALE = float(np.finfo(np.float32).smallest_normal)


def can_hold(tensor: Tensor) -> bool:
    """As a real value, without loss."""
    grid = tensor.quantization
    return tensor.dtype in HOST_TYPES and (not grid or (grid.is_per_tensor and float(grid.scale) >= _MIN_SCALE))


def is_plain_integer(tensor: Tensor) -> bool:
    return tensor.real_type.is_integer


def grid_of(tensor: Tensor) -> tuple[float, int]:
    """The scale and the zero point."""
    grid = tensor.quantization
    return (float(grid.scale), int(grid.zero_point)) if grid else (1.0, 0)


def floats(*values: float) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def stage(result: Tensor | None = None, bounds: ops.Bounds = UNBOUNDED, alpha: float = 0, beta: float = 0) -> Array:
    """What `settle` in common.cl takes: values are clamped, then rounded to the result's grid if it has one."""
    scale = 0.0
    steps = [0, 0]
    if result and result.dtype.is_integer:
        scale, zero_point = grid_of(result)
        steps = [limit - zero_point for limit in result.dtype.limits]
    return floats(*bounds, scale, *steps, alpha, beta, 0)
