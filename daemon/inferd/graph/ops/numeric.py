"""Fourier transforms, determinants and random numbers."""

import enum
from typing import ClassVar

from inferd.graph.enums import ElementType
from inferd.graph.ops.base import Operation, require_float, sizes_in
from inferd.graph.shapes import require, same_dim
from inferd.graph.tensor import Tensor


class Fourier(Operation, frozen=True):
    """The discrete Fourier transform of [..., length, 2]: real and imaginary parts. The inverse divides by length."""

    element_cost = 16

    inverse: bool = False

    def infer(self, x: Tensor) -> Tensor:
        require_float(x)
        require(x.rank >= 2, "the input must have rank 2 or more")
        return Tensor(x.real_type, (*x.shape[:-1], same_dim(x.shape[-1], 2, "the last axis and a complex number")))


class Determinant(Operation, frozen=True):
    """Gives the determinant of each matrix in the last two axes."""

    element_cost = 16

    def infer(self, x: Tensor) -> Tensor:
        require_float(x)
        require(x.rank >= 2, "the input must have rank 2 or more")
        same_dim(x.shape[-2], x.shape[-1], "rows and columns")
        return Tensor(x.real_type, x.shape[:-2])


class Distribution(enum.StrEnum):
    """The distributions that `Random` can draw from."""

    UNIFORM = "uniform"  # from 0 up to, and without, 1
    NORMAL = "normal"  # with a mean of 0 and a deviation of 1


class Random(Operation, frozen=True):
    """Draws new float32 numbers on every run."""

    is_pure: ClassVar[bool] = False
    shape_operands = (0,)
    element_cost = 8

    distribution: Distribution
    #: With a seed, a driver repeats its stream of numbers each time that it prepares the node. It is not negative.
    seed: int | None = None

    def infer(self, shape: Tensor) -> Tensor:
        require(self.seed is None or 0 <= self.seed < 2**64, "the seed is out of range")
        return Tensor(ElementType.FLOAT32, sizes_in(shape, "shape"))
