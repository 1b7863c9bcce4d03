"""The kernel of tree ensembles. It moves a block of (tree, row) pairs down one level at a time."""

import numpy as np

from inferd.graph import Array, ops
from inferd_reference.kernel import kernel

#: A block's arrays fit a core's cache, and they are all the memory that a run needs besides its result.
_PAIRS_PER_BLOCK = 2**14
#: Many rows go through a few trees at once, so that the nodes of those trees stay in the cache.
_ROWS_PER_BLOCK = 2**11
_MAX_WEIGHTS_PER_BLOCK = 2**18

#: The minimum and maximum ignore NaN, which marks a target that has no weight yet.
_COMBINERS = {ops.Reduction.SUM: np.add, ops.Reduction.MIN: np.fmin, ops.Reduction.MAX: np.fmax}


@kernel(ops.TreeEnsemble)
def tree_ensemble(
    op: ops.TreeEnsemble,
    x: Array,
    roots: Array,
    features: Array,
    intervals: Array,
    children: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
) -> Array:
    is_sum = op.combine is ops.Reduction.SUM
    result = np.full((len(x), op.target_count), 0 if is_sum else np.nan, weights.dtype)
    for first_row in range(0, len(x), _ROWS_PER_BLOCK):
        rows = np.ascontiguousarray(x[first_row : first_row + _ROWS_PER_BLOCK])
        scores = result[first_row : first_row + _ROWS_PER_BLOCK]
        trees_per_block = _PAIRS_PER_BLOCK // len(rows)
        for first_tree in range(0, len(roots), trees_per_block):
            block = roots[first_tree : first_tree + trees_per_block]
            leaves = _find_leaves(rows, block, features, intervals, children, op.depth)
            _add_leaves(scores, _COMBINERS[op.combine], leaves, offsets, targets, weights)
    return result if is_sum else np.where(np.isnan(result), 0, result)


def _find_leaves(rows: Array, roots: Array, features: Array, intervals: Array, children: Array, depth: int) -> Array:
    """Gives the leaf of each row in the first tree, then of each row in the second, and so on."""
    leaves = np.repeat(roots, len(rows)).astype(np.intp)
    pairs = np.arange(len(leaves))
    row_starts = np.tile(np.arange(len(rows)) * rows.shape[1], len(roots))
    nodes = leaves
    for _ in range(depth):
        values = rows.take(row_starts + features.take(nodes))
        lowest, highest = intervals.take(nodes, axis=0).T
        slots = nodes * 3
        slots += (lowest <= values) & (values <= highest)
        if (is_missing := np.isnan(values)).any():
            slots += is_missing * 2
        following = children.take(slots).astype(np.intp)
        has_moved = following != nodes
        nodes = following
        # Dropping the pairs that have arrived costs about as much as a level, so it waits until there are many.
        if np.count_nonzero(has_moved) * 3 < len(nodes) * 2:
            leaves[pairs] = nodes
            kept = np.flatnonzero(has_moved)
            if not len(kept):
                return leaves
            pairs = pairs[kept]
            row_starts = row_starts[kept]
            nodes = nodes[kept]
    leaves[pairs] = nodes
    return leaves


def _add_leaves(
    scores: Array, combiner: np.ufunc, leaves: Array, offsets: Array, targets: Array, weights: Array
) -> None:
    """`ufunc.at` takes one weight after the other, so a row's sum is rounded the same way in any batch."""
    row_count, target_count = scores.shape
    row_starts = np.tile(np.arange(row_count) * target_count, len(leaves) // row_count)
    firsts = offsets.take(leaves)
    counts = offsets.take(leaves + 1) - firsts
    leaves_per_part = max(_MAX_WEIGHTS_PER_BLOCK // int(counts.max(initial=1)), 1)
    for start in range(0, len(leaves), leaves_per_part):
        part = slice(start, start + leaves_per_part)
        entries = _joined_ranges(firsts[part], counts[part])
        positions = np.repeat(row_starts[part], counts[part]) + targets.take(entries)
        combiner.at(scores.reshape(-1), positions, weights.take(entries))


def _joined_ranges(firsts: Array, counts: Array) -> Array:
    ends = counts.cumsum()
    return np.asarray(np.arange(ends[-1]) + np.repeat(firsts - (ends - counts), counts))
