"""Operations that rearrange elements, and those that make shapes and ranges."""

import enum
import math
from typing import ClassVar

import numpy as np

from inferd.graph.enums import ElementType
from inferd.graph.errors import OperandError
from inferd.graph.ops.base import Operation, require_rank, require_same_type, sizes_in
from inferd.graph.quantization import Array
from inferd.graph.shapes import (
    Dim,
    broadcast_shapes,
    check_axes,
    element_count,
    format_shape,
    require,
    same_dim,
)
from inferd.graph.tensor import Tensor


class Movement(Operation, frozen=True):
    """An operation that only picks and arranges stored elements, so its output has its first operand's encoding."""

    moves_data: ClassVar[bool] = True


class ShapeOf(Operation, frozen=True):
    """Gives the input's shape as an int64 vector."""

    element_cost = 0

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(ElementType.INT64, (x.rank,), known=x.shape)


class Range(Operation, frozen=True):
    """Gives the numbers from `start` up to, and without, `stop`."""

    shape_operands = (0, 1, 2)

    def infer(self, start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
        require_same_type(start, stop, step)
        for operand in (start, stop, step):
            require_rank(operand, 0, "bound")
        if not (start.is_constant and stop.is_constant and step.is_constant):
            return Tensor(start.real_type, (None,))
        return Tensor(start.real_type, (self.length(*(x.real_value().item() for x in (start, stop, step))),))

    @staticmethod
    def length(start: float, stop: float, step: float) -> int:
        require(step != 0 and math.isfinite((stop - start) / step), f"no range leads from {start} to {stop} by {step}")
        if isinstance(step, int):
            return max(-int((start - stop) // step), 0)
        return max(math.ceil((stop - start) / step), 0)


class Reshape(Movement, frozen=True):
    """Gives the same elements in another shape. One size may be -1, to be inferred."""

    shape_operands = (1,)
    element_cost = 0

    def infer(self, x: Tensor, shape: Tensor) -> Tensor:
        sizes = sizes_in(shape, "shape")
        total = element_count(x.shape)
        given = element_count([size for size in sizes if size != -1])
        fits = sizes.count(-1) <= 1 and all(size is None or size >= -1 for size in sizes)
        inferred = None
        if fits and total is not None and given is not None:
            fits = given > 0 and total % given == 0 if -1 in sizes else total == given
            inferred = given and total // given
        if not fits:
            raise OperandError(f"{format_shape(x.shape)} cannot be reshaped to {format_shape(sizes)}")
        return x.with_shape(tuple(inferred if size == -1 else size for size in sizes), x.known)


class Transpose(Movement, frozen=True):
    """Reorders the axes."""

    #: Axis i of the output is axis `permutation[i]` of the input.
    permutation: tuple[int, ...]

    def infer(self, x: Tensor) -> Tensor:
        require(sorted(self.permutation) == [*range(x.rank)], f"{self.permutation} is no order of {x.rank} axes")
        return x.with_shape(tuple(x.shape[axis] for axis in self.permutation))


class Broadcast(Movement, frozen=True):
    """Broadcasts the input and a shape against each other: a size of 1 in either gives way."""

    shape_operands = (1,)

    def infer(self, x: Tensor, shape: Tensor) -> Tensor:
        return x.with_shape(broadcast_shapes(x.shape, sizes_in(shape, "shape")))


class Concat(Movement, frozen=True):
    """Joins tensors of one encoding along `axis`."""

    axis: int

    def infer(self, first: Tensor, *others: Tensor) -> Tensor:
        check_axes([self.axis], first.rank)
        shape = list(first.shape)
        for other in others:
            require(other.encoding == first.encoding and other.rank == first.rank, "operands differ in type or rank")
            for axis, (ours, theirs) in enumerate(zip(shape, other.shape, strict=True)):
                if axis != self.axis:
                    shape[axis] = same_dim(ours, theirs, f"the sizes of axis {axis}")
                else:
                    shape[axis] = None if ours is None or theirs is None else ours + theirs
        parts = [part.integers() for part in (first, *others)] if first.rank == 1 else [None]
        known = None if None in parts else tuple(value for part in parts for value in part or ())
        return first.with_shape(tuple(shape), known)


class Slice(Movement, frozen=True):
    """`x[start:stop:step]` on each of `axes`, as in Python: bounds may count from the end, and are clamped."""

    shape_operands = (1, 2)

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    def infer(self, x: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
        check_axes(self.axes, x.rank)
        require(len(self.steps) == len(self.axes) and 0 not in self.steps, "each axis needs a step that is not 0")
        bounds = sizes_in(starts, "start", len(self.axes)), sizes_in(stops, "stop", len(self.axes))
        shape = list(x.shape)
        known = None
        for axis, start, stop, step in zip(self.axes, *bounds, self.steps, strict=True):
            size = shape[axis]
            if size is None or start is None or stop is None:
                shape[axis] = None
                continue
            shape[axis] = len(range(size)[start:stop:step])
            known = x.known[start:stop:step] if x.known and x.rank == 1 else None
        return x.with_shape(tuple(shape), known)


class PadMode(enum.StrEnum):
    """How `Pad` fills the new elements. The modes are NumPy's, also where the padding is longer than the axis."""

    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"  # about the edge
    SYMMETRIC = "symmetric"  # with the edge twice
    WRAP = "wrap"


class Pad(Movement, frozen=True):
    """Pads each axis. `amounts` has what goes before each axis, then what goes after each."""

    shape_operands = (1,)

    value: int | float = 0
    mode: PadMode = PadMode.CONSTANT

    def sources(self, size: int, amounts: tuple[int, int]) -> Array:
        """Returns the input index that each position along a padded axis repeats. The mode must not be constant."""
        return np.asarray(np.pad(np.arange(size), amounts, self.mode.value))

    def infer(self, x: Tensor, amounts: Tensor) -> Tensor:
        values = sizes_in(amounts, "padding", 2 * x.rank)
        require(all(value is None or value >= 0 for value in values), "padding must not be negative")
        shape: list[Dim] = [
            None if size is None or before is None or after is None else before + size + after
            for size, before, after in zip(x.shape, values[: x.rank], values[x.rank :], strict=True)
        ]
        if self.mode is not PadMode.CONSTANT:
            grows = any(old == 0 and new for old, new in zip(x.shape, shape, strict=True))
            require(not grows, "an empty axis has nothing to repeat")
        return x.with_shape(tuple(shape))


class Check(Movement, frozen=True):
    """Gives its first operand if all of the second is true, and otherwise rejects the request with the message."""

    element_cost = 0

    message: str

    def infer(self, x: Tensor, condition: Tensor) -> Tensor:
        require(condition.dtype is ElementType.BOOL, "the condition must be bool")
        return x.with_shape(x.shape)
