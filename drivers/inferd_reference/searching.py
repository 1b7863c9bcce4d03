"""Kernels that find positions by the values at them."""

from collections.abc import Iterator

import numpy as np

from inferd.graph import Array, ops
from inferd_reference.kernel import kernel


@kernel(ops.NonZero)
def non_zero(op: ops.NonZero, x: Array) -> Array:
    return np.argwhere(x)


@kernel(ops.TopK)
def top_k(op: ops.TopK, x: Array, count: Array) -> Array:
    rows = np.moveaxis(x, op.axis, -1)
    wanted = int(count[0])
    order = np.empty((*rows.shape[:-1], wanted), np.int64)
    if wanted and rows.shape[-1] > max(1024, 4 * wanted):
        for at in np.ndindex(*rows.shape[:-1]):
            candidates = _no_worse_than_nth(rows[at], wanted, op.largest)
            order[at] = candidates[_sorted_order(rows[at][candidates], op.largest)[:wanted]]
    else:
        order[...] = _sorted_order(rows, op.largest)[..., :wanted]
    return np.moveaxis(order, -1, op.axis)


def _no_worse_than_nth(row: Array, nth: int, largest: bool) -> Array:
    """Finds a superset of the best without sorting. The comparisons are negated so that they keep NaN."""
    if largest:
        bound = np.partition(row, -nth)[-nth]
        return np.flatnonzero(~(row < bound))
    return np.flatnonzero(~(row > np.partition(row, nth - 1)[nth - 1]))


def _sorted_order(rows: Array, descending: bool) -> Array:
    if not descending:
        return rows.argsort(kind="stable")
    return np.asarray(rows.shape[-1] - 1 - rows[..., ::-1].argsort(kind="stable")[..., ::-1])


@kernel(ops.DenseRank)
def dense_rank(op: ops.DenseRank, x: Array) -> Array:
    ranks = np.zeros(len(x), np.int64)
    if x.size:
        order = np.lexsort(x.T[::-1])
        ranks[order[1:]] = (x[order[1:]] != x[order[:-1]]).any(1).cumsum()
    return ranks


@kernel(ops.NonMaxSuppression)
def non_max_suppression(
    op: ops.NonMaxSuppression,
    boxes: Array,
    scores: Array,
    max_boxes: Array,
    iou_threshold: Array,
    score_threshold: Array,
    *sigma: Array,
) -> tuple[Array, Array]:
    low_corners = np.minimum(boxes[..., :2], boxes[..., 2:])
    high_corners = np.maximum(boxes[..., :2], boxes[..., 2:])
    corners = np.concatenate([low_corners, high_corners], -1)
    soft_sigma = sigma[0] if sigma and sigma[0] > 0 else None

    def selected(corners: Array, scores: Array) -> Iterator[tuple[int, float]]:
        candidates = np.flatnonzero(scores > score_threshold)
        scores = scores[candidates]
        for _ in range(min(int(max_boxes), len(candidates))):
            if not len(candidates):
                return
            best = scores.argmax()
            yield candidates[best], scores[best]
            ious = _intersection_over_union(corners[candidates[best]], corners[candidates])
            if soft_sigma is not None:
                scores = scores * np.exp(-0.5 / soft_sigma * ious * ious)
            is_suppressed = ious >= iou_threshold if op.drops_at_limit else ious > iou_threshold
            stays = ~is_suppressed & (scores > score_threshold)
            stays[best] = False
            candidates = candidates[stays]
            scores = scores[stays]

    indices = []
    selected_scores = []
    for image, class_index in np.argwhere((scores > score_threshold).any(-1)):
        for box, score in selected(corners[image], scores[image, class_index]):
            indices.append((image, class_index, box))
            selected_scores.append(score)
    return np.array(indices, np.int64).reshape(-1, 3), np.array(selected_scores)


def _intersection_over_union(box: Array, others: Array) -> Array:
    """A box with no area overlaps nothing."""
    common = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - common
    return np.where(common > 0, common / union, 0)
