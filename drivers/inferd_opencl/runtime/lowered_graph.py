"""A graph as a list of launches over buffers that are not allocated yet. It needs no device."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferd.driver import DriverError, PackedWeights
from inferd.graph import Array, Tensor
from inferd_opencl.runtime.values import Constant, Shape, Value, VirtualBuffer, is_wide_integer

#: A team is so many work items that reduce one row together, as in team.cl.
TEAM = 16
#: A work group has at most so many teams.
MAX_TEAMS = 4
#: A buffer cannot be empty.
_MIN_BYTES = 16


def padded(array: Array, axis: int, multiple: int = 4) -> Array:
    amounts = [(0, 0)] * array.ndim
    amounts[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, amounts)


#: A value must be dense. A tuple is a vector of integers, an array is passed as its bytes, and None is a null
#: pointer.
Argument = Value | VirtualBuffer | Constant | int | tuple[int, ...] | Array | None


@dataclass(frozen=True)
class Launch:
    """One enqueue of a kernel. `work` is the global size before it is rounded up to whole groups."""

    kernel: str
    defines: tuple[str, ...]
    work: tuple[int, int]
    #: These follow the arguments that `LAUNCH` in common.cl declares.
    arguments: tuple[VirtualBuffer | Constant | Array | None, ...]
    is_for_teams: bool


class Slot(NamedTuple):
    """A tensor's place, in bytes, in the buffer of the inputs or of the outputs."""

    tensor: Tensor
    offset: int


class LoweredGraph:
    """A graph's launches in their order, and the value of each tensor. Lowering fills it, and `Execution` reads it."""

    def __init__(self, precision: Sequence[str], weights: PackedWeights) -> None:
        """`precision` are the defines that every program gets."""
        self._precision = tuple(precision)
        self._weights = weights
        self._storage_type = np.dtype(np.float16 if "HALF_STORAGE" in precision else np.float32)
        self._values: dict[Tensor, Value] = {}
        #: This says where a tensor should be written, so that a concatenation need not copy it.
        self.destinations: dict[Tensor, Value] = {}
        self.dense_copies: dict[Value, Value] = {}
        self.launches: list[Launch] = []
        self.inputs = VirtualBuffer(_MIN_BYTES)
        #: The outputs begin with the flags of common.cl.
        self.outputs = VirtualBuffer(_MIN_BYTES)
        self.input_slots: list[Slot] = []
        self.output_slots: list[Slot] = []

    def __getitem__(self, tensor: Tensor) -> Value:
        if not tensor.is_constant:
            return self._values[tensor]
        if is_wide_integer(tensor):
            return Value.dense(self._integers(tensor), tensor.fixed_shape, is_integer=True)
        rows = self.packed(tensor, "rows", lambda real: padded(np.atleast_1d(real), -1))
        return Value.dense(rows, tensor.fixed_shape)

    def __setitem__(self, tensor: Tensor, value: Value) -> None:
        assert value.shape == tensor.shape
        self._values[tensor] = value

    def temporary(self, shape: Shape, is_float: bool = False, is_integer: bool = False) -> Value:
        """`is_float` is for values that half precision must not hold."""
        buffer = VirtualBuffer(0)
        value = Value.dense(buffer, shape, is_integer)
        element_bytes = 4 if is_float or is_integer else self._storage_type.itemsize
        buffer.size = max(value.rows * value.slices * 4 * element_bytes, _MIN_BYTES)
        return value

    def result(self, tensor: Tensor) -> Value:
        """Gives the tensor a dense buffer of its own."""
        self[tensor] = self.temporary(tensor.fixed_shape, is_integer=is_wide_integer(tensor))
        return self[tensor]

    def result_in_rows(self, tensor: Tensor) -> Value:
        """Works as `result`, for a kernel that can write inside a larger tensor."""
        self[tensor] = self.destination(tensor)
        return self[tensor]

    def destination(self, tensor: Tensor) -> Value:
        return self.destinations.get(tensor) or self.temporary(tensor.fixed_shape, is_integer=is_wide_integer(tensor))

    def packed(
        self, tensor: Tensor, layout: str, arrange: Callable[[Array], Array], is_float: bool = False
    ) -> Constant:
        """A constant's real values in a kernel's own order, which `layout` names."""
        dtype = np.dtype(np.float32) if is_float else self._storage_type

        def make() -> Array:
            real = arrange(tensor.real_value().astype(np.float32, copy=False))
            with np.errstate(over="ignore"):
                stored = np.ascontiguousarray(real, dtype)
            if dtype != real.dtype and np.any(np.isinf(stored) & np.isfinite(real)):
                raise DriverError(f"a constant, {tensor}, overflows half precision")
            return stored if stored.size else np.zeros(_MIN_BYTES, np.uint8)

        return Constant(self._weights.key(layout, dtype.name, tensor), make)

    def _integers(self, tensor: Tensor) -> Constant:
        def make() -> Array:
            rows = padded(np.atleast_1d(tensor.value), -1)
            stored = np.ascontiguousarray(rows, np.int32)
            if not np.array_equal(stored, rows):  # A constant that follows from a request's sizes was never refused.
                raise DriverError(f"a constant, {tensor}, does not fit 32 bits")
            return stored if stored.size else np.zeros(_MIN_BYTES, np.uint8)

        return Constant(self._weights.key("rows", "int32", tensor), make)

    def table(self, values: Array | Sequence[int], dtype: type[np.generic] = np.int32) -> Constant:
        content = np.ascontiguousarray(values, dtype)
        if not content.size:
            content = np.zeros(_MIN_BYTES, np.uint8)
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
            converted = tuple(map(_as_kernel_argument, arguments))
            self.launches.append(Launch(kernel, (*self._precision, *defines), work, converted, is_for_teams))


def _as_kernel_argument(argument: Argument) -> VirtualBuffer | Constant | Array | None:
    if isinstance(argument, Value):
        assert argument.is_dense
        return argument.memory
    if argument is None or isinstance(argument, VirtualBuffer | Constant | np.ndarray):
        return argument
    try:
        return np.array(argument, np.int32, ndmin=1)
    except OverflowError:
        raise DriverError(f"{argument} is too large for a kernel's 32-bit integers") from None
