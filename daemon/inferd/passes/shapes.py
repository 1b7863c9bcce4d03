"""The symbolic shapes of the graph that a pass is building, and the way back from a size to nodes."""

from functools import reduce

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.ops import BinaryFunction, Comparison
from inferd.graph.quantization import Array
from inferd.graph.sizes import Atom, Call, Expression, Function, Symbol, SymInt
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
    """Follows a node when it is asked about something that depends on it. Its conditions are those of such nodes."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self._builder = builder
        self._followed: set[Node] = set()
        #: Where each size was seen first.
        self._holders: dict[SymInt, Origin] = {}
        self._made: dict[SymInt, Size] = {}

    def shape(self, x: Tensor) -> SymShape:
        if x not in self._shapes and not x.is_fixed:
            self._follow(x)
        return super().shape(x)

    def values(self, x: Tensor) -> Array | None:
        if x not in self._values and is_followed(x):
            self._follow(x)
        return super().values(x)

    def size(self, size: SymInt) -> Size:
        """Adds the nodes that compute it."""
        if isinstance(size, int):
            return size
        if size not in self._made:
            self._made[size] = self._of_atom(size.atom) if size.atom else self._of_polynomial(size)
        return self._made[size]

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
                self.add(node)
                self._note_holders(node)

    def _is_waiting(self, x: Tensor) -> bool:
        node = self._builder.producer(x)
        return node is not None and node not in self._followed and (not x.is_fixed or is_followed(x))

    def _note_holders(self, node: Node) -> None:
        for x in node.outputs:
            for axis, size in enumerate(self._shapes.get(x, ())):
                self._holders.setdefault(size, Origin(x, axis))
            if x.dtype.is_integer and (values := self._values.get(x)) is not None:
                for position, size in enumerate(values.flat):
                    self._holders.setdefault(size, Origin(x, position, is_element=True))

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
        if holder := self._holders.get(Expression.of(atom)):
            return self._read(holder)
        builder, operands = self._builder, [self._tensor(operand) for operand in atom.operands]
        if atom.function in _ARITHMETIC:
            return builder.binary(_ARITHMETIC[atom.function], *operands)
        if atom.function in _TESTS:
            return builder.convert(self._test(_TESTS[atom.function], operands[0], 0), ElementType.INT64)
        if atom.function is Function.SELECT:
            return builder.add(ops.Where(), self._test(Comparison.NOT_EQUAL, operands[0], 0), *operands[1:])
        assert atom.function is Function.BROADCAST, "a truncated real number is an element of some tensor"
        return reduce(lambda a, b: builder.add(ops.Where(), self._test(Comparison.EQUAL, a, 1), b, a), operands)

    def _tensor(self, size: SymInt) -> Tensor:
        made = self.size(size)
        return made if isinstance(made, Tensor) else scalar(made, ElementType.INT64)

    def _test(self, comparison: Comparison, x: Tensor, number: int) -> Tensor:
        return self._builder.add(ops.Compare(comparison), x, self._tensor(number))
