"""A graph as a list of launches over buffers that are not allocated yet. It needs no device."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferd.driver import DriverError, PackedWeights
from inferd.graph import Array, Tensor

Shape = tuple[int, ...]

#: As in team.cl.
TEAM, MAX_TEAMS = 16, 4
#: A buffer cannot be empty.
_MIN_BYTES = 16


def in_groups(count: int, size: int = 4) -> int:
    return -(-count // size)


def padded(array: Array, axis: int, multiple: int = 4) -> Array:
    amounts = [(0, 0)] * array.ndim
    amounts[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, amounts)


@dataclass(eq=False)
class Block:
    """Memory that launches write."""

    size: int


class Constant(NamedTuple):
    #: Equal for equal content, which is only made if the device lacks it.
    key: str
    make: Callable[[], Array]


@dataclass(frozen=True)
class Value:
    """A tensor on the device, laid out as common.cl says."""

    memory: Block | Constant
    shape: Shape

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def slices(self) -> int:
        return in_groups(self.width)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def work(self) -> tuple[int, int]:
        """One work item for each slice."""
        return self.slices, self.rows

    @property
    def strides(self) -> list[int]:
        """In elements."""
        sizes = (*self.shape[:-1], 4 * self.slices)
        return [math.prod(sizes[axis + 1 :]) for axis in range(len(self.shape))]


#: A tuple is a vector of integers, an array is passed as its bytes, and None is a null pointer.
Argument = Value | Block | Constant | int | tuple[int, ...] | Array | None


@dataclass(frozen=True)
class Launch:
    kernel: str
    defines: tuple[str, ...]
    work: tuple[int, int]
    #: Those after `LAUNCH` in common.cl.
    arguments: tuple[Block | Constant | Array | None, ...]
    is_for_teams: bool


class Slot(NamedTuple):
    """A tensor in the block of the inputs or of the outputs."""

    tensor: Tensor
    offset: int


class Recipe:
    def __init__(self, precision: Sequence[str], weights: PackedWeights) -> None:
        """`precision` are the defines that every program gets."""
        self._precision = tuple(precision)
        self._weights = weights
        self._stored = np.dtype(np.float16 if "HALF_STORAGE" in precision else np.float32)
        self._values: dict[Tensor, Value] = {}
        self.launches: list[Launch] = []
        #: The outputs begin with the flag for an overflow.
        self.inputs = Block(_MIN_BYTES)
        self.outputs = Block(_MIN_BYTES)
        self.input_slots: list[Slot] = []
        self.output_slots: list[Slot] = []

    def __getitem__(self, tensor: Tensor) -> Value:
        if not tensor.is_constant:
            return self._values[tensor]
        rows = self.packed(tensor, "rows", lambda real: padded(np.atleast_1d(real), -1))
        return Value(rows, tensor.fixed_shape)

    def __setitem__(self, tensor: Tensor, value: Value) -> None:
        assert value.shape == tensor.shape
        self._values[tensor] = value

    def blank(self, shape: Shape, is_float: bool = False) -> Value:
        """`is_float` is for values that half precision must not hold."""
        value = Value(block := Block(0), shape)
        block.size = max(value.rows * value.slices * 4 * (4 if is_float else self._stored.itemsize), _MIN_BYTES)
        return value

    def result(self, tensor: Tensor) -> Value:
        self[tensor] = self.blank(tensor.fixed_shape)
        return self[tensor]

    def packed(
        self, tensor: Tensor, layout: str, arrange: Callable[[Array], Array], is_float: bool = False
    ) -> Constant:
        """A constant's real values in a kernel's own order, which `layout` names."""
        dtype = np.dtype(np.float32) if is_float else self._stored

        def make() -> Array:
            real = arrange(tensor.real_value().astype(np.float32, copy=False))
            with np.errstate(over="ignore"):
                stored = np.ascontiguousarray(real, dtype)
            if dtype != real.dtype and np.any(np.isinf(stored) & np.isfinite(real)):
                raise DriverError(f"a constant, {tensor}, overflows half precision")
            return stored if stored.size else np.zeros(_MIN_BYTES, np.uint8)

        return Constant(self._weights.key(layout, dtype.name, tensor), make)

    def table(self, values: Array | Sequence[int], dtype: type[np.generic] = np.int32) -> Constant:
        content = np.ascontiguousarray(values, dtype)
        return Constant(hashlib.sha256(content.data).hexdigest(), lambda: content)

    def launch(self, kernel: str, work: tuple[int, int], *arguments: Argument, defines: Sequence[str] = ()) -> None:
        self._add(kernel, work, arguments, defines, is_for_teams=False)

    def launch_teams(self, kernel: str, teams: int, *arguments: Argument, defines: Sequence[str] = ()) -> None:
        self._add(kernel, (TEAM, teams), arguments, defines, is_for_teams=True)

    def _add(
        self,
        kernel: str,
        work: tuple[int, int],
        arguments: Sequence[Argument],
        defines: Sequence[str],
        is_for_teams: bool,
    ) -> None:
        if all(work):
            lowered = tuple(map(_lowered, arguments))
            self.launches.append(Launch(kernel, (*self._precision, *defines), work, lowered, is_for_teams))


def _lowered(argument: Argument) -> Block | Constant | Array | None:
    if isinstance(argument, Value):
        return argument.memory
    if argument is None or isinstance(argument, Block | Constant | np.ndarray):
        return argument
    try:
        return np.array(argument, np.int32, ndmin=1)
    except OverflowError:
        raise DriverError(f"{argument} is too large for a kernel's 32-bit integers") from None
