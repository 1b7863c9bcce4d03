"""Decision trees."""

from typing import TYPE_CHECKING, ClassVar

from inferd.graph.ops.base import Operation, require_float, require_indices, require_rank, require_same_type
from inferd.graph.ops.reductions import Reduction
from inferd.graph.shapes import min_element_count, require
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Node

_COST_OF_A_SPLIT = 8


class TreeEnsemble(Operation, frozen=True):
    """Sends each row of `x` down every tree, and combines the weights of the leaves that it reaches, in tree order.

    The other operands are constant tables, in which all trees share one numbering of nodes:

    - `roots` is [trees].
    - `features` is [nodes], and gives the column of `x` that each node reads.
    - `intervals` is [nodes, 2], and gives the lowest and the highest value that a node counts as inside.
    - `children` is [nodes, 3], and gives the next node for a value outside, a value inside, and NaN. A leaf is its own
      three children. Nodes may share a child.
    - `offsets` is [nodes + 1]. A leaf's entries in `targets` and `weights` run from its offset to the next one.

    Gives [rows, target_count]. A target for which a row reaches no weight is 0.
    """

    feature_level: ClassVar[int] = 5

    combine: Reduction
    target_count: int
    #: `x` must have at least this many columns.
    feature_count: int
    #: No path from a root to a leaf has more splits than this.
    depth: int

    def infer(
        self,
        x: Tensor,
        roots: Tensor,
        features: Tensor,
        intervals: Tensor,
        children: Tensor,
        offsets: Tensor,
        targets: Tensor,
        weights: Tensor,
    ) -> Tensor:
        require(self.combine in (Reduction.SUM, Reduction.MIN, Reduction.MAX), f"it takes no {self.combine}")
        require_rank(x, 2, "input")
        require_float(x)
        require_same_type(x, intervals, weights)
        for table in (roots, features, children, offsets, targets):
            require_indices(table)
        nodes = min_element_count(features.shape)
        shapes = (features.shape, intervals.shape, children.shape, offsets.shape, targets.shape)
        fitting = ((nodes,), (nodes, 2), (nodes, 3), (nodes + 1,), weights.shape)
        require(shapes == fitting and roots.rank == weights.rank == 1, "its tables do not fit each other")
        rows, columns = x.shape
        require(columns is None or columns >= self.feature_count, f"the trees read {self.feature_count} features")
        return Tensor(x.real_type, (rows, self.target_count))

    def work(self, node: "Node") -> int:
        x, roots, *_ = node.inputs
        return min_element_count((x.shape[0], *roots.shape)) * max(self.depth, 1) * _COST_OF_A_SPLIT
