"""Symbolic integers: sizes as expressions in symbols whose values come with a request.

An expression is a polynomial in atoms. An atom is a symbol, or a call of a function such as `min`. Expressions have one
normal form, so two that compare equal are equal for all values. Two that differ may still be equal.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from inferd.graph.limits import MAX_ELEMENTS

#: A product with more terms or a higher degree is not multiplied out, so that no file can make it explode.
_MAX_TERMS = 64
_MAX_DEGREE = 16
#: A broadcast of more sizes stays nested.
_MAX_PARTS = 16
#: A bound beyond this counts as unbounded.
_MAX_BOUND = 2**200

_serials = itertools.count()


class Function(enum.StrEnum):
    """The functions that a `Call` can apply.

    A boolean is 0 or 1, and a real number is held as the bits of a float64.
    """

    MULTIPLY = "multiply"
    FLOOR_DIVIDE = "floor_divide"  # it gives 0 for a divisor of 0
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    BROADCAST = "broadcast"  # the first operand that is not 1
    IS_ZERO = "is_zero"
    IS_NEGATIVE = "is_negative"
    SELECT = "select"
    TO_REAL = "to_real"
    TRUNCATE = "truncate"  # it gives 0 for a real number that no int64 holds
    TO_SINGLE = "to_single"
    REAL_ADD = "real_add"
    REAL_SUBTRACT = "real_subtract"
    REAL_MULTIPLY = "real_multiply"
    REAL_DIVIDE = "real_divide"
    REAL_FLOOR = "real_floor"
    REAL_CEIL = "real_ceil"


#: A minimum is concave, and a maximum is convex.
_CONVEXITY = {Function.MINIMUM: -1, Function.MAXIMUM: 1}


class Atom:
    """An indivisible factor of an expression, which is equal only to itself.

    Its value lies between `low` and `high`, and its operands have lower serials. The owner of its symbols may narrow
    the bounds. Expressions made from then on hold only within the new ones.
    """

    __slots__ = ("__weakref__", "high", "low", "serial")

    def __init__(self, low: int, high: int) -> None:
        self.low = max(low, -_MAX_BOUND)
        self.high = min(high, _MAX_BOUND)
        self.serial = next(_serials)


class Symbol(Atom):
    """An integer whose value comes with a request, such as a free dimension of an input."""

    __slots__ = ("name",)

    def __init__(self, name: str, low: int = 0, high: int = MAX_ELEMENTS) -> None:
        super().__init__(low, high)
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """A function applied to symbolic integers, such as `min(a, b)`. Equal calls are one object."""

    __slots__ = ("function", "operands")

    def __init__(self, function: Function, operands: tuple[SymInt, ...], low: int, high: int) -> None:
        super().__init__(low, high)
        self.function = function
        self.operands = operands

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.operands))})"


#: A monomial is a product of atoms, sorted by their serials.
Monomial = tuple[Atom, ...]


class Expression:
    """An immutable polynomial in atoms. It is never a constant: arithmetic that leaves no atom gives an `int`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @classmethod
    def of(cls, atom: Atom) -> Expression:
        return cls({(atom,): 1})

    @property
    def low(self) -> int:
        return bounds(self)[0]

    @property
    def high(self) -> int:
        return bounds(self)[1]

    @property
    def atom(self) -> Atom | None:
        """Returns the atom, if the expression is no more than that."""
        (monomial, factor), *others = self.terms.items()
        return monomial[0] if factor == len(monomial) == 1 and not others else None

    def __repr__(self) -> str:
        products = []
        for atoms, factor in self.terms.items():
            shown = atoms if atoms and factor == 1 else (factor, *atoms)
            products.append("*".join(map(str, shown)))
        return " + ".join(products)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: SymInt) -> SymInt:
        if other == 0:
            return self
        total = _total([*self.terms.items(), *_terms(other).items()])
        return total if isinstance(other, int) else _cancel_min_against_max(total)

    def __neg__(self) -> SymInt:
        return self * -1

    def __sub__(self, other: SymInt) -> SymInt:
        return self + -other

    def __rsub__(self, other: int) -> SymInt:
        return -self + other

    def __mul__(self, other: SymInt) -> SymInt:
        if isinstance(other, int):
            if other == 0:
                return 0
            return self if other == 1 else Expression({atoms: k * other for atoms, k in self.terms.items()})
        ours = self.terms
        theirs = _terms(other)
        degree = max(map(len, ours)) + max(map(len, theirs))
        if len(ours) * len(theirs) > _MAX_TERMS or degree > _MAX_DEGREE:
            return _call(Function.MULTIPLY, _ordered([self, other]), *_range_of_product(bounds(self), bounds(other)))
        return _total((_joined(a, b), j * k) for a, j in ours.items() for b, k in theirs.items())

    def __floordiv__(self, other: SymInt) -> SymInt:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> SymInt:
        return floor_divide(other, self)

    def __mod__(self, other: SymInt) -> SymInt:
        return self - self // other * other

    def __rmod__(self, other: int) -> SymInt:
        return other - other // self * self

    __radd__ = __add__
    __rmul__ = __mul__


SymInt: TypeAlias = int | Expression

_calls: WeakValueDictionary[tuple[Function, tuple[SymInt, ...]], Call] = WeakValueDictionary()


def bounds(x: SymInt) -> tuple[int, int]:
    if isinstance(x, int):
        return x, x
    low = high = 0
    for monomial, factor in x.terms.items():
        term_low, term_high = _range_of_term(monomial, factor)
        low += term_low
        high += term_high
    if low < 0:
        low = max(low, _min_of_rising_quadratic(x, low))
    return low, high


def product(factors: Iterable[SymInt]) -> SymInt:
    result: SymInt = 1
    number = 1
    for factor in factors:
        if isinstance(factor, int):
            number *= factor
        else:
            result = result * factor
    return result * number


def floor_divide(x: SymInt, divisor: SymInt) -> SymInt:
    """Returns `x // divisor`. The result is valid only where the divisor is not 0."""
    if isinstance(divisor, Expression):
        quotient = _exact_quotient(x, divisor)
        if quotient is not None:
            return quotient
        largest = max(map(abs, bounds(x)))
        is_non_negative = min(bounds(x)[0], divisor.low) >= 0
        return _call(Function.FLOOR_DIVIDE, (x, divisor), 0 if is_non_negative else -largest, largest)
    if isinstance(x, int) or divisor == 0:
        return divisor and x // divisor
    if divisor < 0:
        return floor_divide(-x, -divisor)
    whole = _total((atoms, k // divisor) for atoms, k in x.terms.items() if k % divisor == 0 or not atoms)
    rest = x - whole * divisor
    low, high = (end // divisor for end in bounds(rest))
    return whole + _call(Function.FLOOR_DIVIDE, (rest, divisor), low, high)


def minimum(a: SymInt, b: SymInt) -> SymInt:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    return _call(Function.MINIMUM, _ordered([a, b]), *map(min, bounds(a), bounds(b)))


def maximum(a: SymInt, b: SymInt) -> SymInt:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    return _call(Function.MAXIMUM, _ordered([a, b]), *map(max, bounds(a), bounds(b)))


def broadcast(sizes: Iterable[SymInt]) -> SymInt:
    """Returns the size that these broadcast to. The result is valid only where those that are not 1 are equal."""
    operands = set(sizes) - {1}
    parts = {part for size in operands for part in broadcast_parts(size)}
    parts = parts if len(parts) <= _MAX_PARTS else operands
    fixed = [part for part in parts if isinstance(part, int)]
    if fixed:
        return fixed[0]
    if len(parts) < 2:
        return next(iter(parts), 1)
    return _call(Function.BROADCAST, _ordered(parts), 0, MAX_ELEMENTS)


def equal(a: SymInt, b: SymInt) -> SymInt:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    low, high = bounds(difference)
    if not low <= 0 <= high:
        return 0
    if high - low == 1:
        return 1 - difference if low == 0 else 1 + difference
    if len(difference.terms) == 1:  # a product is 0 if a factor is
        factors = {atom for atoms in difference.terms for atom in atoms if atom.low <= 0 <= atom.high}
        difference = Expression({tuple(sorted(factors, key=_serial)): 1})
    is_positive = difference.terms[max(difference.terms, key=_monomial_order)] > 0
    return _call(Function.IS_ZERO, (difference if is_positive else -difference,), 0, 1)


def less(a: SymInt, b: SymInt) -> SymInt:
    difference = a - b
    low, high = bounds(difference)
    return _call(Function.IS_NEGATIVE, (difference,), int(high < 0), int(low < 0))


def at_least(a: SymInt, b: SymInt) -> SymInt:
    return 1 - less(a, b)


def select(condition: SymInt, if_true: SymInt, if_false: SymInt) -> SymInt:
    if isinstance(condition, int) or if_true == if_false:
        return if_true if condition else if_false
    if condition.terms.get(()) == 1 and bounds(condition) == (0, 1) and len(condition.terms) == 2:
        condition, if_true, if_false = 1 - condition, if_false, if_true
    test = condition.atom if isinstance(condition, Expression) else None
    if isinstance(test, Call) and test.function is Function.IS_ZERO:
        (tested,) = test.operands
        # Where the tested value is 0, so are its multiples, and then both choices are equal.
        if isinstance(tested, Expression) and _exact_quotient(if_false - if_true, tested) is not None:
            return if_false
        # What broadcasts with 0 gives 0.
        if if_false == tested and set(broadcast_parts(tested)) <= set(broadcast_parts(if_true)):
            return if_false
    lows, highs = zip(bounds(if_true), bounds(if_false), strict=True)
    return _call(Function.SELECT, (condition, if_true, if_false), min(lows), max(highs))


def real_call(function: Function, *operands: SymInt) -> SymInt:
    """Applies one of the functions that take or give real numbers."""
    numbers = [operand for operand in operands if isinstance(operand, int)]
    if len(numbers) == len(operands):
        return _FUNCTIONS[function](*numbers)
    return _call(function, operands, -(2**63), 2**63 - 1)


def bits_of_real(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def atoms_in(expressions: Iterable[SymInt]) -> list[Atom]:
    """Returns all that they depend on, each after its operands."""
    found: set[Atom] = set()
    pending = list(expressions)
    while pending:
        for atom in itertools.chain.from_iterable(_terms(pending.pop())):
            if atom not in found:
                found.add(atom)
                pending += atom.operands if isinstance(atom, Call) else ()
    return sorted(found, key=_serial)


def evaluate(expressions: Iterable[SymInt], symbols: Mapping[Symbol, int]) -> list[int]:
    """Computes the expressions for these values of their symbols. Raises `KeyError` for a symbol that has none."""
    expressions = list(expressions)
    values: dict[Atom, int] = {}

    def value_of(x: SymInt) -> int:
        return sum(k * math.prod(values[atom] for atom in atoms) for atoms, k in _terms(x).items())

    for atom in atoms_in(expressions):
        if isinstance(atom, Call):
            values[atom] = _FUNCTIONS[atom.function](*map(value_of, atom.operands))
        elif isinstance(atom, Symbol):
            values[atom] = symbols[atom]
    return [value_of(x) for x in expressions]


def substitute(expressions: Iterable[SymInt], symbols: Mapping[Symbol, SymInt]) -> list[SymInt]:
    """Replaces each symbol, and simplifies by the new bounds. The results are exact wherever broadcasts are valid."""
    expressions = list(expressions)
    values: dict[Atom, SymInt] = {}

    def value_of(x: SymInt) -> SymInt:
        return sum(product([k, *(values[atom] for atom in atoms)]) for atoms, k in _terms(x).items())

    for atom in atoms_in(expressions):
        if isinstance(atom, Call):
            make = _CONSTRUCTORS.get(atom.function) or partial(real_call, atom.function)
            values[atom] = make(*map(value_of, atom.operands))
        elif isinstance(atom, Symbol):
            values[atom] = symbols[atom]
    return [value_of(x) for x in expressions]


_CONSTRUCTORS: dict[Function, Callable[..., SymInt]] = {
    Function.MULTIPLY: operator.mul,
    Function.FLOOR_DIVIDE: floor_divide,
    Function.MINIMUM: minimum,
    Function.MAXIMUM: maximum,
    Function.BROADCAST: lambda *sizes: next((size for size in sizes if bounds(size)[0] > 1), None) or broadcast(sizes),
    Function.IS_ZERO: lambda x: equal(x, 0),
    Function.IS_NEGATIVE: lambda x: less(x, 0),
    Function.SELECT: select,
}


def _real(bits: int) -> np.float64:
    return np.int64(bits).view(np.float64)


def _on_reals(function: Callable[..., np.floating]) -> Callable[..., int]:
    def on_bits(*operands: int) -> int:
        with np.errstate(all="ignore"):
            return bits_of_real(float(function(*map(_real, operands))))

    return on_bits


_FUNCTIONS: dict[Function, Callable[..., int]] = {
    Function.MULTIPLY: lambda a, b: min(max(a * b, -_MAX_BOUND), _MAX_BOUND),
    Function.FLOOR_DIVIDE: lambda x, divisor: divisor and x // divisor,
    Function.MINIMUM: min,
    Function.MAXIMUM: max,
    Function.BROADCAST: lambda *sizes: next((size for size in sizes if size != 1), 1),
    Function.IS_ZERO: lambda x: int(x == 0),
    Function.IS_NEGATIVE: lambda x: int(x < 0),
    Function.SELECT: lambda condition, if_true, if_false: if_true if condition else if_false,
    Function.TO_REAL: lambda x: bits_of_real(float(x)),
    Function.TRUNCATE: lambda bits: int(_real(bits)) if abs(_real(bits)) < 2**63 else 0,
    Function.TO_SINGLE: _on_reals(np.float32),
    Function.REAL_ADD: _on_reals(operator.add),
    Function.REAL_SUBTRACT: _on_reals(operator.sub),
    Function.REAL_MULTIPLY: _on_reals(operator.mul),
    Function.REAL_DIVIDE: _on_reals(operator.truediv),
    Function.REAL_FLOOR: _on_reals(np.floor),
    Function.REAL_CEIL: _on_reals(np.ceil),
}


def _call(function: Function, operands: tuple[SymInt, ...], low: int, high: int) -> SymInt:
    if low == high:
        return low
    call = _calls.get((function, operands))
    if call is None:
        call = _calls[function, operands] = Call(function, operands, low, high)
    return Expression.of(call)


def _terms(x: SymInt) -> Mapping[Monomial, int]:
    return {(): x} if isinstance(x, int) else x.terms


def _total(terms: Iterable[tuple[Monomial, int]]) -> SymInt:
    sums: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        sums[monomial] += factor
    kept = {monomial: factor for monomial, factor in sums.items() if factor}
    return Expression(kept) if any(kept) else kept.get((), 0)


def _serial(atom: Atom) -> int:
    return atom.serial


def _joined(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=_serial)) if a and b else a or b


def _monomial_order(monomial: Monomial) -> tuple[int, ...]:
    """Returns a sort key for monomials whose order multiplication keeps, as long division needs."""
    return len(monomial), *map(_serial, reversed(monomial))


def _ordered(operands: Iterable[SymInt]) -> tuple[SymInt, ...]:
    return tuple(sorted(operands, key=lambda x: sorted((_monomial_order(atoms), k) for atoms, k in _terms(x).items())))


def _exact_quotient(x: SymInt, divisor: Expression) -> SymInt | None:
    leading = max(divisor.terms, key=_monomial_order)
    quotient: SymInt = 0
    for _ in range(_MAX_TERMS):
        if isinstance(x, int):
            return None if x else quotient
        first = max(x.terms, key=_monomial_order)
        factor, remainder = divmod(x.terms[first], divisor.terms[leading])
        if remainder or any(first.count(atom) < leading.count(atom) for atom in leading):
            return None
        rest = list(first)
        for atom in leading:
            rest.remove(atom)
        term = _total([(tuple(rest), factor)])
        quotient += term
        x -= term * divisor
    return None


def _cancel_min_against_max(x: SymInt) -> SymInt:
    """Cancels minima against maxima whose operands are equally far apart, as `min(a, b) + max(a, b)` is `a + b`."""
    groups: dict[frozenset[SymInt], list[tuple[Call, int]]] = defaultdict(list)
    linear_terms = [(atoms[0], k) for atoms, k in _terms(x).items() if len(atoms) == 1]
    min_max_terms = [(atom, k) for atom, k in linear_terms if isinstance(atom, Call) and atom.function in _CONVEXITY]
    if len(min_max_terms) < 2:
        return x
    for atom, k in min_max_terms:
        gap = _unsimplified_sum(atom.operands[0], -atom.operands[1])
        groups[frozenset((gap, -gap))].append((atom, k))
    for group in groups.values():
        if sum(_CONVEXITY[atom.function] * k for atom, k in group) == 0:
            # Each minimum or maximum is the mean of its operands, plus or minus half of their distance.
            # The distances cancel.
            doubled = _unsimplified_sum(*(k * operand for atom, k in group for operand in atom.operands))
            halved = _total((atoms, k // 2) for atoms, k in _terms(doubled).items())
            x = _unsimplified_sum(x, halved, _total(((atom,), -k) for atom, k in group))
    return x


def _unsimplified_sum(*parts: SymInt) -> SymInt:
    return _total(term for part in parts for term in _terms(part).items())


def _min_of_rising_quadratic(x: Expression, otherwise: int) -> int:
    """Returns a tighter lower bound for a quadratic that only rises from its atoms' lower bounds, or else `otherwise`.

    Such a quadratic has its minimum at those bounds, as `2 * a * a - a` has from 1 on.
    """
    if max(map(len, x.terms)) != 2 or any(k < 0 for atoms, k in x.terms.items() if len(atoms) == 2):
        return otherwise
    slopes: dict[Atom, int] = defaultdict(int)
    for atoms, k in x.terms.items():
        for at, atom in enumerate(atoms):
            slopes[atom] += k * (atoms[1 - at].low if len(atoms) == 2 else 1)
    if min(slopes.values()) < 0:
        return otherwise
    return sum(k * math.prod(atom.low for atom in atoms) for atoms, k in x.terms.items())


def broadcast_parts(size: SymInt) -> tuple[SymInt, ...]:
    """Returns the sizes that were broadcast to give this one, or else itself."""
    atom = size.atom if isinstance(size, Expression) else None
    return atom.operands if isinstance(atom, Call) and atom.function is Function.BROADCAST else (size,)


def _range_of_product(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = [left * right for left in a for right in b]
    return min(corners), max(corners)


def _range_of_term(monomial: Monomial, factor: int) -> tuple[int, int]:
    result = factor, factor
    for atom in monomial:
        result = _range_of_product(result, (atom.low, atom.high))
    return result
