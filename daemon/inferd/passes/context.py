"""What a pass is, and what it can see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inferd.graph import Graph, GraphBuilder, Node, Tensor
from inferd.graph.builder import Evaluator


@dataclass(frozen=True)
class Context:
    #: The graph before the pass.
    graph: Graph
    #: The graph after it, so far.
    builder: GraphBuilder
    evaluate: Evaluator

    def sole_producer(self, node: Node, operands: Sequence[Tensor], position: int) -> Node | None:
        """The new node that makes an operand, unless something else reads that too: it would then run twice."""
        is_shared = self.graph.use_counts[node.inputs[position]] > 1
        return None if is_shared else self.builder.producer(operands[position])


#: Is shown each old node with its operands in the new graph, and returns what replaces its output, or None to keep it.
Pass = Callable[[Context, Node, Sequence[Tensor]], Tensor | None]
