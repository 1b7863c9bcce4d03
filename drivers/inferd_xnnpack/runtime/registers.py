"""Compiles symbolic sizes to the instructions of `csrc/sizes.c`."""

from collections.abc import Sequence
from functools import partial, reduce

from inferd.graph import ElementType, SymInt, sizes
from inferd_xnnpack.runtime.native import native

_LOWEST, _HIGHEST = ElementType.INT64.limits


class UnboundSizeError(Exception):
    """A size follows from no input's shape."""


class Registers:
    """The first registers hold the symbols, in their order. Every value is computed once."""

    def __init__(self, symbols: Sequence[sizes.Symbol]) -> None:
        #: Those of constants are their values.
        self.initial: list[int] = [0] * len(symbols)
        #: Each is a function, its target and three operands.
        self.instructions: list[tuple[int, ...]] = []
        self._of_atoms: dict[sizes.Atom, int] = {symbol: number for number, symbol in enumerate(symbols)}
        self._of_values: dict[SymInt, int] = {}
        self._of_calls: dict[tuple[str, tuple[int, ...]], int] = {}

    def holding(self, value: SymInt) -> int:
        """The number of a register. Raises `UnboundSizeError` if the value needs a symbol that has none."""
        if value not in self._of_values:
            self._of_values[value] = self._new(value) if isinstance(value, int) else self._computed(value)
        return self._of_values[value]

    def _computed(self, value: sizes.Expression) -> int:
        self._add_atoms([atom for monomial in value.terms for atom in monomial])
        terms = []
        for monomial, factor in value.terms.items():
            factors = [self._of_atoms[atom] for atom in monomial]
            if factor != 1 or not factors:
                factors.append(self.holding(factor))
            terms.append(reduce(partial(self._call, "multiply"), factors))
        return reduce(partial(self._call, "add"), terms)

    def _add_atoms(self, pending: list[sizes.Atom]) -> None:
        """It does not recurse, since a chain of sizes can be as long as the graph."""
        while pending:
            atom = pending.pop()
            if atom in self._of_atoms:
                continue
            if not isinstance(atom, sizes.Call):
                raise UnboundSizeError
            operands = (x for x in atom.operands if isinstance(x, sizes.Expression))
            if missing := [a for x in operands for monomial in x.terms for a in monomial if a not in self._of_atoms]:
                pending += [atom, *missing]
            elif atom.function is sizes.Function.BROADCAST:
                self._of_atoms[atom] = reduce(partial(self._call, atom.function), map(self.holding, atom.operands))
            else:
                self._of_atoms[atom] = self._call(atom.function, *map(self.holding, atom.operands))

    def _call(self, function: str, *operands: int) -> int:
        if (key := (function, operands)) not in self._of_calls:
            target = self._of_calls[key] = self._new(0)
            self.instructions.append((getattr(native(), f"SIZE_{function.upper()}"), target, *operands))
        return self._of_calls[key]

    def _new(self, value: int) -> int:
        self.initial.append(min(max(value, _LOWEST), _HIGHEST))
        return len(self.initial) - 1
