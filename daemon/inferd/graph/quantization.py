"""How stored integers stand for real numbers: `real = (stored - zero_point) * scale`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferd.graph.enums import ElementType
from inferd.graph.shapes import Shape, format_shape, require

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, slots=True)
class Quantization:
    """Scales (float32) and zero points (int32), of one shape, which depends on the granularity.

    Per tensor: scalars, and no `axis`. Per channel: one for each index along `axis`. Block-wise: the tensor's own
    shape, but with one for each `block_size` elements along `axis`.
    """

    scale: Array
    zero_point: Array
    axis: int | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("scale", "zero_point"):  # arithmetic on an array of no dimensions gives a scalar
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    @classmethod
    def of(
        cls, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None, block_size: int | None = None
    ) -> "Quantization":
        scales = np.asarray(scale, np.float32)
        zero_points = np.asarray(zero_point)
        require(np.all(np.isfinite(scales) & (scales > 0)), "a quantisation scale is not a positive number")
        require(np.all(np.abs(zero_points.astype(np.float64)) < 2**31), "a zero point is out of range")
        require(zero_points.shape in ((), scales.shape), "scales and zero points differ in number")
        return cls(scales, np.broadcast_to(zero_points.astype(np.int32), scales.shape), axis, block_size)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Quantization)
            and (self.axis, self.block_size) == (other.axis, other.block_size)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def __hash__(self) -> int:
        return hash((self.axis, self.block_size, self.scale.shape, self.scale.flat[:4].tobytes()))

    @property
    def is_per_tensor(self) -> bool:
        return self.axis is None

    def check(self, dtype: ElementType, shape: Shape) -> None:
        """Raises `OperandError` unless these parameters can describe a tensor of that type and shape."""
        require(dtype.is_integer, f"a {dtype} tensor cannot be quantised")
        low, high = dtype.limits
        require(np.all((self.zero_point >= low) & (self.zero_point <= high)), f"a zero point does not fit {dtype}")
        wanted: Shape = ()
        if self.axis is not None:
            require(0 <= self.axis < len(shape), f"{format_shape(shape)} has no axis {self.axis} to quantise along")
            size = shape[self.axis]
            wanted = (size,)
            if self.block_size is not None:
                require(self.block_size > 0, f"the quantisation block size is {self.block_size}")
                block_count = size and -(-size // self.block_size)
                wanted = (*shape[: self.axis], block_count, *shape[self.axis + 1 :])
        require(
            self.scale.shape == wanted,
            f"{format_shape(shape)} needs scales of shape {format_shape(wanted)}, not {format_shape(self.scale.shape)}",
        )

    def dequantize(self, stored: Array) -> Array:
        scale = self._broadcastable(self.scale, stored.shape)
        zero_point = self._broadcastable(self.zero_point, stored.shape)
        return np.asarray((stored.astype(np.float32) - zero_point.astype(np.float32)) * scale)

    def quantize(self, real: Array, dtype: ElementType) -> Array:
        """Divides by the scale, rounds with ties to even, and saturates. NaN becomes the zero point."""
        rounded = np.nan_to_num(np.rint(real / self._broadcastable(self.scale, real.shape)))
        stored = np.clip(rounded.astype(np.float64) + self._broadcastable(self.zero_point, real.shape), *dtype.limits)
        return np.asarray(stored).astype(dtype.numpy)

    def _broadcastable(self, parameter: Array, shape: tuple[int, ...]) -> Array:
        if self.axis is None:
            return parameter
        if self.block_size is None:
            return parameter.reshape(-1, *[1] * (len(shape) - self.axis - 1))
        return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)


class Encoding(NamedTuple):
    """How a tensor stores its values: an element type, and quantisation parameters if it is quantised."""

    dtype: ElementType
    quantization: Quantization | None = None

    def __str__(self) -> str:
        return f"quantised {self.dtype}" if self.quantization else str(self.dtype)
