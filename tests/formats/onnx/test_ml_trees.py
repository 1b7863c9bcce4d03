"""Tree ensembles that are made up: every mode, both layouts, and damage."""

import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from inferd.formats.onnx.operators.ml import forest
from inferd.graph import OperandError
from inferd.graph.errors import ModelError
from support.onnx_graphs import onnx_runtime
from support.tabular import Loaded, assert_equal, assert_matches, one_ml_node

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
#: Features and thresholds are drawn from the same few values, so that they are often equal.
VALUES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 0.1, 1, 2, np.inf, np.nan], np.float32)
X = np.random.default_rng(0).choice(VALUES, (200, 4))


def random_trees(seed, prefix, targets, trees=5, splits=12, lowest=-1):
    """Each leaf has a weight for each of `targets`. Node ids are not in the order of the nodes."""
    random = np.random.default_rng(seed)
    count = 2 * splits + 1
    nodes, weights = [], []
    for tree in range(trees):
        ids = [0, *(1 + random.permutation(count - 1)).tolist()]
        leaves, children = [0], {}
        for first in range(1, count, 2):
            children[leaves.pop(random.integers(len(leaves)))] = ids[first], ids[first + 1]
            leaves += [first, first + 1]
        for at in range(count):
            mode = MODES[random.integers(len(MODES))] if at in children else "LEAF"
            test = int(random.integers(4)), float(random.choice(VALUES)), int(random.integers(2))
            nodes.append((tree, ids[at], mode, *children.get(at, (0, 0)), *test))
        weights += [(tree, ids[at], target, random.uniform(lowest, 1) / trees) for at in leaves for target in targets]
    node_names = "treeids nodeids modes truenodeids falsenodeids featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in node_names.split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*weights, strict=True)]), strict=True))


def regressor(x=X, targets=1, seed=0, trees=5, **changes):
    attributes = random_trees(seed, "target", range(targets), trees) | {"n_targets": targets} | changes
    return one_ml_node("TreeEnsembleRegressor", x, **attributes)


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_mode_and_aggregate(tmp_path, function, targets):
    model = regressor(X, targets, seed=targets, aggregate_function=function, base_values=[0.5, -1.0, 2.0][:targets])
    assert_matches(tmp_path, model, X)


def test_sums_are_onnx_runtimes_to_the_bit_across_blocks(tmp_path):
    """A tie between classes is decided by the last bit."""
    x = np.random.default_rng(1).choice(VALUES, (2100, 4))
    model = regressor(x, targets=20, trees=20)
    np.testing.assert_array_equal(Loaded(tmp_path, model)(x), onnx_runtime(model)([x]))


def test_a_batch_needs_no_memory_for_each_row_and_tree(tmp_path):
    x = np.random.default_rng(1).choice(VALUES, (10_000, 4))
    model = Loaded(tmp_path, regressor(x, trees=300))
    tracemalloc.start()
    model(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000 * 300


def test_no_rows(tmp_path):
    assert Loaded(tmp_path, regressor())(X[:0])[0].shape == (0, 1)


def stump(threshold, **changes):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [threshold, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [1.0, 2.0],
        "n_targets": 1,
    } | changes


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (np.array([0.1, np.float32(0.1), np.float32(0.1) + np.float64(1e-12)]), stump(0.1)),
        (
            np.array([0.1, 0.1 + 1e-12]),
            stump(0, nodes_values=None, nodes_values_as_tensor=numpy_helper.from_array(np.array([0.1, 0, 0]))),
        ),
    ],
    ids=["doubles", "double thresholds"],
)
def test_the_precision_of_a_comparison(tmp_path, x, attributes):
    assert_matches(tmp_path, one_ml_node("TreeEnsembleRegressor", x[:, None], **attributes), x[:, None])


def test_integers_are_compared_as_floats(tmp_path):
    x = 2**24 + np.arange(4)[:, None]
    attributes = {name.replace("target_", "class_"): value for name, value in stump(2.0**24, n_targets=None).items()}
    assert_matches(tmp_path, one_ml_node("TreeEnsembleClassifier", x, classlabels_int64s=[0, 1], **attributes), x)


def classifier(classes, scored, lowest, transform, base_values=None):
    attributes = random_trees(0, "class", scored, lowest=lowest)
    attributes |= {"classlabels_int64s": classes, "post_transform": transform, "base_values": base_values}
    return one_ml_node("TreeEnsembleClassifier", X, **attributes)


@pytest.mark.parametrize(
    ("classes", "scored", "lowest", "transform", "base_values"),
    [
        ([5, 9], [0], 0, "NONE", None),
        ([5, 9], [0], 0, "SOFTMAX", [0.05]),
        ([5, 9], [0], -1, "NONE", [0.05]),
        ([5, 9], [0], -1, "LOGISTIC", None),
        ([5, 9], [1], 0, "NONE", None),
        ([5, 9], [1], -1, "SOFTMAX", None),
        ([5, 9, 7], [0, 1, 2], -1, "LOGISTIC", [0.1, 0.2, 0.3]),
        ([5, 9, 7], [0, 2], 0, "SOFTMAX_ZERO", None),
        ([5, 9, 7], [0, 1, 2], 0, "PROBIT", None),
    ],
)
def test_classifiers(tmp_path, classes, scored, lowest, transform, base_values):
    model = classifier(classes, scored, lowest, transform, base_values)
    if transform == "PROBIT":  # Near 0.5, its formula keeps few of a float's digits.
        assert_matches(tmp_path, model, X, tolerance=1e-3)
    else:
        assert_matches(tmp_path, model, X)


@pytest.mark.parametrize(("scored", "transform"), [([0], "LOGISTIC"), ([0, 1], "NONE")])
def test_a_binary_label_agrees_with_the_scores(tmp_path, scored, transform):
    """In these two cases, ONNX Runtime's does not."""
    model = classifier([5, 9], scored, 0, transform)
    label, scores = Loaded(tmp_path, model)(X)
    assert_equal(scores, onnx_runtime(model)([X])[1])
    assert_equal(label, np.array([5, 9])[scores.argmax(1)])


def by_positions(dtype=np.float32, **changes):
    """Two trees, with tests for three sets and for a threshold."""
    attributes = {
        "tree_roots": [0, 3],
        "nodes_modes": np.array([6, 1, 6, 6], np.uint8),
        "nodes_featureids": [0, 1, 2, 3],
        "nodes_splits": np.array([0, 1, 0, 0], dtype),
        "membership_values": np.array([2, -1, 0, np.nan, 1, np.nan, 1, 2, np.nan], dtype),
        "nodes_missing_value_tracks_true": [1, 0, 0, 1],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0, 1],
        "leaf_weights": np.array([1, -2, 4, 8, -16, 32], dtype),
        "n_targets": 2,
    } | changes
    attributes = {
        name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for name, x in attributes.items()
    }
    return one_ml_node("TreeEnsemble", X.astype(dtype), version=5, **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", range(4))
def test_sets(tmp_path, dtype, function):
    """Categories are whole numbers. ONNX Runtime also finds 0.1 in a set that has 0."""
    assert_matches(tmp_path, by_positions(dtype, aggregate_function=function), np.trunc(X).astype(dtype))


def test_transforms_that_onnx_runtime_confuses_or_skips_follow_the_specification(tmp_path):
    def scores(model):
        return Loaded(tmp_path, model)(X)[0]

    powers = np.exp(scores(by_positions()))
    assert_equal(scores(by_positions(post_transform=1)), powers / powers.sum(1, keepdims=True))
    assert_equal(scores(by_positions(post_transform=2)), powers / (1 + powers))
    assert_equal(scores(regressor(post_transform="LOGISTIC")), 1 / (1 + np.exp(-scores(regressor()))))


def test_an_empty_set_holds_nothing(tmp_path):
    model = by_positions(membership_values=np.array([np.nan, 1, np.nan, np.nan], np.float32))
    assert_equal(Loaded(tmp_path, model)(X)[0], ReferenceEvaluator(model).run(None, {"x": X})[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_LT", "LEAF"]}, "form a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "names the node 3"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "names the node -1"),
        ({"nodes_falsenodeids": [2**32 + 2, 0, 0]}, "names the node 4294967298"),
        ({"nodes_nodeids": [0, 1, 1]}, "have one id"),
        ({"nodes_featureids": [4, 0, 0]}, "read 5 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "names the feature -1"),
        ({"nodes_featureids": [2**32, 0, 0]}, "names the feature 4294967296"),
        ({"nodes_featureids": [0]}, "nodes_featureids has 1 entries"),
        ({"nodes_values": [0.0]}, "1 thresholds for 3 nodes"),
        ({"nodes_modes": ["BRANCH_XOR", "LEAF", "LEAF"]}, "the mode 'BRANCH_XOR'"),
        ({"nodes_modes": None}, "no trees"),
        ({"target_ids": [0, 1]}, "names the target 1"),
        ({"target_treeids": [0, 1]}, "names the node 2"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
        ({"n_targets": 0}, "no targets"),
        ({"n_targets": 2**40}, "over the limit"),
    ],
)
def test_damage_is_refused_at_load(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        Loaded(tmp_path, one_ml_node("TreeEnsembleRegressor", X, **stump(0.5, **changes)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1, 1]}, "form a cycle"),
        ({"nodes_truenodeids": [4, 0, 2, 4]}, "names the node 4"),
        ({"nodes_truenodeids": [1, 0, 2, 6]}, "names the leaf 6"),
        ({"tree_roots": [0, 4]}, "names the node 4"),
        ({"nodes_modes": np.array([6, 7, 6, 6], np.uint8)}, "names the mode 7"),
        ({"membership_values": np.array([1], np.float32)}, "membership_values do not fit"),
        ({"aggregate_function": 4}, "aggregate_function 4"),
    ],
)
def test_damage_to_the_newer_layout(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        Loaded(tmp_path, by_positions(**changes))


def test_a_tree_that_is_too_deep(tmp_path, monkeypatch):
    monkeypatch.setattr(forest, "MAX_DEPTH", 2)
    with pytest.raises(ModelError, match="deeper than the limit of 2"):
        Loaded(tmp_path, regressor())


def test_too_few_features_in_a_request(tmp_path):
    model = regressor()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    loaded = Loaded(tmp_path, model)
    with pytest.raises(OperandError, match="the trees read 4 features"):
        loaded(X[:, :3])
