"""The two ways in which ONNX's attributes describe trees."""

import numpy as np

from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import integer_array, real_array
from inferd.formats.onnx.operators.ml.forest import Forest, Mode, Nodes, Weights, require_within
from inferd.graph import Array
from inferd.graph.errors import ModelError, UnsupportedError
from inferd.graph.shapes import require

_NAMED_MODES = {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
#: The ids of a tree and of a node are packed into one int64.
_MAX_ID = 2**31


def reals_or_tensor(node: OnnxNode, name: str) -> Array:
    """From opset 3 on, a list of numbers may be a tensor instead, so that it can hold doubles."""
    if node.has(f"{name}_as_tensor"):
        return node.tensor(f"{name}_as_tensor").value.ravel()
    return real_array(node, name)


def read_by_ids(node: OnnxNode, prefix: str) -> Forest:
    """Reads the classifier's and the regressor's layout, in which a node has the id of its tree and an id in that tree.

    The names of the weights' attributes begin with `prefix`. The first node of a tree is its root.
    """
    reals_or_tensor(node, "nodes_hitrates")  # They are only hints for speed.
    modes = _read_named_modes(node)
    tree_ids, node_ids, features, true_ids, false_ids = (
        _sized(node, f"nodes_{name}", len(modes))
        for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    thresholds = reals_or_tensor(node, "nodes_values")
    require(len(thresholds) == len(modes), f"it has {len(thresholds)} thresholds for {len(modes)} nodes")
    index = _NodeIndex(tree_ids, node_ids)
    is_leaf = modes == Mode.LEAF
    nodes = Nodes(
        modes,
        features,
        thresholds,
        if_true=index.find(tree_ids, np.where(is_leaf, node_ids, true_ids)),
        if_false=index.find(tree_ids, np.where(is_leaf, node_ids, false_ids)),
        missing_is_true=_read_missing(node, len(modes)),
    )
    values = reals_or_tensor(node, f"{prefix}_weights")
    leaf_trees, leaf_ids, targets = (
        _sized(node, f"{prefix}_{name}", len(values)) for name in ("treeids", "nodeids", "ids")
    )
    _, firsts = np.unique(tree_ids, return_index=True)
    return Forest(np.sort(firsts), nodes, Weights(index.find(leaf_trees, leaf_ids), targets, values))


def read_by_positions(node: OnnxNode) -> Forest:
    """Reads the layout of `TreeEnsemble`, which lists the splits and the leaves apart."""
    if node.has("nodes_hitrates"):
        node.tensor("nodes_hitrates")
    modes = node.tensor("nodes_modes").value.ravel().astype(np.int64)
    thresholds = node.tensor("nodes_splits").value.ravel()
    values = node.tensor("leaf_weights").value.ravel()
    split_count = len(modes)
    require(len(thresholds) == split_count, f"it has {len(thresholds)} thresholds for {split_count} nodes")
    require_within(modes, Mode.LEAF, "mode")
    roots = integer_array(node, "tree_roots")
    require_within(roots, split_count, "node")

    def children(side: str) -> Array:
        ids = _sized(node, f"nodes_{side}nodeids", split_count)
        is_leaf = _sized(node, f"nodes_{side}leafs", split_count) != 0
        require_within(ids[is_leaf], len(values), "leaf")
        require_within(ids[~is_leaf], split_count, "node")
        return np.where(is_leaf, split_count + ids, ids)

    def with_leaves(column: Array, value: int = 0) -> Array:
        return np.pad(column, (0, len(values)), constant_values=value)

    nodes = Nodes(
        with_leaves(modes, Mode.LEAF),
        with_leaves(_sized(node, "nodes_featureids", split_count)),
        with_leaves(thresholds),
        with_leaves(children("true")),
        with_leaves(children("false")),
        with_leaves(_read_missing(node, split_count)),
    )
    if node.has("membership_values") or Mode.BRANCH_MEMBER in modes:
        nodes = _without_sets(nodes, node.tensor("membership_values").value.ravel())
    weights = Weights(split_count + np.arange(len(values)), _sized(node, "leaf_targetids", len(values)), values)
    return Forest(roots, nodes, weights)


def _without_sets(nodes: Nodes, members: Array) -> Nodes:
    """Makes each test for a set a chain of tests for equality. In `members`, a NaN ends each node's set.

    The node itself tests for that NaN, which nothing equals, and then leads to new nodes for its members.
    """
    owners = np.flatnonzero(nodes.modes == Mode.BRANCH_MEMBER)
    is_end = np.isnan(members)
    set_numbers = is_end.cumsum()[~is_end]
    require(set_numbers.max(initial=-1) < len(owners) <= is_end.sum() + 1, "membership_values do not fit the nodes")
    sources = np.append(np.arange(len(nodes.modes)), owners[set_numbers])
    modes = np.where(nodes.modes == Mode.BRANCH_MEMBER, Mode.BRANCH_EQ, nodes.modes)[sources]
    thresholds = np.append(nodes.thresholds, members[~is_end])
    thresholds[owners] = np.nan
    added = np.arange(len(nodes.modes), len(sources))
    starts_set = np.diff(set_numbers, prepend=-1) != 0
    if_false = nodes.if_false[sources]
    if_false[np.where(starts_set, sources[added], added - 1)] = added
    return Nodes(
        modes, nodes.features[sources], thresholds, nodes.if_true[sources], if_false, nodes.missing_is_true[sources]
    )


class _NodeIndex:
    """Finds the positions of nodes by their ids."""

    def __init__(self, tree_ids: Array, node_ids: Array) -> None:
        self._keys, self._positions = np.unique(self._packed(tree_ids, node_ids), return_index=True)
        if len(self._keys) < len(node_ids):
            raise ModelError("corrupt file: two nodes of a tree have one id")

    def find(self, tree_ids: Array, node_ids: Array) -> Array:
        wanted = self._packed(tree_ids, node_ids)
        found = np.searchsorted(self._keys, wanted).clip(max=len(self._keys) - 1)
        if (absent := node_ids[self._keys[found] != wanted]).size:
            raise ModelError(f"corrupt file: a tree names the node {absent[0]}, which does not exist")
        return np.asarray(self._positions[found])

    @staticmethod
    def _packed(tree_ids: Array, node_ids: Array) -> Array:
        require_within(tree_ids, _MAX_ID, "tree")
        require_within(node_ids, _MAX_ID, "node")
        return np.asarray(tree_ids * _MAX_ID + node_ids)


def _read_named_modes(node: OnnxNode) -> Array:
    names = node.texts("nodes_modes", ())
    require(names, "it has no trees")
    try:
        return np.fromiter(map(_NAMED_MODES.__getitem__, names), np.int8, len(names))
    except KeyError as error:
        raise UnsupportedError(f"the mode {error}") from None


def _read_missing(node: OnnxNode, count: int) -> Array:
    """Reads which nodes send NaN to their true side. The list may be short, or left out."""
    given = integer_array(node, "nodes_missing_value_tracks_true")[:count]
    return np.pad(given != 0, (0, count - len(given)))


def _sized(node: OnnxNode, name: str, count: int) -> Array:
    values = integer_array(node, name)
    require(len(values) == count, f"{name} has {len(values)} entries, and must have {count}")
    return values
