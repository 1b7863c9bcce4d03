"""Compiles symbolic sizes to the instructions of `csrc/sizes.c`."""

from collections.abc import Sequence
from functools import partial, reduce

from inferd.graph import ElementType, SymInt, sizes
from inferd_xnnpack.runtime.native import native

_LOWEST, _HIGHEST = ElementType.INT64.limits


class UnboundSizeError(Exception):
    """A size follows from no input's shape."""


class Registers:
    """Compiles one program's sizes, while it is linked. Every value is computed once.

    The first registers hold the symbols, in their order.
    """

    def __init__(self, symbols: Sequence[sizes.Symbol]) -> None:
        #: A constant's register starts with its value, and any other with 0.
        self.initial: list[int] = [0] * len(symbols)
        #: An instruction is a function, its target and up to three operands.
        self.instructions: list[tuple[int, ...]] = []
        self._of_atoms: dict[sizes.Atom, int] = {symbol: number for number, symbol in enumerate(symbols)}
        self._of_values: dict[SymInt, int] = {}
        self._of_instructions: dict[tuple[str, tuple[int, ...]], int] = {}

    def register_of(self, value: SymInt) -> int:
        """Returns the number of the value's register. Raises `UnboundSizeError` if a symbol in it has no register."""
        if value not in self._of_values:
            self._of_values[value] = self._allocate(value) if isinstance(value, int) else self._computed(value)
        return self._of_values[value]

    def _computed(self, value: sizes.Expression) -> int:
        self._add_atoms([atom for monomial in value.terms for atom in monomial])
        terms = []
        for monomial, factor in value.terms.items():
            factors = [self._of_atoms[atom] for atom in monomial]
            if factor != 1 or not factors:
                factors.append(self.register_of(factor))
            terms.append(reduce(partial(self._emit, "multiply"), factors))
        return reduce(partial(self._emit, "add"), terms)

    def _add_atoms(self, pending: list[sizes.Atom]) -> None:
        """Uses a stack and no recursion, since a chain of sizes can be as long as the graph."""
        while pending:
            atom = pending.pop()
            if atom in self._of_atoms:
                continue
            if not isinstance(atom, sizes.Call):
                raise UnboundSizeError
            expressions = (x for x in atom.operands if isinstance(x, sizes.Expression))
            needed = (inner for x in expressions for monomial in x.terms for inner in monomial)
            if missing := [inner for inner in needed if inner not in self._of_atoms]:
                pending += [atom, *missing]
            elif atom.function is sizes.Function.BROADCAST:
                self._of_atoms[atom] = reduce(partial(self._emit, atom.function), map(self.register_of, atom.operands))
            else:
                self._of_atoms[atom] = self._emit(atom.function, *map(self.register_of, atom.operands))

    def _emit(self, function: str, *operands: int) -> int:
        key = (function, operands)
        if key not in self._of_instructions:
            target = self._of_instructions[key] = self._allocate(0)
            self.instructions.append((getattr(native(), f"SIZE_{function.upper()}"), target, *operands))
        return self._of_instructions[key]

    def _allocate(self, value: int) -> int:
        self.initial.append(min(max(value, _LOWEST), _HIGHEST))
        return len(self.initial) - 1
