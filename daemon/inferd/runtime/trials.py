"""Invented input, for trial runs and warm-ups, and the bounds on what it may cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from inferd.graph import Array, Graph
from inferd.graph.model import Port
from inferd.graph.shapes import Shape
from inferd.planning.footprint import activation_bytes
from inferd.planning.shapes import specialize
from inferd.registry import evaluate

Shapes = list[tuple[int, ...]]

#: Many a model needs more than 1: an image that survives its strides, a signal that fills a window.
_FREE_SIZES = (1, 32, 224, 512)
#: The inputs with free dimensions may together have so many elements at those sizes.
_MAX_ELEMENTS = 2**20
#: They may have so many at the largest shapes that their file states.
_MAX_STATED_ELEMENTS = 2**24
_MAX_BYTES = 256 * 2**20
#: A size that takes more is tried only if the model rejects all that take less.
_PREFERRED_MULTIPLY_ADDS = 16e9


class TooLargeError(MemoryError):
    """A run's sizes are beyond its budget."""


@dataclass
class TrialBudget:
    """What one run's sizes may add to the cost of a model whose free dimensions are all 1. The run uses it up.

    A small input says little of that cost: attention squares it, and a voice makes a sound of each phoneme. So each
    step is charged before it runs, when the sizes that depend on data are known too.
    """

    memory: int = _MAX_BYTES
    multiply_adds: float = math.inf
    _charged: set[object] = field(default_factory=set, init=False)

    @property
    def max_tensor_bytes(self) -> int:
        """The limit for a tensor whose size only the running step finds out. A kernel may need a few at once."""
        return self.memory // 4

    def charge(self, step: Graph, shapes: Sequence[Shape]) -> None:
        """The turns of a loop pay once. Raises `TooLargeError`, or `OperandError` if the step rejects the shapes."""
        declared = (dim for x in step.inputs for dim in x.shape)
        actual = (size for shape in shapes for size in shape)
        is_minimal = all(dim is not None or size in (0, 1) for dim, size in zip(declared, actual, strict=True))
        if is_minimal or (step, *shapes) in self._charged:
            return
        self._charged.add((step, *shapes))
        sized = specialize(step, shapes, evaluate)
        self.memory -= max(activation_bytes([sized]) - activation_bytes([step]), 0)
        self.multiply_adds -= max(_multiply_adds(sized) - _multiply_adds(step), 0)
        if min(self.memory, self.multiply_adds) < 0:
            raise TooLargeError


def trials(
    ports: Sequence[Port], likely: Shapes | None = None, largest_first: bool = False
) -> Iterator[tuple[Shapes, TrialBudget | None]]:
    """Yields shapes to try until the model takes one. The `likely` ones are a real request's, and have no budget.

    The largest shapes that the file states come before the small ones, since they show how much memory it may need.
    """
    if likely is not None and len(likely) == len(ports):
        yield likely, None
    rising = list(trial_shapes(ports))
    for shapes in reversed(rising[1:]):
        if largest_first or shapes == _largest_stated(ports):
            yield shapes, TrialBudget(multiply_adds=_PREFERRED_MULTIPLY_ADDS)
    for shapes in rising:
        yield shapes, TrialBudget()


def trial_shapes(ports: Sequence[Port]) -> Iterator[Shapes]:
    """Yields growing shapes, from free dimensions of 1. A batch stays 1, unless the file states its largest size."""
    smallest, *larger = ([_shape(port, size, ports) for port in ports] for size in _FREE_SIZES)
    bounded = [(shapes, _MAX_ELEMENTS) for shapes in larger] + [(_largest_stated(ports), _MAX_STATED_ELEMENTS)]
    last = smallest
    yield last
    for shapes, max_elements in bounded:
        if _free_elements(ports, last) < _free_elements(ports, shapes) <= max_elements:
            last = shapes
            yield last


def is_batch(port: Port, axis: int, ports: Sequence[Port]) -> bool:
    """The first of several axes is taken for a batch, and so is any other axis that the file gives the same name.

    Beside a batch, a vector whose axis has no name is taken to hold one number for each row, such as its length.
    """
    batched = [each for each in ports if len(each.shape) > 1 and each.shape[0] is None]
    if axis == 0 and port in batched:
        return True
    if name := port.dim_names[axis]:
        return any(each.dim_names[0] == name and each.dim_names.count(name) == 1 for each in batched)
    return len(port.shape) == 1 and bool(batched)


def zeros(ports: Sequence[Port], shapes: Shapes) -> list[Array]:
    return [np.full(shape, port.only_value or 0, port.dtype.numpy) for port, shape in zip(ports, shapes, strict=True)]


def random_inputs(ports: Sequence[Port], shapes: Shapes, seed: int) -> list[Array]:
    """Each seed has a range of its own. Bytes are taken for pixels; other integers are valid as indices and masks."""
    random = np.random.default_rng(seed)

    def values(port: Port, shape: tuple[int, ...]) -> Array:
        dtype = port.dtype
        if port.only_value is not None:
            return np.full(shape, port.only_value, dtype.numpy)
        if dtype.is_float:
            return np.asarray(random.uniform(0, 2**seed, shape), dtype.numpy)
        is_byte = dtype.is_integer and dtype.size == 1
        end = 127 >> seed if is_byte else 2
        return np.asarray(random.integers(end, size=shape), dtype.numpy)

    return [values(port, shape) for port, shape in zip(ports, shapes, strict=True)]


def _shape(port: Port, size: int, ports: Sequence[Port]) -> tuple[int, ...]:
    def free(axis: int) -> int:
        wanted = 1 if is_batch(port, axis, ports) else size
        return min(wanted, port.max_shape[axis]) if port.max_shape else wanted

    return tuple(free(axis) if dim is None else dim for axis, dim in enumerate(port.shape))


def _largest_stated(ports: Sequence[Port]) -> Shapes:
    return [port.max_shape or _shape(port, 1, ports) for port in ports]


def _free_elements(ports: Sequence[Port], shapes: Shapes) -> int:
    return sum(math.prod(shape) for port, shape in zip(ports, shapes, strict=True) if None in port.shape)


def _multiply_adds(graph: Graph) -> int:
    return sum(node.multiply_adds for node in graph.nodes)
