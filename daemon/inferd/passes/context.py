"""What a pass is, and what it can see."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from inferd.graph import Graph, GraphBuilder, Node, Tensor, ops, whole_ranges
from inferd.graph.builder import Evaluator
from inferd.graph.shapes import Dim
from inferd.passes.shapes import BuilderShapes


@dataclass(frozen=True)
class Context:
    """What one pass sees while it rewrites one graph or body.

    The pass reads the old graph, and adds the nodes of the new one to the builder. It alone changes the builder,
    `memo` and `read_for_shape`. The analyses are made on first use.
    """

    #: This is the old graph, as it was before the pass.
    graph: Graph
    #: This holds the new graph, as far as the pass has come.
    builder: GraphBuilder
    evaluate: Evaluator
    #: The pass may keep here whatever it wants to remember about this graph.
    memo: dict[Hashable, Tensor] = field(default_factory=dict)
    #: For a body, this is the context of the graph around it.
    outer: "Context | None" = None

    def without_negative_zero(self, x: Tensor) -> Tensor:
        """Turns -0 into 0 in floats that stand in for integers.

        It adds a node only in a model that could tell them apart.
        """
        return self.builder.binary(ops.BinaryFunction.ADD, x, 0) if self._reads_signs_of_zero else x

    def shows_sign_of_zero(self, x: Tensor) -> bool:
        """Returns whether a later node might tell -0 from 0 in this tensor of the old graph."""
        return self._reads_signs_of_zero and (self.outer is not None or x in self._before_sign_readers)

    @cached_property
    def _before_sign_readers(self) -> set[Tensor]:
        found: set[Tensor] = set()
        for node in reversed(self.graph.nodes):
            if _reads_sign_of_zero(node) or not found.isdisjoint(node.outputs):
                found.update(node.inputs)
        return found

    @cached_property
    def shapes(self) -> BuilderShapes:
        """Returns the symbolic shapes of the new graph, which has a pass's operands and the tensors that it adds."""
        return BuilderShapes(self.builder, lambda x: x in self.read_for_shape)

    @cached_property
    def read_for_shape(self) -> set[Tensor]:
        """Returns the tensors whose elements no output needs. A pass that replaces one may add the new one."""
        needed = set(self.graph.outputs)
        for node in reversed(self.graph.nodes):
            if not (needed.isdisjoint(node.outputs) or isinstance(node.op, ops.ShapeOf)):
                needed.update(node.inputs)
        return self.graph.producers.keys() - needed

    @cached_property
    def read_outside(self) -> set[Tensor]:
        """Returns the tensors of the old graph that are outputs or that control flow reads. A pass sees neither use."""
        captured = (x for node in self.graph.nodes if isinstance(node.op, ops.ControlFlow) for x in node.inputs)
        return {*self.graph.outputs, *captured}

    @cached_property
    def concatenated(self) -> set[Tensor]:
        """Returns the tensors of the old graph that are parts of a concatenation."""
        return {x for node in self.graph.nodes if isinstance(node.op, ops.Concat) for x in node.inputs}

    @cached_property
    def row_widths(self) -> dict[Tensor, Dim]:
        """Returns the size that each product in the old graph demands of its first operand's last axis."""
        axes = {ops.Matmul: -2, ops.FullyConnected: -1}
        products = (node for node in self.graph.nodes if type(node.op) in axes)
        return {node.inputs[0]: node.inputs[1].shape[axes[type(node.op)]] for node in products}

    @cached_property
    def whole_ranges(self) -> dict[Tensor, ops.Bounds]:
        """Returns the bounds of the old graph's float tensors that hold only whole numbers."""
        return whole_ranges(self.graph)

    @cached_property
    def _reads_signs_of_zero(self) -> bool:
        return self.outer._reads_signs_of_zero if self.outer else any(map(_reads_sign_of_zero, self.graph.nodes))

    def sole_producer(self, node: Node, operands: Sequence[Tensor], position: int) -> Node | None:
        """Returns the new node that makes an operand, unless something else reads that too: it would then run twice."""
        is_shared = self.graph.use_counts[node.inputs[position]] > 1
        return None if is_shared else self.builder.producer(operands[position])

    def layer_before(
        self, node: Node, operands: Sequence[Tensor], position: int
    ) -> tuple[Node | None, Callable[[Tensor], Tensor]]:
        """Returns an operand's sole producer, looking through a reshape, and a function that reshapes likewise."""
        before = self.sole_producer(node, operands, position)
        if not (before and isinstance(before.op, ops.Reshape)):
            return before, lambda result: result
        x, shape = before.inputs
        old = self.graph.producers[node.inputs[position]]
        # A reshape that the old graph lacks comes from an earlier fusion, and is all that reads its input.
        layer = self.sole_producer(old, [x], 0) if isinstance(old.op, ops.Reshape) else self.builder.producer(x)
        return layer, lambda result: self.builder.add(ops.Reshape(), result, shape)


def _reads_sign_of_zero(node: Node) -> bool:
    if node.op.label in ("divide", "floor_divide"):
        return not node.inputs[1].is_constant
    inner = (inner for body in node.bodies for inner in body.nodes)
    return node.op.label in ("atan2", "rsqrt", "power", "bitcast") or any(map(_reads_sign_of_zero, inner))


#: A pass is called with each old node and its operands in the new graph. It returns what replaces the node's output, or
#: None to keep the node. It is not called for control flow, but runs on the bodies.
Pass = Callable[[Context, Node, Sequence[Tensor]], Tensor | None]
