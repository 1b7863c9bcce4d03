"""The symbolic shapes of the graph that a pass is building, and the way back from a size to nodes."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import BinaryFunction, Comparison
from inferd.graph.quantization import Array
from inferd.graph.shapes import Shape
from inferd.graph.sizes import Atom, Call, Expression, Function, Symbol, SymInt, atoms_in, bounds, equal, select
from inferd.graph.symbolic import Origin, SymbolicShapes
from inferd.graph.symbolic_rules import SymShape
from inferd.graph.symbolic_values import is_followed

_ARITHMETIC = {
    Function.MULTIPLY: BinaryFunction.MULTIPLY,
    Function.FLOOR_DIVIDE: BinaryFunction.FLOOR_DIVIDE,
    Function.MINIMUM: BinaryFunction.MINIMUM,
    Function.MAXIMUM: BinaryFunction.MAXIMUM,
}
_TESTS = {Function.IS_ZERO: Comparison.EQUAL, Function.IS_NEGATIVE: Comparison.LESS}


class BuilderShapes(SymbolicShapes):
    """Follows a node when it is asked about something that depends on it. Its conditions are those of such nodes.

    What it says relies on those conditions, so a pass must keep each node that `can_reject`, or one that does the same.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self._builder = builder
        self._followed: set[Node] = set()
        self._rejecting: set[Node] = set()
        self._checked: set[Tensor] = set()
        #: The elements of shape operands that depend on data, and the axes' symbols that stand for sizes made of them.
        self._unknown: dict[Tensor, list[SymInt]] = {}
        self._aliases: dict[SymInt, SymInt] = {}
        self._on_trial: Node | None = None
        #: For sizes that are easier to read than to compute, the first tensor that has them.
        self._holders: dict[SymInt, Origin] = {}
        self._made: dict[SymInt, Size] = {}
        self._lists: dict[tuple[SymInt, ...], Tensor] = {}

    def shape(self, x: Tensor) -> SymShape:
        if x not in self._shapes and not x.is_fixed:
            self._follow(x)
        return super().shape(x)

    def values(self, x: Tensor) -> Array | None:
        if x not in self._values and is_followed(x):
            self._follow(x)
        return super().values(x)

    def sizes_in(self, x: Tensor) -> list[SymInt]:
        """Elements that depend on data do not become `values`: sizes are to be read from shapes alone."""
        if x.is_constant or self.values(x) is not None:
            return super().sizes_in(x)
        if x not in self._unknown:
            self._unknown[x] = super().sizes_in(x)
            del self._values[x]
        return self._unknown[x]

    def can_reject(self, x: Tensor) -> bool:
        """Whether the node that makes the tensor may refuse sizes that those before it take."""
        self._follow(x)
        return self._builder.producer(x) in self._rejecting

    def is_checked(self, x: Tensor) -> bool:
        """Whether it holds sizes that have passed a node which can reject."""
        return self.values(x) is not None and x in self._checked

    def hide_if_rejecting(self, x: Tensor) -> None:
        """For a new tensor that is wanted only for its sizes. If its node can reject, they must be read from it."""
        node = self._builder.producer(x)
        if node is None or node in self._followed:
            return
        for operand in filter(self._is_waiting, node.inputs):
            self._follow(operand)
        self._on_trial = node
        self._follow(x)
        self._on_trial = None

    def require(self, holds: SymInt, node: Node) -> None:
        if bounds(holds)[0] >= 1:
            return
        self._rejecting.add(node)
        if node is not self._on_trial:
            super().require(holds, node)
            if isinstance(node.op, ops.Convolution | ops.Pool):  # no pass drops these
                _narrow(holds)

    def declare(self, x: Tensor, shape: Sequence[SymInt | None]) -> None:
        node = self._builder.producer(x)
        if node is self._on_trial and node in self._rejecting:
            shape = [None] * x.rank
        elif node and any(operand in self._unknown for operand in node.shape_operands):
            shape = [self._without_elements(size, Origin(x, axis)) for axis, size in enumerate(shape)]
        super().declare(x, shape)

    def reshape(self, x: Tensor, shape: Sequence[SymInt]) -> Tensor:
        """For a shape that has as many elements. It takes the place of a reshape before it."""
        before = self._builder.producer(x)
        if before and isinstance(before.op, ops.Reshape) and not self.can_reject(x):
            x = before.inputs[0]
        if x.is_fixed and all(isinstance(size, int) for size in shape):
            return self._builder.reshape(x, list(map(self.size, shape)))
        return x if self.has_shape(x, shape) else self._builder.add(ops.Reshape(), x, self.pack(shape))

    def has_shape(self, x: Tensor, shape: Sequence[SymInt]) -> bool:
        """Whether it has those sizes, and states each that is a number."""
        return self.shape(x) == tuple(shape) and x.shape == stated(shape)

    def pack(self, sizes: Sequence[SymInt]) -> Tensor:
        """A shape operand."""
        key, builder = tuple(sizes), self._builder
        if None not in (numbers := stated(key)):
            return Tensor.constant(np.array(numbers, np.int64))
        if key not in self._lists:
            if len(key) == 1:
                self._lists[key] = builder.reshape(self.tensor(key[0]), [1])
            else:
                self._lists[key] = builder.add(ops.Concat(0), *(self.pack([size]) for size in key))
        return self._lists[key]

    def tensor(self, size: SymInt) -> Tensor:
        """A scalar."""
        made = self.size(size)
        return made if isinstance(made, Tensor) else scalar(made, ElementType.INT64)

    def size(self, size: SymInt) -> Size:
        """Adds the nodes that compute it."""
        if isinstance(size, int):
            return size
        if size not in self._made:
            made = self._made[size] = self._of_atom(size.atom) if size.atom else self._of_polynomial(size)
            is_plain = not isinstance(size.atom, Call) or size.atom.function is Function.TRUNCATE
            if not is_plain and isinstance(made, Tensor) and (node := self._builder.producer(made)):
                # Following its nodes might give the same size in another form.
                self._followed.add(node)
                self._values[made] = np.array(size, object)
        return self._made[size]

    def _without_elements(self, size: SymInt | None, axis: Origin) -> SymInt | None:
        symbols = (atom for atom in atoms_in([size or 0]) if isinstance(atom, Symbol))
        if size is None or not any(self.origins[symbol].is_element for symbol in symbols):
            return size
        if size not in self._aliases:
            self._aliases[size] = self._symbol(axis)
        return self._aliases[size]

    def _follow(self, x: Tensor) -> None:
        pending = [x]
        while pending:
            node = self._builder.producer(pending[-1])
            if node is None or node in self._followed:
                pending.pop()
            elif waiting := [operand for operand in node.inputs if self._is_waiting(operand)]:
                pending += reversed(waiting)
            else:
                self._followed.add(node)
                if not self._checked.isdisjoint(node.inputs):  # without its reader, a check would go
                    self._rejecting.add(node)
                self.add(node)
                if node in self._rejecting and self._values.get(node.outputs[0]) is not None:
                    self._checked.add(node.output)
                self._note_holders(node)

    def _is_waiting(self, x: Tensor) -> bool:
        node = self._builder.producer(x)
        return node is not None and node not in self._followed and (not x.is_fixed or is_followed(x))

    def _note_holders(self, node: Node) -> None:
        x = node.outputs[0]
        if isinstance(node.op, ops.Convert) and x.dtype.is_integer and (values := self._values.get(x)) is not None:
            for position, size in enumerate(values.flat):
                if _is_call(size, Function.TRUNCATE):
                    self._holders.setdefault(size, Origin(x, position, is_element=True))
        elif isinstance(node.op, ops.Convolution | ops.Pool | ops.Reshape):
            intricate = Function.FLOOR_DIVIDE if isinstance(node.op, ops.Reshape) else Function.SELECT
            for axis, size in enumerate(self._shapes.get(x, ())):
                if _is_call(size, intricate) and size not in self.shape(node.inputs[0]):
                    self._holders.setdefault(size, Origin(x, axis))

    def _read(self, origin: Origin) -> Size:
        builder, x = self._builder, origin.tensor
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
            factors = [self.size(Expression.of(atom)) for atom in atoms] + [factor] * (factor != 1 or not atoms)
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
            return builder.convert(self._truth(Expression.of(atom)), ElementType.INT64)
        if atom.function is Function.SELECT:
            return builder.add(ops.Where(), self._truth(atom.operands[0]), *map(self.tensor, atom.operands[1:]))
        if atom.function is Function.BROADCAST:
            return self._broadcast(atom.operands)
        operands = list(map(self.tensor, atom.operands))
        if atom.function is Function.FLOOR_DIVIDE and (is_zero := equal(atom.operands[1], 0)) != 0:
            # A selection may leave the quotient unused, so a divisor of 0 must not be an error.
            operands = [self.tensor(select(is_zero, *pair)) for pair in zip((0, 1), atom.operands, strict=True)]
        return builder.binary(_ARITHMETIC[atom.function], *operands)

    def _truth(self, condition: SymInt) -> Tensor:
        test = condition.atom if isinstance(condition, Expression) else None
        if isinstance(test, Call) and test.function in _TESTS:
            comparison, tested = _TESTS[test.function], test.operands[0]
        else:
            comparison, tested = Comparison.NOT_EQUAL, condition
        return self._builder.add(ops.Compare(comparison), self.tensor(tested), self.tensor(0))

    def _broadcast(self, sizes: Sequence[SymInt]) -> Size:
        """A later analysis sees the same size in this, which it would not in a selection."""
        line = scalar(0, ElementType.BOOL)
        for size in sizes:
            line = self._builder.add(ops.Broadcast(), line, self.pack([size]))
        return self._builder.size(line, 0)


def stated(shape: Sequence[SymInt]) -> Shape:
    """As a tensor has it."""
    return tuple(size if isinstance(size, int) else None for size in shape)


def _is_call(size: SymInt, function: Function) -> bool:
    return isinstance(size, Expression) and isinstance(size.atom, Call) and size.atom.function is function


def _narrow(holds: SymInt) -> None:
    """From a condition such as `a + 2 >= 3`, learns the atom's lower bound."""
    test = fails.atom if isinstance(fails := 1 - holds, Expression) else None
    if not (isinstance(test, Call) and test.function is Function.IS_NEGATIVE):
        return
    (slack,) = test.operands
    assert isinstance(slack, Expression)
    (atoms, factor), *others = (term for term in slack.terms.items() if term[0])
    if len(atoms) == 1 and factor > 0 and not others:
        atoms[0].low = max(atoms[0].low, min(-(slack.terms.get((), 0) // factor), atoms[0].high))
