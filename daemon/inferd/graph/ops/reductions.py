"""Operations that combine the elements along axes."""

import enum

from inferd.graph.enums import ElementType
from inferd.graph.ops.base import Operation, require_float
from inferd.graph.shapes import Shape, check_axes, require
from inferd.graph.tensor import Tensor


class Reduction(enum.StrEnum):
    """The ways in which several elements can be combined into one."""

    SUM = "sum"
    MEAN = "mean"
    PRODUCT = "product"
    MAX = "max"  # of bool: any
    MIN = "min"  # of bool: all


def _reduced(shape: Shape, axes: tuple[int, ...], keep_dims: bool) -> Shape:
    check_axes(axes, len(shape))
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keep_dims or axis not in axes)


class Reduce(Operation, frozen=True):
    """Combines the elements along `axes`. With no axes, nothing is reduced."""

    function: Reduction
    axes: tuple[int, ...]
    keep_dims: bool = False

    @property
    def label(self) -> str:
        return f"reduce_{self.function}"

    def infer(self, x: Tensor) -> Tensor:
        if self.function is Reduction.MEAN:
            require_float(x)
        require(x.dtype is not ElementType.BOOL or self.function in (Reduction.MAX, Reduction.MIN), "it takes numbers")
        return Tensor(x.real_type, _reduced(x.shape, self.axes, self.keep_dims))


class ArgReduce(Operation, frozen=True):
    """Gives the index of the first largest, or smallest, element along `axis`."""

    function: Reduction
    axis: int
    keep_dims: bool = False

    @property
    def label(self) -> str:
        return f"arg_{self.function}"

    def infer(self, x: Tensor) -> Tensor:
        require(self.function in (Reduction.MAX, Reduction.MIN), f"a {self.function} has no index")
        shape = _reduced(x.shape, (self.axis,), self.keep_dims)
        require(x.shape[self.axis] != 0, "the axis is empty")
        return Tensor(ElementType.INT64, shape)


class Cumulative(Operation, frozen=True):
    """Combines each element with all those before it along `axis`."""

    function: Reduction
    axis: int

    @property
    def label(self) -> str:
        return f"cumulative_{self.function}"

    def infer(self, x: Tensor) -> Tensor:
        check_axes([self.axis], x.rank)
        require(x.dtype is not ElementType.BOOL and self.function is not Reduction.MEAN, "it takes numbers, no mean")
        return Tensor(x.real_type, x.shape)
