"""Decision trees, random forests and boosted trees."""

import numpy as np

from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.node import OnnxNode
from inferd.formats.onnx.operators.ml.common import DOMAIN, constant_like, feature_rows, pick, working_type
from inferd.formats.onnx.operators.ml.forest import Forest
from inferd.formats.onnx.operators.ml.scores import (
    Transform,
    best_class,
    binary_class,
    both_classes,
    read_classes,
    read_transform,
    transformed,
)
from inferd.formats.onnx.operators.ml.tree_layouts import read_by_ids, read_by_positions, reals_or_tensor
from inferd.formats.onnx.table import operator
from inferd.graph import Array, ElementType
from inferd.graph.enums import EnumTable
from inferd.graph.errors import UnsupportedError
from inferd.graph.ops import Reduction
from inferd.graph.shapes import require

_NAMED_AGGREGATES = {"AVERAGE": Reduction.MEAN, "SUM": Reduction.SUM, "MIN": Reduction.MIN, "MAX": Reduction.MAX}
_AGGREGATES = EnumTable("aggregate_function", {kind: code for code, kind in enumerate(_NAMED_AGGREGATES.values())})
_TRANSFORMS = EnumTable("post_transform", {kind: kind.value for kind in Transform})


@operator(f"{DOMAIN}.TreeEnsemble")
def tree_ensemble(node: OnnxNode) -> Expr:
    combine = _AGGREGATES.decode(node.integer("aggregate_function", 1))
    transform = _TRANSFORMS.decode(node.integer("post_transform", 0))
    scores = _scores(node, read_by_positions(node), combine, node.integer("n_targets"), np.empty(0))
    return transformed(scores, transform).to(node.input(0).dtype)


@operator(f"{DOMAIN}.TreeEnsembleRegressor")
def tree_ensemble_regressor(node: OnnxNode) -> Expr:
    combine = node.one_of("aggregate_function", "SUM", _NAMED_AGGREGATES)
    target_count = node.integer("n_targets")
    base_values = reals_or_tensor(node, "base_values")
    require(len(base_values) in (0, target_count), f"it has {len(base_values)} base values for {target_count} targets")
    forest = read_by_ids(node, "target")
    # A target that no leaf has a weight for is 0, whatever its base value.
    base_values = np.where(np.isin(np.arange(len(base_values)), forest.weights.targets), base_values, 0)
    scores = _scores(node, forest, combine, target_count, base_values)
    return transformed(scores.to(ElementType.FLOAT32), read_transform(node))


@operator(f"{DOMAIN}.TreeEnsembleClassifier")
def tree_ensemble_classifier(node: OnnxNode) -> list[Expr]:
    """Exporters give a binary classifier one score, which is the second class's although it has the first one's id.

    With no negative weight and no logistic function, that score is a probability. Otherwise it is a margin.
    """
    classes = read_classes(node, "classlabels_int64s")
    transform = read_transform(node)
    base_values = reals_or_tensor(node, "base_values")
    require(len(base_values) <= len(classes), f"it has {len(base_values)} base values for {len(classes)} classes")
    forest = read_by_ids(node, "class")
    scores = _scores(node, forest, Reduction.SUM, len(classes), base_values)
    scored = np.unique(forest.weights.targets)
    if len(classes) != 2 or len(scored) != 1:
        return [best_class(classes, scores), transformed(scores.to(ElementType.FLOAT32), transform)]

    has_second_id = scored[0] == 1
    if len(base_values) > (0 if has_second_id else 1):
        raise UnsupportedError("a base value for a class that has no weights")
    is_probability = bool((forest.weights.values >= 0).all()) and transform is not Transform.LOGISTIC
    score = pick(scores, 1, scored)
    label = binary_class(classes, score, 0.5 if is_probability else 0)
    if has_second_id:
        return [label, transformed(scores.to(ElementType.FLOAT32), transform)]
    return [label, both_classes(score.to(ElementType.FLOAT32), transform, is_probability)]


def _scores(node: OnnxNode, forest: Forest, combine: Reduction, target_count: int, base_values: Array) -> Expr:
    """Returns the raw scores, in float64 if the input or the thresholds are. Base values that are left out are 0."""
    require(target_count > 0, "it has no targets")
    x = feature_rows(node)
    x = x.to(ElementType.FLOAT64 if forest.nodes.thresholds.dtype == np.float64 else working_type(x))
    scores = forest.scores(x, combine, target_count)
    if not len(base_values):
        return scores
    return scores + constant_like(scores, np.pad(base_values, (0, target_count - len(base_values))))
