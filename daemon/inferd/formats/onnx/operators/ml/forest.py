"""Checks the trees that a file describes, and lays them out as the tables of `ops.TreeEnsemble`."""

import enum
from dataclasses import dataclass

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.operators.ml.common import constant_like
from inferd.graph import Array, Tensor, ops
from inferd.graph.errors import ModelError
from inferd.graph.shapes import require

#: Loading and running both take an iteration for each level, so this bounds their time on a damaged file.
MAX_DEPTH = 20_000
#: The tables hold int32.
_MAX_INDEX = 2**31 - 2


class Mode(enum.IntEnum):
    """What a node does. The branches have the numbers that `TreeEnsemble` gives them."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class Nodes:
    """The nodes of all trees, with an element for each in every array. No node is a `BRANCH_MEMBER`."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    #: Where this is set, NaN takes the true side. Elsewhere it is compared as any other value.
    missing_is_true: Array


@dataclass(frozen=True)
class Weights:
    """What the leaves add to the targets, with an element for each weight in every array."""

    leaves: Array
    targets: Array
    values: Array


@dataclass(frozen=True)
class Forest:
    """Trees in the form that both of ONNX's layouts come to. A node is named by its position in `nodes`."""

    roots: Array
    nodes: Nodes
    weights: Weights

    def scores(self, x: Expr, combine: ops.Reduction, target_count: int) -> Expr:
        """Gives [rows, target_count] in the type of `x`. Raises `ModelError` if the trees are damaged."""
        is_leaf = self.nodes.modes == Mode.LEAF
        features = np.where(is_leaf, 0, self.nodes.features)
        require(len(self.roots), "it has no trees")
        require_within(features, _MAX_INDEX, "feature")
        require_within(self.weights.targets, min(target_count, _MAX_INDEX), "target")
        children = _children(self.nodes)
        op = ops.TreeEnsemble(
            ops.Reduction.SUM if combine is ops.Reduction.MEAN else combine,
            target_count,
            feature_count=int(features.max()) + 1,
            depth=_depth(children, is_leaf),
        )
        by_leaf = np.argsort(self.weights.leaves, kind="stable")
        counts = np.bincount(self.weights.leaves, minlength=len(is_leaf))
        scores = x.add(
            op,
            _index_table(self.roots),
            _index_table(features),
            Tensor.constant(_intervals(self.nodes.modes, constant_like(x, self.nodes.thresholds).value)),
            _index_table(children),
            _index_table(np.append(0, counts.cumsum())),
            _index_table(self.weights.targets[by_leaf]),
            constant_like(x, self.weights.values[by_leaf]),
        )
        return scores / len(self.roots) if combine is ops.Reduction.MEAN else scores


def require_within(indices: Array, count: int, name: str) -> None:
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ModelError(f"corrupt file: a tree names the {name} {outside[0]}, which does not exist")


def _index_table(indices: Array) -> Tensor:
    return Tensor.constant(indices.astype(np.int32))


def _intervals(modes: Array, thresholds: Array) -> Array:
    """Returns each comparison as a closed interval. A bound of NaN makes it empty."""
    with np.errstate(over="ignore"):
        above = np.where(thresholds == np.inf, np.nan, np.nextafter(thresholds, np.inf))
        below = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
    lowest = np.where(modes == Mode.BRANCH_GT, above, thresholds)
    highest = np.where(modes == Mode.BRANCH_LT, below, thresholds)
    lowest[np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT))] = -np.inf
    highest[np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT))] = np.inf
    return np.stack([lowest, highest], 1)


def _children(nodes: Nodes) -> Array:
    is_negated = nodes.modes == Mode.BRANCH_NEQ
    outside = np.where(is_negated, nodes.if_true, nodes.if_false)
    inside = np.where(is_negated, nodes.if_false, nodes.if_true)
    missing = np.where(nodes.missing_is_true, nodes.if_true, outside)
    children = np.stack([outside, inside, missing], 1)
    leaves = np.flatnonzero(nodes.modes == Mode.LEAF)
    children[leaves] = leaves[:, None]
    return children


def _depth(children: Array, is_leaf: Array) -> int:
    """Takes away, level by level, the splits that have no parent left. What remains at the end holds a cycle."""
    sides = children[:, :2]
    parent_counts = np.bincount(sides[~is_leaf].ravel(), minlength=len(children))
    level = np.flatnonzero((parent_counts == 0) & ~is_leaf)
    depth = 0
    while len(level):
        depth += 1
        if depth > MAX_DEPTH:
            raise ModelError(f"a tree is deeper than the limit of {MAX_DEPTH}")
        reached, counts = np.unique(sides[level], return_counts=True)
        parent_counts[reached] -= counts
        level = reached[(parent_counts[reached] == 0) & ~is_leaf[reached]]
    if parent_counts.any():
        raise ModelError("corrupt file: the nodes of a tree form a cycle")
    return depth
