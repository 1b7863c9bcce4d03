"""The table that says, for each operation, when the driver refuses it and which launches compute it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from inferd.graph import ElementType, Node, ops
from inferd_opencl.lowering.encodings import can_hold, fits_int32, is_plain_integer
from inferd_opencl.runtime.values import is_wide_integer

#: Such a function takes the operation, the lowered graph and the node. For a layer it also takes the `FusedLayer`.
Lower = Callable[..., None]
Refusal = Callable[[Any, Node], str | None]
_Lower = TypeVar("_Lower", bound=Lower)


class Lowering(NamedTuple):
    """How one kind of operation becomes launches, and which of its nodes the driver takes."""

    lower: Lower
    refusal: Refusal
    #: It takes plain integers of these types.
    integers: Collection[ElementType]


LOWERINGS: dict[type[ops.Operation], Lowering] = {}


def lowering(
    *kinds: type[ops.Operation], refusal: Refusal = lambda op, node: None, integers: Collection[ElementType] = ()
) -> Callable[[_Lower], _Lower]:
    def register(lower: _Lower) -> _Lower:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(lower, refusal, integers)))
        return lower

    return register


def refuse(node: Node) -> str | None:
    op = node.op
    if (entry := LOWERINGS.get(type(op))) is None:
        return f"it has no {op.label}"
    if reason := entry.refusal(op, node):
        return reason
    data = [x for position, x in enumerate(node.inputs) if position not in op.shape_operands]
    if any(x.is_constant and is_wide_integer(x) and not fits_int32(x.value) for x in data):
        return "a constant does not fit 32 bits"
    for tensor in (*(x for x in data if not x.is_constant), *node.outputs):
        if not can_hold(tensor) or (is_plain_integer(tensor) and tensor.dtype not in entry.integers):
            return f"it has no {op.label} of {tensor.encoding}"
    return None
