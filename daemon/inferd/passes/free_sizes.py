"""Folds the arithmetic on free sizes: each is read once, from the first tensor that has it.

Exporters ask again and again for the shape of whatever is at hand. That keeps tensors alive for their shape alone, and
is all replayed for each new input shape. Here every free size gets a huge random number as its name, and each tensor a
stand-in with those numbers as its shape. The operations' own shape rules then show where a name comes out unchanged.

1. A list of sizes that are all known or named is made anew from the names' origins.
2. A reshape or broadcast to the shape that its input has is dropped, and a reshape states the sizes that it can.
"""

import random
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from inferd.graph import ElementType, Node, OperandError, Tensor, ops
from inferd.graph.builder import Size
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.shapes import Dim
from inferd.passes.context import Context

_SIZE_TYPES = (ElementType.INT32, ElementType.INT64)


def fold_free_sizes(context: Context, node: Node, operands: Sequence[Tensor]) -> Tensor | None:
    if len(node.outputs) > 1 or all(x.is_fixed and x not in context.memo for x in operands):
        return None
    builder, names = context.builder, _Names(context)
    (result,), stand_ins = builder.carry_over(node, operands), [*map(names.stand_in, operands)]
    if result.is_constant or not (probe := _probe(node.op, operands, stand_ins)):
        return result
    if isinstance(node.op, ops.Convert) and not names.fit(probe.known or (), result.real_type):
        probe = probe.with_shape(probe.shape)
    is_list = result.real_type in _SIZE_TYPES and result.rank < 2
    if is_list and probe.known and (sizes := names.sizes(probe.known, any_number=True)):
        listed = builder.pack(sizes) if result.rank else sizes[0]
        result = builder.convert(listed if isinstance(listed, Tensor) else Tensor.constant(listed), result.dtype)
    elif isinstance(node.op, ops.Reshape | ops.Broadcast) and not result.is_fixed:
        if probe.shape == stand_ins[0].shape:
            return operands[0]
        if isinstance(node.op, ops.Reshape) and (sizes := names.sizes(probe.shape)):
            result = builder.add(node.op, operands[0], builder.pack(sizes))
    names.stand_in(result, probe)
    return result


class _Names:
    """The memo holds each tensor's stand-in, and each name's origin."""

    def __init__(self, context: Context) -> None:
        self._builder, self._memo = context.builder, context.memo

    def stand_in(self, x: Tensor, probe: Tensor | None = None) -> Tensor:
        """A free size keeps its name from the probe, and else gets a new one."""
        if x.is_constant:
            return x
        if x not in self._memo:
            pairs = zip(x.shape, probe.shape if probe else x.shape, strict=True)
            shape = tuple(
                size if size is not None else name if name in self._memo else self._name(x) for size, name in pairs
            )
            self._memo[x] = x.with_shape(shape, probe.known if probe and x.is_fixed else None)
        return self._memo[x]

    def sizes(self, values: Sequence[Dim], any_number: bool = False) -> list[Size] | None:
        """None unless each is a name or a true number. A size that was computed from names is neither."""
        if not all(v is not None and (v in self._memo or any_number or v <= MAX_ELEMENTS) for v in values):
            return None
        return [self._size(value) if value in self._memo else value for value in values if value is not None]

    def fit(self, values: Sequence[Dim], dtype: ElementType) -> bool:
        """Whether a conversion to that type leaves them as they are."""
        numbers = (value for value in values if value is not None and value not in self._memo)
        return dtype in _SIZE_TYPES and all(dtype.limits[0] <= number <= dtype.limits[1] for number in numbers)

    def _name(self, origin: Tensor) -> int:
        name = random.Random(len(self._memo)).randrange(2**56, 2**60)
        self._memo[name] = origin
        return name

    def _size(self, name: int) -> Size:
        origin = self._memo[name]
        return self._builder.size(origin, self._memo[origin].shape.index(name))


def _probe(op: ops.Operation, operands: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Tensor | None:
    """What the shape rule makes of the stand-ins."""
    if isinstance(op, ops.Slice) and not all(bound.is_constant for bound in operands[1:]):
        return None  # its result is the smaller of two sizes, whichever that is
    if isinstance(op, ops.Broadcast) and None in (stand_ins[1].integers() or ()):
        return None  # the rule would let a name win, which may stand for 1
    if isinstance(op, ops.Range):
        stand_ins = [Tensor.constant(np.int64(x.known[0])) if x.known and x.known[0] else x for x in stand_ins]
    with suppress(OperandError):
        probe = op.infer(*stand_ins)
        known = _selected(op, stand_ins)
        return probe.with_shape(probe.shape, known) if known and probe.shape in ((), (len(known),)) else probe
    if isinstance(op, ops.Reshape):  # whether the sizes fit is known only for a request
        with suppress(OperandError):
            return op.infer(operands[0], stand_ins[1])
    return None


def _selected(op: ops.Operation, operands: Sequence[Tensor]) -> tuple[Dim, ...] | None:
    """Follows the tests with which exporters and readers replace a 0 or a -1 in a list of sizes."""
    is_equality = op == ops.Compare(ops.Comparison.EQUAL)
    if not (is_equality or isinstance(op, ops.Where)) or any(x.rank > 1 for x in operands):
        return None
    lists = [x.known or x.integers() or (None,) for x in operands]
    length = max(map(len, lists))
    rows = [[values[at % len(values)] for values in lists] for at in range(length)]
    return tuple(_equal(*row) if is_equality else _chosen(*row) for row in rows)


def _equal(left: Dim, right: Dim) -> Dim:
    if left is None or right is None:
        return None
    low, high = sorted((left, right))
    return int(low == high) if low == high or low < 0 or high <= MAX_ELEMENTS else None


def _chosen(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_true if condition or if_true == if_false else None if condition is None else if_false
