"""The table that says, for each operation, when one of our kernels takes it and how it is added to a program."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from inferd.graph import ElementType, Node, Tensor, ops
from inferd_xnnpack.runtime.builder import ProgramBuilder

#: This equals the constant in `interface.h`.
MAX_RANK = 8
NIBBLE_TYPES = (ElementType.INT4, ElementType.UINT4)
INDEX_TYPES = (ElementType.INT64, ElementType.INT32, ElementType.INT16, ElementType.INT8, ElementType.UINT8)
OUT_OF_RANGE = "index {value} is out of range for a size of {size}"

#: Each of these functions takes the node's operation first, so that it can name its type.
Add = Callable[[Any, ProgramBuilder, Node], None]
Predicate = Callable[[Any, Node], bool]
_Add = TypeVar("_Add", bound=Add)


class Kernel(NamedTuple):
    """One of our own kernels: how to add it to a program, and which nodes it takes."""

    add: Add
    takes: Predicate
    #: Whether the kernel is right for NaN and infinities, or declines them itself. Its operands then need no checks.
    is_exact: bool


KERNELS: dict[type[ops.Operation], Kernel] = {}


def kernel(
    *kinds: type[ops.Operation], takes: Predicate = lambda op, node: True, is_exact: bool = True
) -> Callable[[_Add], _Add]:
    def register(add: _Add) -> _Add:
        KERNELS.update(dict.fromkeys(kinds, Kernel(add, takes, is_exact)))
        return add

    return register


def kernel_for(node: Node) -> Kernel | None:
    entry = KERNELS.get(type(node.op))
    if entry is None or any(x.rank > MAX_RANK for x in node.tensors):
        return None
    return entry if entry.takes(node.op, node) else None


def are_floats(*tensors: Tensor) -> bool:
    return all(x.dtype is ElementType.FLOAT32 for x in tensors)
