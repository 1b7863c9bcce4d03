"""What a method's values hold, as graph tensors, at one point in its instructions.

Contents are kept by memory location and not by value: a static view has no instruction and is just another value at
the same place, and an in-place write shows through every view.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

import numpy as np

from inferd.formats.common import array_from
from inferd.formats.pte.container import Container
from inferd.formats.pte.program import DeclaredTensor, Program, ValueList
from inferd.graph import Array, GraphBuilder, Tensor
from inferd.graph.builder import Size
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.shapes import inverse_permutation

#: A location is an arena and an offset, or the index of a value that has memory of its own.
_Location = tuple[int, int] | int
#: With `share_mutable_buffers`, the exporter puts the state that methods share into this arena.
_SHARED_ARENA = 2


@dataclass(frozen=True)
class Uncomputed:
    """Stands for a result that we do not compute. Only reading it is an error."""

    feature: str


@dataclass(frozen=True)
class RuntimeScalar:
    """An Int, Double or Bool that is known only at run time, as a scalar tensor."""

    tensor: Tensor


@dataclass(frozen=True)
class Complex:
    """A tensor of complex numbers, which the graph has no type for."""

    real: Tensor
    imaginary: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))


Argument = None | bool | int | float | str | RuntimeScalar | Tensor | Complex | list["Argument"]
_Held = Tensor | Complex | Uncomputed


@dataclass(frozen=True, eq=False)
class _Content:
    """The result of one write."""

    tensor: _Held


@dataclass(frozen=True)
class State:
    """A mutable buffer, which becomes an extra input and output of the graph."""

    name: str
    #: This is the index of the value that first read it.
    value: int
    input: Tensor
    initial: Array


class Memory:
    """The contents of a method's memory while it is traced.

    The reader writes the inputs, and after that only the `Tracer` changes it. A body has a copy of its own.
    """

    def __init__(self, program: Program, container: Container, builder: GraphBuilder) -> None:
        self._program = program
        self._container = container
        self._builder = builder
        self._contents: dict[_Location, _Content] = {}
        #: Each value that was read or written has the content that it saw, and its view of that content.
        self._views: dict[int, tuple[_Content, _Held]] = {}
        self._aliases: dict[int, _Location] = {}
        self._scalars: dict[int, Argument] = {}
        # The copies for bodies share these three.
        self._unwritten: dict[_Location, _Content] = {}
        self._extents: dict[tuple[int, int], int] = {}
        self.state: list[State] = []

    def nested(self, builder: GraphBuilder) -> "Memory":
        """Returns a copy for the body of a branch or loop."""
        inner = copy(self)
        inner._builder = builder
        inner._contents = dict(self._contents)
        inner._views = dict(self._views)
        inner._aliases = dict(self._aliases)
        inner._scalars = dict(self._scalars)
        return inner

    def forget_writes_of(self, inner: "Memory") -> None:
        """Makes what a body wrote unreadable outside it, until the caller writes it there again."""
        for location, content in inner._contents.items():
            if self._contents.get(location) is not content:
                self._contents[location] = _Content(Uncomputed("side effect of a branch or loop"))

    def argument(self, index: int) -> Argument:
        if index in self._scalars:
            return self._scalars[index]
        match value := self._program.value(index):
            case DeclaredTensor():
                return self._read(index)
            case ValueList(indices):
                if any(at >= 0 and isinstance(self._program.value(at), ValueList) for at in indices):
                    raise ModelError("corrupt file: a list holds a list")
                return [None if at == -1 else self.argument(at) for at in indices]
            case list():
                return list(value)
        return value

    def is_blank(self, index: int) -> bool:
        """Returns whether a tensor has no content yet: it has not been used, and nothing marks it as state."""
        return index not in self._views and not _is_marked_as_state(self._program.tensor(index))

    def read(self, index: int) -> Tensor:
        if isinstance(view := self._read(index), Complex):
            raise UnsupportedError("complex numbers outside an operator")
        return view

    def _read(self, index: int) -> Tensor | Complex:
        declared = self._program.tensor(index)
        location = self._location(index)
        content = self._contents.get(location) or self._first_content(index, location)
        seen, view = self._views.get(index, (None, None))
        if seen is not content:
            view = self._view(content, declared, view)
            self._views[index] = content, view
        if not isinstance(view, Tensor | Complex):
            raise UnsupportedError(view.feature if view else "read of an unwritten tensor")
        return view

    def write(self, index: int, tensor: _Held) -> None:
        declared = self._program.tensor(index)
        location = self._location(index)
        content = self._contents[location] = _Content(tensor)
        self._views[index] = content, tensor
        if isinstance(location, tuple):
            self._extents[location] = max(self._extents.get(location, 0), _byte_size(declared))

    def write_scalar(self, index: int, tensor: Tensor) -> None:
        self._scalars[index] = tensor.value.item() if tensor.is_constant else RuntimeScalar(tensor)

    def alias(self, index: int, base: int, view: _Held) -> None:
        """Makes a value a view of one that has been read."""
        self._aliases[index] = self._location(base)
        self._views[index] = self._views[base][0], view

    def check_state(self) -> None:
        """Checks that all state has memory to itself.

        An unwritten tensor inside another's is a view that we do not know.
        """
        for state in self.state:
            declared = self._program.tensor(state.value)
            if not declared.allocation:
                continue
            arena, start = declared.allocation
            size = _byte_size(declared)
            for (other_arena, other), other_size in self._extents.items():
                if other_arena == arena and other != start and other < start + size and start < other + other_size:
                    raise UnsupportedError("view of a part of a tensor's memory")
            if not (declared.allocation in self._extents or _is_marked_as_state(declared)):
                raise ModelError(
                    f"value {state.value} is read and never written: the file is corrupt, or has a view inside "
                    "a map or a scan, which the exporter gets wrong"
                )

    def _location(self, index: int) -> _Location:
        declared = self._program.tensor(index)
        # An empty tensor takes no room, so it shares its place with one that is alive.
        return self._aliases.get(
            index, declared.allocation if declared.allocation and 0 not in declared.sizes else index
        )

    def _first_content(self, index: int, location: _Location) -> _Content:
        """Returns the content of memory that no instruction has written, which is a constant or state."""
        if location not in self._unwritten:
            declared = self._program.tensor(index)
            data = self._stored_data(declared)
            tensor: Tensor | Complex
            if not data.size or declared.is_constant:
                tensor = Complex(*map(Tensor.constant, data)) if declared.is_complex else Tensor.constant(data)
            elif declared.is_complex:
                raise UnsupportedError("complex numbers as state")
            elif declared.allocation or declared.name:
                tensor = Tensor(declared.dtype, declared.sizes, is_state=True, name=declared.name)
                name = f"shared {location}" if _is_shared(declared) else f"{self._program.name} {location}"
                self.state.append(State(name, index, tensor, data))
            else:
                raise ModelError(f"corrupt file: value {index} is read before it is written")
            self._unwritten[location] = _Content(tensor)
        return self._unwritten[location]

    def _stored_data(self, declared: DeclaredTensor) -> Array:
        """Returns a tensor's data in logical order, or zeros if it has none.

        The parts of complex numbers are a first axis.
        """
        parts = (2,) * declared.is_complex
        if not declared.has_data:
            return np.broadcast_to(np.zeros((), declared.dtype.numpy), parts + declared.sizes)
        stored = array_from(self._container.data(declared), declared.dtype, declared.stored_shape)
        return stored.transpose((-1,) * declared.is_complex + inverse_permutation(declared.dim_order))

    def _view(self, content: _Content, declared: DeclaredTensor, earlier: _Held | None) -> _Held:
        tensor = content.tensor
        builder = self._builder
        if isinstance(tensor, Uncomputed):
            return tensor
        if isinstance(tensor, Complex) != declared.is_complex:
            raise UnsupportedError("view between real and complex numbers")
        earlier = earlier.real if isinstance(earlier, Complex) else earlier
        sizes: list[Size] = builder.sizes(earlier) if isinstance(earlier, Tensor) else list(declared.sizes)

        def reshaped(part: Tensor) -> Tensor:
            """Reshapes in logical order, as PyTorch does.

            ExecuTorch takes memory as it lies, which scrambles channels-last.
            """
            if part.dtype is not declared.dtype:
                raise UnsupportedError(f"view of {part.dtype} as {declared.dtype}")
            return builder.reshape(part, sizes)

        return tensor.map(reshaped) if isinstance(tensor, Complex) else reshaped(tensor)


def _is_shared(declared: DeclaredTensor) -> bool:
    return declared.allocation is not None and declared.allocation[0] == _SHARED_ARENA


def _is_marked_as_state(declared: DeclaredTensor) -> bool:
    """By default the exporter does not mark state at all: it is just memory that is read before it is written."""
    return declared.has_data or bool(declared.name) or _is_shared(declared)


def _byte_size(declared: DeclaredTensor) -> int:
    return math.prod(declared.sizes) * declared.dtype.size * (1 + declared.is_complex)
