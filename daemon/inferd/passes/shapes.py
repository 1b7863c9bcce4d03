"""Turns symbolic sizes back into the nodes that compute them."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from inferd.graph import ElementType, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import BinaryFunction, Comparison
from inferd.graph.sizes import Atom, Call, Expression, Function, Symbol, SymInt, equal, select
from inferd.graph.symbolic import Origin
from inferd.passes.lazy_shapes import LazyShapes, static_shape

_ARITHMETIC = {
    Function.MULTIPLY: BinaryFunction.MULTIPLY,
    Function.FLOOR_DIVIDE: BinaryFunction.FLOOR_DIVIDE,
    Function.MINIMUM: BinaryFunction.MINIMUM,
    Function.MAXIMUM: BinaryFunction.MAXIMUM,
}
_REAL_ARITHMETIC = {
    Function.REAL_ADD: ops.Binary(BinaryFunction.ADD),
    Function.REAL_SUBTRACT: ops.Binary(BinaryFunction.SUBTRACT),
    Function.REAL_MULTIPLY: ops.Binary(BinaryFunction.MULTIPLY),
    Function.REAL_DIVIDE: ops.Binary(BinaryFunction.DIVIDE),
    Function.REAL_FLOOR: ops.Unary(ops.UnaryFunction.FLOOR),
    Function.REAL_CEIL: ops.Unary(ops.UnaryFunction.CEIL),
}
#: Each of these functions converts to the type beside it.
_CONVERSIONS = {Function.TO_SINGLE: ElementType.FLOAT32, Function.TRUNCATE: ElementType.INT64}
_TESTS = {Function.IS_ZERO: Comparison.EQUAL, Function.IS_NEGATIVE: Comparison.LESS}


class BuilderShapes(LazyShapes):
    """Adds the nodes that compute symbolic sizes to a pass's builder.

    It computes each size once, from the sizes of the graph's inputs where that takes few nodes.
    """

    def __init__(self, builder: GraphBuilder, is_read_for_shape: Callable[[Tensor], bool] = lambda x: False) -> None:
        super().__init__(builder, is_read_for_shape)
        self._made: dict[SymInt, Size] = {}
        self._lists: dict[tuple[SymInt, ...], Tensor] = {}

    def reshape(self, x: Tensor, shape: Sequence[SymInt]) -> Tensor:
        """Reshapes `x` to a shape that has as many elements. The new node takes the place of a reshape before it."""
        before = self._builder.producer(x)
        if before and isinstance(before.op, ops.Reshape) and not self.can_reject(x):
            x = before.inputs[0]
        if x.is_fixed and all(isinstance(size, int) for size in shape):
            return self._builder.reshape(x, list(map(self.size, shape)))
        return x if self.has_shape(x, shape) else self._builder.add(ops.Reshape(), x, self.pack(shape))

    def pack(self, sizes: Sequence[SymInt]) -> Tensor:
        """Packs symbolic sizes into an int64 vector, as a shape operand takes them."""
        key = tuple(sizes)
        builder = self._builder
        if None not in (numbers := static_shape(key)):
            return Tensor.constant(np.array(numbers, np.int64))
        if key not in self._lists:
            if len(key) == 1:
                self._lists[key] = builder.reshape(self.tensor(key[0]), [1])
            else:
                self._lists[key] = builder.add(ops.Concat(0), *(self.pack([size]) for size in key))
        return self._lists[key]

    def tensor(self, size: SymInt) -> Tensor:
        """Returns the size as a scalar tensor, also if it is a number."""
        made = self.size(size)
        return made if isinstance(made, Tensor) else scalar(made, ElementType.INT64)

    def size(self, size: SymInt) -> Size:
        """Returns the size as a number or a scalar tensor, and adds the nodes that compute it."""
        if isinstance(size, int):
            return size
        pending = [size]  # sizes may be nested deeper than Python's calls
        while pending:
            if pending[-1] in self._made:
                pending.pop()
            elif missing := [part for part in self._parts(pending[-1]) if part not in self._made]:
                pending += missing
            else:
                self._make(pending.pop())
        return self._made[size]

    def _parts(self, size: Expression) -> list[Expression]:
        if size.atom is None:
            return [Expression.of(atom) for atoms in size.terms for atom in atoms]
        operands = size.atom.operands if isinstance(size.atom, Call) and size not in self._holders else ()
        return [operand for operand in operands if isinstance(operand, Expression)]

    def _make(self, size: Expression) -> None:
        made = self._made[size] = self._of_atom(size.atom) if size.atom else self._of_polynomial(size)
        is_plain = not isinstance(size.atom, Call) or size.atom.function is Function.TRUNCATE
        if not is_plain and isinstance(made, Tensor) and (node := self._builder.producer(made)):
            # Following its nodes might give the same size in another form.
            self._inferred.add(node)
            self._values[made] = np.array(size, object)

    def _read(self, origin: Origin) -> Size:
        builder = self._builder
        x = origin.tensor
        if not origin.is_element:
            return builder.size(x, origin.position)
        if x.rank:
            flat = builder.reshape(x, [len(x.integers() or ())])
            x = builder.add(ops.Gather(0), flat, scalar(origin.position, ElementType.INT64))
        return builder.convert(x, ElementType.INT64)

    def _of_polynomial(self, size: Expression) -> Size:
        compute = self._builder.compute_size
        terms = []
        for atoms, factor in size.terms.items():
            factors = [self.size(Expression.of(atom)) for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(factor)
            terms.append(reduce(lambda a, b: compute(BinaryFunction.MULTIPLY, a, b), factors))
        return reduce(lambda a, b: compute(BinaryFunction.ADD, a, b), terms)

    def _of_atom(self, atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return self._read(self.origins[atom])
        assert isinstance(atom, Call)
        builder = self._builder
        if holder := self._holders.get(Expression.of(atom)):
            return self._read(holder)
        if atom.function in _TESTS:
            return builder.convert(self._as_bool(Expression.of(atom)), ElementType.INT64)
        if atom.function is Function.SELECT:
            return builder.add(ops.Where(), self._as_bool(atom.operands[0]), *map(self.tensor, atom.operands[1:]))
        if atom.function is Function.BROADCAST:
            return self._broadcast(atom.operands)
        if atom.function is Function.TO_REAL:
            return builder.convert(self.tensor(atom.operands[0]), ElementType.FLOAT64)
        if atom.function in _CONVERSIONS:
            return builder.convert(self._real(atom.operands[0]), _CONVERSIONS[atom.function])
        if atom.function in _REAL_ARITHMETIC:
            return builder.add(_REAL_ARITHMETIC[atom.function], *map(self._real, atom.operands))
        operands = list(map(self.tensor, atom.operands))
        if atom.function is Function.FLOOR_DIVIDE and (is_zero := equal(atom.operands[1], 0)) != 0:
            # A selection may leave the quotient unused, so a divisor of 0 must not be an error.
            operands = [self.tensor(select(is_zero, *pair)) for pair in zip((0, 1), atom.operands, strict=True)]
        return builder.binary(_ARITHMETIC[atom.function], *operands)

    def _real(self, bits: SymInt) -> Tensor:
        """Returns the float64 scalar that these bits stand for."""
        if isinstance(bits, int):
            return Tensor.constant(np.int64(bits).view(np.float64))
        return self._builder.convert(self.tensor(bits), ElementType.FLOAT64)

    def _as_bool(self, condition: SymInt) -> Tensor:
        test = condition.atom if isinstance(condition, Expression) else None
        if isinstance(test, Call) and test.function in _TESTS:
            comparison = _TESTS[test.function]
            tested = test.operands[0]
        else:
            comparison = Comparison.NOT_EQUAL
            tested = condition
        return self._builder.add(ops.Compare(comparison), self.tensor(tested), self.tensor(0))

    def _broadcast(self, sizes: Sequence[SymInt]) -> Size:
        """Computes the broadcast of the sizes with `Broadcast` nodes.

        A later analysis finds the same expression in those, which it would not in a `Where`.
        """
        line = scalar(0, ElementType.BOOL)
        for size in sizes:
            line = self._builder.add(ops.Broadcast(), line, self.pack([size]))
        return self._builder.size(line, 0)
