"""Operations that take positions from a tensor. An index that is out of range is an error."""

from typing import TYPE_CHECKING

from inferd.graph.ops.base import require_indices
from inferd.graph.ops.movement import Movement
from inferd.graph.ops.reductions import Reduction
from inferd.graph.shapes import Shape, check_axes, compatible, min_element_count, require
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Node


class Indexed(Movement, frozen=True, kw_only=True):
    """An operation that reads or writes its first operand at the indices in its second."""

    #: If this is set, a negative index counts from the end. Otherwise it is out of range.
    wrap_negative: bool = True

    def valid_indices(self, size: int) -> range:
        """Returns the indices that are in range for an axis of that size."""
        return range(-size if self.wrap_negative else 0, size)

    def work(self, node: "Node") -> int:
        return min_element_count(node.output.shape)


class Gather(Indexed, frozen=True):
    """Replaces `axis` by the axes of the indices."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        check_axes([self.axis], x.rank)
        require_indices(indices)
        positions = indices.integers()
        known = None
        if x.known and x.rank == 1 and positions:
            valid = self.valid_indices(len(x.known))
            known = tuple(x.known[at] if at is not None and at in valid else None for at in positions)
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]), known)


class GatherElements(Indexed, frozen=True):
    """Gives a tensor of the indices' shape. Each element comes from its own position, except along `axis`."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        check_axes([self.axis], x.rank)
        require_indices(indices)
        require(indices.rank == x.rank, "input and indices differ in rank")
        for axis, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
            fits = axis == self.axis or size is None or wanted is None or wanted <= size
            require(fits, f"the indices are larger than the input on axis {axis}")
        return x.with_shape(indices.shape)


def _addressed_shape(x: Tensor, indices: Tensor) -> Shape:
    require_indices(indices)
    depth = indices.shape[-1] if indices.rank else None
    require(depth is not None and 0 < depth <= x.rank, "the last axis of the indices must hold a position")
    return (*indices.shape[:-1], *x.shape[depth:])


class GatherNd(Indexed, frozen=True):
    """Gathers slices of the input. The last axis of the indices holds a position in the input's leading axes."""

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.with_shape(_addressed_shape(x, indices))


class ScatterNd(Indexed, frozen=True):
    """Copies the input, with updates at the positions that `GatherNd` would read. A position's last update wins."""

    #: If given, every update is combined with what is there instead.
    combine: Reduction | None = None

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        require(updates.encoding == x.encoding, "input and updates differ in type")
        require(compatible(updates.shape, _addressed_shape(x, indices)), "the updates do not fit the indices")
        require(not (self.combine and x.quantization), "it cannot combine quantised elements")
        require(self.combine is not Reduction.MEAN, "it takes no mean")
        return x.with_shape(x.shape)
