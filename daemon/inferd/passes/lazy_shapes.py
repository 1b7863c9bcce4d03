"""Tracks the symbolic shapes of the graph that a pass is building, and the nodes that it must keep for them to hold."""

from collections.abc import Callable, Sequence

from inferd.graph import ElementType, GraphBuilder, Node, Tensor, ops
from inferd.graph.quantization import Array
from inferd.graph.shapes import Shape
from inferd.graph.sizes import Call, Expression, Function, Symbol, SymInt, atoms_in, bounds
from inferd.graph.symbolic import Origin, SymbolicShapes
from inferd.graph.symbolic_rules import SymShape
from inferd.graph.symbolic_values import is_tracked


class LazyShapes(SymbolicShapes):
    """Infers the shapes of a builder's nodes on demand: only those that a query depends on have their rules applied.

    Its answers rely on the conditions of those nodes, so a pass must keep each node that `can_reject`, or one that does
    the same. If such a node's result is read only for its shape, the sizes are hidden behind new symbols, which keeps
    it alive.

    Queries change it, so it belongs to the one pass that owns the builder.
    """

    def __init__(self, builder: GraphBuilder, is_read_for_shape: Callable[[Tensor], bool] = lambda x: False) -> None:
        super().__init__()
        self._builder = builder
        self._is_read_for_shape = is_read_for_shape
        self._inferred: set[Node] = set()
        self._rejecting: set[Node] = set()
        self._checked: set[Tensor] = set()
        #: Each shape operand that depends on data has a symbol for each such element.
        self._unknown: dict[Tensor, list[SymInt]] = {}
        #: A size that is made of such elements is replaced by a symbol for the first axis that has it.
        self._aliases: dict[SymInt, SymInt] = {}
        #: Some sizes are easier to read than to compute. This has the first tensor that holds each.
        self._holders: dict[SymInt, Origin] = {}

    def shape(self, x: Tensor) -> SymShape:
        if x not in self._shapes and not x.is_fixed:
            self._infer(x)
        return super().shape(x)

    def values(self, x: Tensor) -> Array | None:
        if x not in self._values and is_tracked(x):
            self._infer(x)
        return super().values(x)

    def sizes_in(self, x: Tensor) -> list[SymInt]:
        """Returns the elements of a shape operand.

        Those that depend on data do not become `values`, since sizes are to be read from shapes alone.
        """
        if x.is_constant or self.values(x) is not None:
            return super().sizes_in(x)
        if x not in self._unknown:
            self._unknown[x] = super().sizes_in(x)
            del self._values[x]
        return self._unknown[x]

    def can_reject(self, x: Tensor) -> bool:
        """Returns whether the node that makes the tensor may refuse sizes that those before it take."""
        self._infer(x)
        return self._builder.producer(x) in self._rejecting

    def is_checked(self, x: Tensor) -> bool:
        """Returns whether `x` holds sizes that have passed through a node which can reject a request."""
        return self.values(x) is not None and x in self._checked

    def has_shape(self, x: Tensor, shape: Sequence[SymInt]) -> bool:
        """Returns whether `x` has that symbolic shape, and has each size that is a number in its static shape too."""
        return self.shape(x) == tuple(shape) and x.shape == static_shape(shape)

    def covers(self, x: Tensor, other: Tensor) -> bool:
        """Returns whether `other` broadcasts to the shape of `x` for all sizes, and its node can be dropped."""
        if other.rank > x.rank or self.can_reject(other):
            return False
        return all(size == 1 or size == self.shape(x)[axis] for axis, size in enumerate(self.shape(other), -other.rank))

    def require(self, holds: SymInt, node: Node) -> None:
        if bounds(holds)[0] >= 1:
            return
        self._rejecting.add(node)
        if not self._is_hidden(node):
            super().require(holds, node)
            if isinstance(node.op, ops.Convolution | ops.Pool):  # no pass drops these
                _raise_lower_bound(holds)

    def declare(self, x: Tensor, shape: Sequence[SymInt | None]) -> None:
        node = self._builder.producer(x)
        if node and self._is_hidden(node):
            shape = [None] * x.rank
        elif node and any(operand in self._unknown for operand in node.shape_operands):
            shape = [self._without_elements(size, Origin(x, axis)) for axis, size in enumerate(shape)]
        super().declare(x, shape)

    def _is_hidden(self, node: Node) -> bool:
        # `BuilderShapes` computes the size of a broadcast with such a node, and another node has tested those sizes.
        is_broadcast = isinstance(node.op, ops.Broadcast)
        only_computes_size = is_broadcast and node.output.dtype is ElementType.BOOL and node.output.rank == 1
        return node in self._rejecting and not only_computes_size and self._is_read_for_shape(node.outputs[0])

    def _without_elements(self, size: SymInt | None, axis: Origin) -> SymInt | None:
        symbols = (atom for atom in atoms_in([size or 0]) if isinstance(atom, Symbol))
        if size is None or not any(self.origins[symbol].is_element for symbol in symbols):
            return size
        if size not in self._aliases:
            self._aliases[size] = self._symbol(axis)
        return self._aliases[size]

    def _infer(self, x: Tensor) -> None:
        pending = [x]
        while pending:
            node = self._builder.producer(pending[-1])
            if node is None or node in self._inferred:
                pending.pop()
            elif waiting := [operand for operand in node.inputs if self._is_waiting(operand)]:
                pending += reversed(waiting)
            else:
                self._inferred.add(node)
                if not self._checked.isdisjoint(node.inputs):  # without its reader, a check would go
                    self._rejecting.add(node)
                self.add(node)
                if node in self._rejecting and self._values.get(node.outputs[0]) is not None:
                    self._checked.add(node.output)
                self._note_holders(node)

    def _is_waiting(self, x: Tensor) -> bool:
        node = self._builder.producer(x)
        return node is not None and node not in self._inferred and (not x.is_fixed or is_tracked(x))

    def _note_holders(self, node: Node) -> None:
        x = node.outputs[0]
        if isinstance(node.op, ops.Convert) and x.dtype.is_integer and (values := self._values.get(x)) is not None:
            for position, size in enumerate(values.flat):
                if _is_call(size, Function.TRUNCATE):
                    self._holders.setdefault(size, Origin(x, position, is_element=True))
        elif isinstance(node.op, ops.Convolution | ops.Pool | ops.Reshape):
            costly = Function.FLOOR_DIVIDE if isinstance(node.op, ops.Reshape) else Function.SELECT
            for axis, size in enumerate(self._shapes.get(x, ())):
                if _is_call(size, costly) and size not in self.shape(node.inputs[0]):
                    self._holders.setdefault(size, Origin(x, axis))


def static_shape(shape: Sequence[SymInt]) -> Shape:
    """Returns the shape as a `Tensor` has it, with None for each size that is not a number."""
    return tuple(size if isinstance(size, int) else None for size in shape)


def _is_call(size: SymInt, function: Function) -> bool:
    return isinstance(size, Expression) and isinstance(size.atom, Call) and size.atom.function is function


def _raise_lower_bound(holds: SymInt) -> None:
    """Raises an atom's lower bound to what a condition such as `a + 2 >= 3` implies."""
    fails = 1 - holds
    test = fails.atom if isinstance(fails, Expression) else None
    if not (isinstance(test, Call) and test.function is Function.IS_NEGATIVE):
        return
    (slack,) = test.operands
    assert isinstance(slack, Expression)
    (atoms, factor), *others = (term for term in slack.terms.items() if term[0])
    if len(atoms) == 1 and factor > 0 and not others:
        (atom,) = atoms
        implied_low = -(slack.terms.get((), 0) // factor)
        atom.low = max(atom.low, min(implied_low, atom.high))
