"""Says in the file's own names why a model has rejected a request's sizes.

It works from the conditions that the sizes must meet. A limit is stated only if every size beyond it is proved to
break one of them, and the limit itself breaks none.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from inferd.graph import Node, ops, sizes
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.model import Port, Signature
from inferd.graph.sizes import Atom, Expression, Symbol, SymInt
from inferd.graph.symbolic import SymbolicShapes
from inferd.planning.plan import Plan

#: A search that needs more proofs gives up, so that a bad request never holds a worker for long.
_MAX_PROOFS = 100
_MAX_AXES_SHOWN = 4


class _Axis(NamedTuple):
    """A free axis of an input or of the state."""

    symbol: Symbol
    port: Port
    #: The tensor's position among the plan's inputs.
    position: int
    number: int
    is_state: bool

    @property
    def name(self) -> str:
        return self.port.axis_name(self.number)

    @property
    def owner(self) -> str:
        return f"the state {self.port.name}" if self.is_state else self.port.name


class _Condition(NamedTuple):
    """What a node requires of the sizes. `holds` is an expression in `symbols` that is 0 if it is broken."""

    holds: SymInt
    node: Node
    symbols: frozenset[Atom]


#: For each symbol, its value or a symbol with narrower bounds.
_Ranges = Mapping[Symbol, SymInt]


class SizeRules:
    """The conditions of one method that follow from the shapes of its inputs and its state alone.

    Those inside branches and loops are left out, since a request may never reach them.
    """

    def __init__(self, signature: Signature, plan: Plan) -> None:
        known = SymbolicShapes()
        kept = {each.port.name: each.port for each in signature.kept}
        state = zip(signature.state, plan.inputs[len(signature.inputs) :], strict=True)
        ports = [*signature.inputs, *(kept.get(name) or Port.of(name, tensor) for name, tensor in state)]
        self._axes = [
            _Axis(size.atom, port, position, number, position >= len(signature.inputs))
            for position, (port, tensor) in enumerate(zip(ports, plan.inputs, strict=True))
            for number, size in enumerate(known.shape(tensor))
            if isinstance(size, Expression) and isinstance(size.atom, Symbol)
        ]
        # Each step has its own copy of the shape arithmetic.
        for node in {node.outputs: node for step in plan.steps for node in step.graph.nodes}.values():
            known.add(node)
        given = {axis.symbol for axis in self._axes}
        conditions = (_Condition(holds, node, _symbols_in(holds)) for holds, node in known.conditions)
        self._conditions = [each for each in conditions if each.symbols and each.symbols <= given]

    def why_rejected(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """Returns None if the shapes break no condition. They are those of the inputs, and then those of the state."""
        given = {axis.symbol: shapes[axis.position][axis.number] for axis in self._axes}
        results = sizes.evaluate([each.holds for each in self._conditions], given)
        broken = next((each for each, holds in zip(self._conditions, results, strict=True) if not holds), None)
        if not broken:
            return None
        reason = _Rejection(self._axes, self._conditions, given, broken).reason()
        return f"{reason} ({broken.node.op.message})" if isinstance(broken.node.op, ops.Check) else reason


class _Rejection:
    """One request, and the first condition that it breaks."""

    def __init__(
        self, axes: list[_Axis], conditions: list[_Condition], given: dict[Symbol, int], broken: _Condition
    ) -> None:
        self._conditions = conditions
        self._given = given
        self._broken = broken
        alike = defaultdict(list)
        for axis in axes:
            alike[axis.name, given[axis.symbol]].append(axis)
        #: Axes of one name and size move together. These are the groups that the broken condition reads.
        self._groups = [group for group in alike.values() if self._read(group)]

    def reason(self) -> str:
        suspects = {axis.symbol for group in self._groups for axis in group}
        # A condition that reads further axes may fail for their sake, and hide the limit.
        among_suspects = [each for each in self._conditions if each.symbols <= suspects]
        for conditions in (self._conditions, among_suspects):
            for group in self._groups:
                if limit := self._limit(group, _reading(group, conditions)):
                    return limit
        return self._mismatch(among_suspects)

    def _read(self, group: list[_Axis]) -> list[_Axis]:
        return [axis for axis in group if axis.symbol in self._broken.symbols]

    def _sizes_text(self, groups: list[list[_Axis]]) -> str:
        axes = (self._read(group)[0] for group in groups)
        return _listed(f"{axis.name} of {axis.owner} is {self._given[axis.symbol]}" for axis in axes)

    def _limit(self, group: list[_Axis], conditions: list[SymInt]) -> str | None:
        size = self._given[group[0].symbol]
        for is_upper, end, other_end in ((True, MAX_ELEMENTS, 1), (False, min(size, 1), MAX_ELEMENTS)):
            if _first_not_refuted(conditions, _symbols(group), size, end, self._given) is not None:
                continue
            if limit := self._nearest(group, conditions, other_end):
                return self._explained_limit(group, conditions, limit, is_upper)
        return None

    def _nearest(self, group: list[_Axis], conditions: list[SymInt], end: int) -> int | None:
        """The first size on the way to `end` that meets the conditions, with the other axes as they are."""
        moved = _symbols(group)
        found = _first_not_refuted(conditions, moved, self._given[moved[0]], end, self._given)
        is_met = found is not None and all(sizes.evaluate(conditions, self._given | dict.fromkeys(moved, found)))
        return found if is_met else None

    def _explained_limit(self, group: list[_Axis], conditions: list[SymInt], limit: int, is_upper: bool) -> str | None:
        """Says what the limit depends on. Returns None if it is only another axis's size that must be matched."""
        first = limit + 1 if is_upper else limit - 1
        end = MAX_ELEMENTS if is_upper else min(first, 1)
        others = [each for each in self._groups if each is not group]
        anything = {symbol: _between(min(size, 1), MAX_ELEMENTS) for symbol, size in self._given.items()}

        def holds_for(axes: list[_Axis], held: Iterable[list[_Axis]]) -> bool:
            # An axis that is held may still move the same way, as the length of a cache does beside a new piece's.
            present = {axis.symbol: self._given[axis.symbol] for each in held for axis in each}
            ranges = {at: _between(size, MAX_ELEMENTS if is_upper else min(size, 1)) for at, size in present.items()}
            return _first_not_refuted(conditions, _symbols(axes), first, end, anything | ranges) is None

        read = self._read(group)
        choices = [*([axis] for axis in read[:_MAX_AXES_SHOWN]), read]
        axes = next((choice for choice in choices if holds_for(choice, others)), None)
        if not axes:
            return None
        for other in tuple(others):
            rest = [each for each in others if each is not other]
            if holds_for(axes, rest):
                others = rest

        return self._sentence(axes, limit, is_upper, others)

    def _sentence(self, axes: list[_Axis], limit: int, is_upper: bool, held: list[list[_Axis]]) -> str:
        first = axes[0]
        each = " in each" if len(axes) > 1 else ""
        is_outgrown = is_upper and first.is_state
        subject = "the sequence is too long to go on" if is_outgrown else _listed(axis.owner for axis in axes)
        size = f"{first.name} is {self._given[first.symbol]}{each}"
        bound = f"{'at most' if is_upper else 'at least'} {limit}{each}"
        proviso = f" when {self._sizes_text(held)}" if held else ""
        return f"{subject}: {size}, and this model takes {bound}{proviso}"

    def _mismatch(self, among_suspects: list[_Condition]) -> str:
        node = self._broken.node
        place = f"node {node.name!r} ({node.op.label})" if node.name else f"an operation ({node.op.label})"
        if len(self._groups) > 1:
            return f"{self._sizes_text(self._groups)}, which do not fit each other at {place}"
        conditions = [each.holds for each in among_suspects]
        nearest = [str(size) for end in (1, MAX_ELEMENTS) if (size := self._nearest(self._groups[0], conditions, end))]
        advice = f"; {' or '.join(dict.fromkeys(nearest))} would" if nearest else ""
        axis = self._read(self._groups[0])[0]
        return f"{axis.owner}: {axis.name} is {self._given[axis.symbol]}, which does not fit {place}{advice}"


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    more = len(texts) - _MAX_AXES_SHOWN
    return " and ".join([*texts[:_MAX_AXES_SHOWN], f"{more} more"] if more > 0 else texts)


def _symbols(axes: Iterable[_Axis]) -> list[Symbol]:
    return [axis.symbol for axis in axes]


def _symbols_in(x: SymInt) -> frozenset[Atom]:
    return frozenset(atom for atom in sizes.atoms_in([x]) if isinstance(atom, Symbol))


def _reading(group: list[_Axis], conditions: list[_Condition]) -> list[SymInt]:
    symbols = set(_symbols(group))
    return [each.holds for each in conditions if not each.symbols.isdisjoint(symbols)]


def _between(one: int, other: int) -> SymInt:
    return one if one == other else Expression.of(Symbol("size", min(one, other), max(one, other)))


def _first_not_refuted(
    conditions: list[SymInt], moved: list[Symbol], start: int, end: int, rest: _Ranges
) -> int | None:
    """The first size from `start` to `end` that is not proved to break a condition, or None if they all are."""

    def are_refuted(first: int, last: int) -> bool:
        narrowed = sizes.substitute(conditions, {**rest, **dict.fromkeys(moved, _between(first, last))})
        return any(sizes.bounds(holds)[1] < 1 for holds in narrowed)

    if are_refuted(start, end):
        return None
    direction = 1 if end > start else -1
    width = 1
    for _ in range(_MAX_PROOFS):
        width = min(width, abs(end - start) + 1)
        last = start + direction * (width - 1)
        if are_refuted(start, last):
            if last == end:
                return None
            start = last + direction
            width *= 2
        elif width == 1:
            break
        else:
            width //= 2
    return start
