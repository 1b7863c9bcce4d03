"""Arithmetic on shapes in which some sizes are unknown."""

import math
from collections.abc import Iterable, Sequence

from inferd.graph.errors import OperandError

#: None is a free dimension: its size depends on the request. The rank is always known.
Dim = int | None
Shape = tuple[Dim, ...]


def require(condition: object, message: str) -> None:
    if not condition:
        raise OperandError(message)


def format_shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def element_count(shape: Sequence[Dim]) -> Dim:
    if 0 in shape:
        return 0
    return None if None in shape else min_element_count(shape)


def min_element_count(shape: Sequence[Dim]) -> int:
    """Returns the number of elements, with each free dimension taken as 1."""
    return math.prod(dim for dim in shape if dim is not None)


def same_dim(first: Dim, second: Dim, what: str) -> Dim:
    """Returns what is known of two sizes that must be equal."""
    if first is not None and second is not None and first != second:
        raise OperandError(f"{what} differ: {first} and {second}")
    return second if first is None else first


def compatible(first: Shape, second: Shape) -> bool:
    """Returns whether one array could have both shapes."""
    for a, b in zip(first, second, strict=False):  # every input of every request passes here
        if a != b and a is not None and b is not None:
            return False
    return len(first) == len(second)


def common_shape(first: Shape, second: Shape) -> Shape:
    """Returns the most specific shape that fits arrays of either shape."""
    require(len(first) == len(second), f"{format_shape(first)} and {format_shape(second)} differ in rank")
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    for dims in zip(*padded, strict=True):
        sizes = set(dims) - {1, None}
        if len(sizes) > 1:
            raise OperandError(f"{' and '.join(map(format_shape, shapes))} do not broadcast")
        if sizes:
            result.append(sizes.pop())
        else:
            result.append(None if None in dims else 1)
    return tuple(result)


def positive_axis(axis: int, rank: int) -> int:
    """Returns the axis counted from the front, as operations count it. Formats count from either end."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def check_axes(axes: Sequence[int], rank: int) -> None:
    require(
        len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes),
        f"axes {list(axes)} are not distinct axes of rank {rank}",
    )


def inverse_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
