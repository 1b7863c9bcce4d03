"""Operations that find positions by the values at them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from inferd.graph.enums import ElementType
from inferd.graph.ops.base import Operation, require_float, require_indices, require_rank, sizes_in
from inferd.graph.shapes import check_axes, require, same_dim
from inferd.graph.tensor import Tensor

if TYPE_CHECKING:
    from inferd.graph.graph import Graph

_COST_OF_SORTING = 16


class NonZero(Operation, frozen=True):
    """The positions of the elements that are not zero, as [count, rank], in row-major order."""

    feature_level: ClassVar[int] = 3
    shape_operands = (0,)

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(ElementType.INT64, (None, x.rank))


class TopK(Operation, frozen=True):
    """The indices of the `count` largest, or smallest, elements along `axis`, in that order.

    Of equal elements the earlier comes first, and NaN is larger than any number. `count` is a list of one size.
    """

    shape_operands = (1,)
    element_cost = _COST_OF_SORTING

    axis: int
    largest: bool = True

    def infer(self, x: Tensor, count: Tensor) -> Tensor:
        check_axes([self.axis], x.rank)
        (wanted,) = sizes_in(count, "count", 1)
        size = x.shape[self.axis]
        require(wanted is None or size is None or wanted <= size, f"it cannot take {wanted} of {size} elements")
        return Tensor(ElementType.INT64, (*x.shape[: self.axis], wanted, *x.shape[self.axis + 1 :]))


class DenseRank(Operation, frozen=True):
    """Gives, for each row of a matrix, the number of distinct rows that come before it in lexical order."""

    element_cost = _COST_OF_SORTING

    def infer(self, x: Tensor) -> Tensor:
        require_rank(x, 2, "input")
        return Tensor(ElementType.INT64, x.shape[:1])


class NonMaxSuppression(Operation, frozen=True):
    """For each image and class, takes boxes by falling score, and drops those that overlap a taken one too much.

    Boxes are [images, boxes, 4], as two opposite corners; scores are [images, classes, boxes]. Of equal scores the
    earlier box is taken first. The other operands are scalars: the maximum number of boxes for each image and class,
    the highest intersection over union that is allowed, a score that a box must exceed, and perhaps `sigma`. Where that
    is above 0, a taken box also lowers the others' scores, by the factor `exp(-iou**2 / (2 * sigma))`.

    Gives [count, 3] of (image, class, box), sorted by image, class and order of taking; and each one's score when it
    was taken.
    """

    feature_level: ClassVar[int] = 3
    shape_operands = (0, 1)
    element_cost = _COST_OF_SORTING

    #: If this is set, an overlap that equals the limit is too much.
    drops_at_limit: bool = False

    def infer(
        self,
        boxes: Tensor,
        scores: Tensor,
        max_boxes: Tensor,
        iou_threshold: Tensor,
        score_threshold: Tensor,
        sigma: Tensor | None = None,
    ) -> Tensor:
        require_float(boxes, scores, iou_threshold, score_threshold, sigma)
        require_indices(max_boxes)
        require(boxes.rank == scores.rank == 3, "boxes and scores must have rank 3")
        require(
            not any(x.rank for x in (max_boxes, iou_threshold, score_threshold, sigma) if x),
            "the limits must be scalars",
        )
        same_dim(boxes.shape[0], scores.shape[0], "the images of boxes and scores")
        same_dim(boxes.shape[1], scores.shape[2], "the numbers of boxes and scores")
        same_dim(boxes.shape[2], 4, "the numbers of a box and of two corners")
        return Tensor(ElementType.INT64, (None, 3))

    def infer_outputs(self, operands: Sequence[Tensor], bodies: Sequence["Graph"]) -> tuple[Tensor, ...]:
        return (*super().infer_outputs(operands, bodies), Tensor(operands[1].real_type, (None,)))
