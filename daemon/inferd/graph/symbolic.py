"""The shape of every tensor in a graph, as expressions in the sizes of its inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inferd.graph import ops, sizes
from inferd.graph.enums import ElementType
from inferd.graph.graph import Graph, Node
from inferd.graph.ops.window import axis_padding
from inferd.graph.quantization import Array
from inferd.graph.sizes import Atom, Expression, Symbol, SymInt
from inferd.graph.symbolic_rules import Span, SymShape, shape_of_result, slice_spans
from inferd.graph.symbolic_values import values_of_constant, values_of_result
from inferd.graph.tensor import Tensor


class Condition(NamedTuple):
    """A requirement that a node has of sizes. The node rejects a request for whose sizes `holds` is 0."""

    holds: SymInt
    node: Node


class Origin(NamedTuple):
    """Where a symbol's value is found: in the size of a tensor's axis, or else in one of its elements."""

    tensor: Tensor
    position: int
    is_element: bool = False


class SymbolicShapes:
    """Symbolic shape inference over nodes that are added in topological order.

    Nothing is assumed: the expressions are exact for every request that meets the conditions, and one that does not
    would be rejected anyway. A size that no rule gives, such as one that depends on data, gets a symbol of its own.

    Queries may add symbols, so an instance belongs to one thread. Only it and the shape rules write its fields.
    """

    def __init__(self, graph: Graph | None = None) -> None:
        self.origins: dict[Symbol, Origin] = {}
        #: The conditions are in the order of their nodes. Each may rely on those before it.
        self.conditions: list[Condition] = []
        #: This has the minimum and the maximum of each tensor of indices. They hold only if the tensor is not empty.
        self.extremes: dict[Tensor, tuple[SymInt, SymInt]] = {}
        self._shapes: dict[Tensor, SymShape] = {}
        self._values: dict[Tensor, Array | None] = {}
        self._required: set[SymInt] = set()
        self._non_negative: set[SymInt] = set()
        for x in graph.inputs if graph else ():
            self.shape(x)
        for node in graph.nodes if graph else ():
            self.add(node)

    def shape(self, x: Tensor) -> SymShape:
        """Returns the shape.

        A tensor that no added node has made is an input, and gets a symbol for each free dimension.
        """
        if x.is_fixed:
            return x.fixed_shape
        if x not in self._shapes:
            self.declare(x, [None] * x.rank)
        return self._shapes[x]

    def count(self, x: Tensor) -> SymInt:
        return sizes.product(self.shape(x))

    def declare(self, x: Tensor, shape: Sequence[SymInt | None]) -> None:
        """States the free dimensions of a tensor that has not been seen yet. Each None gets a new symbol."""
        if x.is_fixed:
            return
        declared: list[SymInt] = []
        for axis, (dim, size) in enumerate(zip(x.shape, shape, strict=True)):
            given = size if dim is None else dim
            declared.append(self._symbol(Origin(x, axis)) if given is None else given)
        self._shapes[x] = tuple(declared)
        self._non_negative.update(self._shapes[x])

    def values(self, x: Tensor) -> Array | None:
        """Returns the symbolic elements of a small tensor that follows from sizes and constants, or else None.

        The array holds objects. A float is held as its bits.
        """
        if x.is_constant and x not in self._values:
            self._values[x] = values_of_constant(x)
        return self._values.get(x)

    def sizes_in(self, x: Tensor) -> list[SymInt]:
        """Returns the elements of a shape operand. Those that depend on data get new symbols."""
        if x.is_constant:
            return list(x.value.ravel().tolist())
        values = self.values(x)
        if values is None:
            known = x.integers() or ()
            listed = [self._symbol(Origin(x, at, True)) if size is None else size for at, size in enumerate(known)]
            values = self._values[x] = np.array(listed, object).reshape(x.fixed_shape)
        return list(values.flat)

    def add(self, node: Node) -> None:
        if not all(x.is_fixed for x in node.tensors) or not all(x.is_constant for x in node.shape_operands):
            shape = shape_of_result(self, node)
            for output in node.outputs:
                self.declare(output, [None] * output.rank if shape is None else shape)
        if len(node.outputs) == 1 and (values := values_of_result(self, node)) is not None:
            self._values[node.output] = values

    def spans(self, node: Node) -> dict[int, Span]:
        """Returns the first position and the length along each axis that a slice cuts.

        The slice must have been added.
        """
        return slice_spans(self, node)

    def padding(self, x: Tensor, window: ops.Window, kernel: Sequence[int]) -> list[tuple[SymInt, SymInt]]:
        """Returns the padding before and after the height and the width of an image, as `Window.resolve` gives it."""
        return [axis_padding(window, axis, self.shape(x)[axis + 1], kernel[axis]) for axis in (0, 1)]

    def require(self, holds: SymInt, node: Node) -> None:
        if sizes.bounds(holds)[0] < 1 and holds not in self._required:
            self._required.add(holds)
            self.conditions.append(Condition(holds, node))

    def is_negative(self, x: SymInt) -> SymInt:
        """Returns the condition `x < 0`. Unlike `sizes.less`, it knows that no tensor's size is negative."""
        if isinstance(x, int):
            return int(x < 0)
        is_sum_of_products = all(k > 0 and all(map(self._is_non_negative, atoms)) for atoms, k in x.terms.items())
        return 0 if is_sum_of_products or x in self._non_negative else sizes.less(x, 0)

    def _is_non_negative(self, atom: Atom) -> bool:
        return atom.low >= 0 or Expression.of(atom) in self._non_negative

    def _symbol(self, origin: Origin) -> Expression:
        name = f"s{len(self.origins)}"
        symbol = Symbol(name, *ElementType.INT64.limits) if origin.is_element else Symbol(name)
        self.origins[symbol] = origin
        return Expression.of(symbol)
