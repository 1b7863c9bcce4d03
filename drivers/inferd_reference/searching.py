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
    """A superset of the best, found without sorting. The comparisons are negated so that they keep NaN."""
    if largest:
        bound = np.partition(row, -nth)[-nth]
        return np.flatnonzero(~(row < bound))
    return np.flatnonzero(~(row > np.partition(row, nth - 1)[nth - 1]))


def _sorted_order(rows: Array, falling: bool) -> Array:
    if not falling:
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
    op: ops.NonMaxSuppression, boxes: Array, scores: Array, most: Array, overlap: Array, floor: Array, *sigma: Array
) -> tuple[Array, Array]:
    corners = np.concatenate(
        [np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1
    )
    softness = sigma[0] if sigma and sigma[0] > 0 else None

    def taken(corners: Array, scores: Array) -> Iterator[tuple[int, float]]:
        left = np.flatnonzero(scores > floor)
        scores = scores[left]
        for _ in range(min(int(most), len(left))):
            if not len(left):
                return
            best = scores.argmax()
            yield left[best], scores[best]
            shares = _overlaps(corners[left[best]], corners[left])
            if softness is not None:
                scores = scores * np.exp(-0.5 / softness * shares * shares)
            stays = ~(shares >= overlap if op.drops_at_limit else shares > overlap) & (scores > floor)
            stays[best] = False
            left = left[stays]
            scores = scores[stays]

    found = [
        ((image, kind, box), score)
        for image, kind in np.argwhere((scores > floor).any(-1))
        for box, score in taken(corners[image], scores[image, kind])
    ]
    return np.array([at for at, _ in found], np.int64).reshape(-1, 3), np.array([score for _, score in found])


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. A box with no area overlaps nothing."""
    common = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(-1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(-1) - common
    return np.where(common > 0, common / union, 0)
