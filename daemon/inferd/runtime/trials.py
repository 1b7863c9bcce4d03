"""Invented input, for trial runs and warm-ups."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from inferd.graph import Array, ElementType
from inferd.graph.model import Port

Shapes = list[tuple[int, ...]]

#: Many a model needs more than 1: an image that survives its strides, a signal that fills a window.
_FREE_SIZES = (32, 224, 512)
_MOST_ELEMENTS = 2**20


def trial_shapes(ports: Sequence[Port]) -> Iterator[Shapes]:
    """To be tried in turn until the model takes one. The first of several axes is taken for a batch, and stays 1."""
    yield (least := [_shape(port, 1) for port in ports])
    for size in _FREE_SIZES:
        shapes = [_shape(port, size) for port in ports]
        if shapes != least and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            yield shapes


def zeros(ports: Sequence[Port], shapes: Shapes) -> list[Array]:
    return [np.full(shape, port.only_value or 0, port.dtype.numpy) for port, shape in zip(ports, shapes, strict=True)]


def noise(ports: Sequence[Port], shapes: Shapes, seed: int) -> list[Array]:
    """Each seed has a range of its own. Bytes are taken for pixels; other integers are valid as indices and masks."""
    random = np.random.default_rng(seed)

    def values(dtype: ElementType, shape: tuple[int, ...]) -> Array:
        if dtype.is_float:
            return random.uniform(0, 2**seed, shape)
        return random.integers(127 >> seed if dtype.is_integer and dtype.size == 1 else 2, size=shape)

    return [
        np.full(shape, port.only_value, port.dtype.numpy)
        if port.only_value is not None
        else np.asarray(values(port.dtype, shape), port.dtype.numpy)
        for port, shape in zip(ports, shapes, strict=True)
    ]


def _shape(port: Port, size: int) -> tuple[int, ...]:
    free = [1 if axis == 0 and len(port.shape) > 1 else size for axis in range(len(port.shape))]
    return port.max_shape or tuple(other if dim is None else dim for dim, other in zip(port.shape, free, strict=True))
