"""The table that says, for each operation, when the driver refuses it and which launches compute it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from inferd.graph import Node, ops
from inferd_opencl.lowering.encodings import can_hold, is_plain_integer

#: Such a function takes the operation, the lowered graph and the node. For a layer it also takes the epilogue.
Lower = Callable[..., None]
Refusal = Callable[[Any, Node], str | None]
_Lower = TypeVar("_Lower", bound=Lower)


class Lowering(NamedTuple):
    """How one kind of operation becomes launches, and which of its nodes the driver takes."""

    lower: Lower
    refusal: Refusal
    #: Whether it takes plain 8-bit integers. They are held as floats, so arithmetic on them would not wrap round.
    takes_integers: bool


LOWERINGS: dict[type[ops.Operation], Lowering] = {}


def lowering(
    *kinds: type[ops.Operation], refusal: Refusal = lambda op, node: None, takes_integers: bool = False
) -> Callable[[_Lower], _Lower]:
    def register(lower: _Lower) -> _Lower:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(lower, refusal, takes_integers)))
        return lower

    return register


def refuse(node: Node) -> str | None:
    op = node.op
    if (entry := LOWERINGS.get(type(op))) is None:
        return f"it has no {op.label}"
    if reason := entry.refusal(op, node):
        return reason
    data = [x for position, x in enumerate(node.inputs) if position not in op.shape_operands and not x.is_constant]
    for tensor in (*data, *node.outputs):
        if not can_hold(tensor) or (is_plain_integer(tensor) and not entry.takes_integers):
            return f"it has no {op.label} of {tensor.encoding}"
    return None
