"""What every reader needs: constants from bytes, and errors that name the operator."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from inferd.graph import Array, ElementType
from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from inferd.graph.limits import MAX_ELEMENTS, MAX_NAME_LENGTH, MAX_RANK
from inferd.graph.shapes import format_shape


@contextmanager
def error_context(operator: str, node: str = "") -> Iterator[None]:
    """Puts the file's own names for an operator and its node into the errors of its lowering."""
    node = node[:MAX_NAME_LENGTH]
    try:
        yield
    except OperandError as error:
        raise OperandError(f"{operator} {node!r}: {error}" if node else f"{operator}: {error}") from None
    except UnsupportedError as error:
        features = (f"{operator} with {feature}" for feature in error.features)
        raise UnsupportedError(*features, node=error.node or node) from None


def checked_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor has rank {len(shape)}, over the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ModelError(f"corrupt file: a tensor has the shape {format_shape(shape)}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelError(f"a tensor has the shape {format_shape(shape)}, over the limit of {MAX_ELEMENTS} elements")
    return shape


def array_from(data: memoryview | bytes, dtype: ElementType, shape: Sequence[int]) -> Array:
    """Returns the start of `data` as an array, with no copy. Raises `ModelError` if `data` is too short."""
    count = math.prod(checked_sizes(shape))
    if len(data) < count * dtype.size:
        raise ModelError(
            f"truncated or corrupt file: {dtype}{format_shape(shape)} needs {count * dtype.size} bytes "
            f"and has {len(data)}"
        )
    return np.frombuffer(data, dtype.numpy, count).reshape(shape)
